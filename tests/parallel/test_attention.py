"""Attention on slices equals attention on the whole, on real processes."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from attention_dispatch import (
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    install,
    masks,
    parallel,
    record,
    register_provider,
)
from attention_dispatch.backends import native_math
from attention_dispatch.bench.measure import with_peak_bytes
from attention_dispatch.parallel.attention.traffic import Hop
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.request import Result
from tests import reference
from tests.parallel.cases import FLOAT32_ROUNDING, check, errors_of, positions, summed
from tests.parallel.worlds import SETUPS, forget_calls, mesh, mesh_for, on_ranks, world

pytestmark = pytest.mark.slow


every_setup = pytest.mark.parametrize("size, strategy", SETUPS)
every_strategy = pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid"])
LAYOUTS = ("contiguous", "zigzag")
MASKS = [
    *("plain", "causal", "window", "key_mask", "causal_padding", "documents", "packed", "prefix_lm"),
    *("block_sparse", "dense", "bias", "sinks", "score_mod"),
]


@every_setup
@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks
def test_every_mask_at_length_101_with_6_heads(size, strategy, layout):
    for mask in MASKS:
        check(strategy, layout, mask)


@every_setup
@on_ranks
def test_head_counts(size, strategy):
    for heads, kv_heads in [(6, 2), (6, 3), (8, 2), (6, 1), (1, 1), (2, 2), (10, 2)]:
        check(strategy, "zigzag", "sinks", length=37, heads=heads, kv_heads=kv_heads)


@every_setup
@on_ranks
def test_uneven_and_empty_slices(size, strategy):
    for layout in LAYOUTS:
        for lengths in ([1, 30, 7, 2][:size], [0, 19, 0, 5][:size]):
            for mask in ("plain", "causal", "bias"):
                check(strategy, layout, mask, length=sum(lengths), lengths=lengths)


@every_setup
@on_ranks
def test_more_or_fewer_keys_than_queries(size, strategy):
    for length, k_len in [(23, 61), (61, 23), (2, 9)]:
        for mask in ("causal", "bottom_right"):
            check(strategy, "zigzag", mask, length=length, k_len=k_len, dims=(16, 8), lse=False)


@every_setup
@on_ranks
def test_a_prefix_that_every_rank_holds(size, strategy):
    for layout in LAYOUTS:
        for mask, prefix in [("plain", 13), ("causal", 13), ("window", 2), ("documents", 13)]:
            check(strategy, layout, mask, prefix=prefix)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(size=3)
def test_keys_that_every_rank_holds(layout):
    for mask in ("plain", "key_mask", "causal", "bottom_right", "bias", "sinks", "score_mod"):
        check("ring", layout, mask, k_len=29, whole_keys=True)
    check("ring", layout, length=2, k_len=29, whole_keys=True, lse=False)


@on_ranks(size=2)
def test_a_call_that_is_not_split_talks_to_nobody():
    q = torch.randn(1, 2, 5 + dist.get_rank(), 8)
    unsplit = parallel.CPAttention(whole=" All")
    with parallel.context_parallel(mesh()), mock.patch.object(Group, "exchange", None), unsplit:
        out = attention_dispatch(q, q, q, is_causal=True)
    assert reference.relative_error(out, reference.attention(q, q, q, causal=True)[0]) < FLOAT32_ROUNDING


@every_strategy
@on_ranks(size=4)
def test_routed_sdpa_with_a_sliced_key_mask_and_other_batch_shapes(strategy):
    install()
    for leading in [(), (3,), (2, 3, 2)]:
        q, k, v = torch.randn(3, *leading, 41, 8)
        keep = torch.rand(*leading, 1, 41) < 0.6
        with parallel.context_parallel(mesh_for(strategy), strategy=strategy, layout="Zig-Zag") as cp:
            out = F.scaled_dot_product_attention(*(cp.split(x, -2) for x in (q, k, v)), cp.split(keep, -1))
        assert torch.equal(cp.split(q, -2), q[..., positions(41, "zigzag"), :])
        error = reference.relative_error(cp.gather(out, -2), reference.attention(q, k, v, keep=keep)[0])
        assert error < FLOAT32_ROUNDING, (leading, error)


@on_ranks(size=4)
def test_hybrid_finds_its_dimensions_by_name():
    q = torch.randn(1, 4, 40, 8)
    for shape, names, heads in [
        ((1, 4), ("ring", "ulysses"), 1),
        ((1, 4), ("ulysses", "ring"), 4),
        ((2, 2), ("ulysses", "ring"), 2),
    ]:
        with record() as calls, parallel.context_parallel(mesh(*shape, names=names)) as cp:
            out = cp.gather(attention_dispatch(*[cp.split(q, 2)] * 3, is_causal=True), 2)
        assert {call.query_shape[1] for call in calls} == {heads}
        assert reference.relative_error(out, reference.attention(q, q, q, causal=True)[0]) < FLOAT32_ROUNDING


@pytest.mark.parametrize(
    "strategy, provider, dtype, tolerance",
    [
        ("ring", "native_math", torch.float64, 1e-7),  # The test's own gradient of the LSE is float32.
        ("ring", "native_flash", torch.float32, FLOAT32_ROUNDING),
        ("ring", "native_flash", torch.bfloat16, torch.finfo(torch.bfloat16).eps),
        ("ring", "fp8_emulated", torch.bfloat16, 0.08),  # One process has 0.04 to 0.05.
        ("ulysses", "native", torch.float32, FLOAT32_ROUNDING),
        ("ulysses", "fp8_emulated", torch.bfloat16, 0.08),
    ],
)
@on_ranks(size=3)
def test_providers(strategy, provider, dtype, tolerance):
    options = {"min_seq": 0} if provider == "fp8_emulated" else None
    for mask in ("plain", "causal", "causal_padding"):
        shared = {"provider": provider, "options": options, "dtype": dtype, "tolerance": tolerance}
        ran = check(strategy, "zigzag", mask, kv_heads=2, dims=(64, 64), lse=provider != "native", **shared)
        assert set(ran) == {provider}, ran


@on_ranks(size=2)
def test_the_ring_passes_over_a_provider_with_no_backward():
    def decline(request, options):
        return "has no backward" if request.needs_grad else None

    def run(request, options):
        return Result(*(x.detach() for x in native_math.run(request, options)))

    register_provider("inference_only", SimpleNamespace(decline=decline, run=run), replace=True)
    assert check("ring", provider="inference_only,native_math") == ["native_math"] * 2


@on_ranks(size=4)
def test_auto_gives_ulysses_the_ranks_that_heads_divide_among_if_the_provider_has_an_lse():
    assert check("auto", heads=8, provider="native_math") == ["native_math"]
    assert check("auto", heads=6, provider="native_math") == ["native_math"] * 2
    assert check("auto", heads=5, provider="native_math") == ["native_math"] * 4
    assert check("auto", heads=6, provider="native", lse=False) == ["native"]


@on_ranks(size=2)
def test_a_trained_score_mod_is_refused_by_the_ring_and_steers_auto_to_ulysses():
    q, slopes = torch.randn(1, 3, 20, 8), torch.rand(3, requires_grad=True)

    def attend(strategy):
        with parallel.context_parallel(mesh(), strategy=strategy) as cp:
            own = [cp.split(q, 2)] * 3
            return cp.gather(attention_dispatch(*own, score_mod=lambda s, b, h, i, j: s + slopes[h] * j), 2)

    pytest.raises(UnsupportedCall, attend, "ring").match("tensors that score_mod captures")
    expected, _ = reference.attention(q, q, q, bias=slopes[:, None, None] * torch.arange(20))
    found, wanted = (torch.autograd.grad(x.square().sum(), slopes)[0] for x in (attend("auto"), expected))
    assert reference.relative_error(summed(found) / 2, wanted) < FLOAT32_ROUNDING


@on_ranks(size=2)
def test_the_ring_never_drops_a_tangent():
    q = torch.randn(1, 2, 8, 8)

    def attend(slopes):
        return attention_dispatch(q, q, q, score_mod=lambda s, b, h, i, j: s + slopes[h] * j)

    with parallel.context_parallel(mesh(), strategy="ring"), forward_ad.dual_level():
        dual, slopes = forward_ad.make_dual(q, q), forward_ad.make_dual(*torch.rand(2, 2))
        for _ in range(2):  # As new calls, and as repeated ones.
            pytest.raises(NotImplementedError, attention_dispatch, q, dual, q)
            pytest.raises(UnsupportedCall, attend, slopes).match("forward-mode")
            attention_dispatch(q, q, q)
            attend(torch.rand(2))


@every_strategy
@on_ranks(size=4)
def test_checkpointing_recomputes_after_the_block(strategy):
    for heads in (6, 1):  # With one head, some Ulysses ranks have nothing of their own to recompute.
        for reentrant in (False, True):
            wrap = partial(partial, checkpoint, use_reentrant=reentrant)
            check(strategy, "zigzag", "causal", heads=heads, prefix=5, wrap=wrap)


@every_strategy
@on_ranks(size=4)
def test_autocast(strategy):
    q, k, v = torch.randn(3, 1, 4, 40, 16)
    with torch.autocast("cpu"), parallel.context_parallel(mesh_for(strategy), strategy=strategy) as cp:
        out = cp.gather(attention_dispatch(cp.split(q, 2), cp.split(k, 2), cp.split(v.bfloat16(), 2)), 2)
    assert out.dtype == torch.bfloat16
    assert reference.relative_error(out, reference.attention(q, k, v)[0]) < torch.finfo(out.dtype).eps


@every_strategy
@on_ranks(size=4)
def test_a_float16_backward_under_bfloat16_autocast(strategy):
    qkv = [torch.randn(1, 8, 4, 16).half().transpose(1, 2).requires_grad_() for _ in range(3)]
    for bias in (None, torch.randn(32, 32).half()):
        with parallel.context_parallel(mesh_for(strategy), strategy=strategy, layout="zigzag"):
            loss = attention_dispatch(*qkv, attn_mask=bias).sum()
        expected = torch.autograd.grad(loss, qkv, retain_graph=True)
        with torch.autocast("cpu", torch.bfloat16):
            assert all(map(torch.equal, torch.autograd.grad(loss, qkv), expected))


@every_strategy
@on_ranks(size=4)
def test_dropout_differs_everywhere_and_the_backward_repeats_it(strategy):
    q, k = torch.randn(2, 1, 4, 32, 8)
    identity = torch.eye(32).expand(1, 4, 32, 32)  # So the output is the weights after dropout.
    grad_out = torch.randn(1, 4, 32, 32)
    with parallel.context_parallel(mesh_for(strategy), strategy=strategy) as cp:
        value = cp.split(identity, 2).requires_grad_()
        out = attention_dispatch(cp.split(q, 2), cp.split(k, 2), value, dropout_p=0.5)
    out.backward(cp.split(grad_out, 2))
    weights = cp.gather(out.detach(), 2)
    kept = weights != 0
    assert 0.45 < kept.float().mean() < 0.55
    assert (
        reference.relative_error(weights, 2 * kept * reference.attention(q, k, identity)[0])
        < FLOAT32_ROUNDING
    )
    assert reference.relative_error(cp.gather(value.grad, 2), weights.mT @ grad_out) < FLOAT32_ROUNDING
    tiles = kept.view(4, 4, 8, 4, 8).transpose(2, 3).reshape(64, 64)
    assert len(tiles.unique(dim=0)) == 64


@on_ranks(size=3)
def test_a_ring_that_forgets_to_rotate_fails_these_tests():
    def keep_own(hop, group, buffers):
        return [SimpleNamespace(wait=buffer.clone) for buffer in buffers]

    with mock.patch.object(Hop, "start", keep_own):
        errors, _ = errors_of("ring", length=99)
    forget_calls()
    assert min(errors.values()) > 1000 * FLOAT32_ROUNDING, errors
    check("ring", length=99)


def _watched(layout, **arguments):
    """What one forward pass of the ring does, in order: its requests, and its transfers' starts and ends."""
    events, start = [], Group.start
    forget_calls()  # A rank may start on the call that it expects.

    def watched_start(group, buffer, send_bytes, receive_bytes):
        events.append(("start", sum(receive_bytes)))
        transfer = start(group, buffer, send_bytes, receive_bytes)
        return SimpleNamespace(wait=lambda: (events.append(("wait", None)), transfer.wait())[1])

    def run(request, options):
        events.append(("run", request))
        return native_math.run(request, options)

    register_provider("watched", SimpleNamespace(decline=native_math.decline, run=run), replace=True)
    ring = parallel.context_parallel(mesh(), strategy="ring", layout=layout)
    with mock.patch.object(Group, "start", watched_start), attention_provider("watched"), ring:
        attention_dispatch(*torch.randn(3, 1, 2, 16, 8), **arguments)
    return (
        [kind for kind, _ in events],
        [x for kind, x in events if kind == "run"],
        [x for kind, x in events if kind == "start" and x],
    )


@on_ranks(size=4)
def test_each_transfer_runs_under_a_block():
    assert _watched("contiguous")[0] == ["start", "run", "wait"] * 3 + ["run"]


@on_ranks(size=4)
def test_blocks_leave_multiprocessors_free_while_a_transfer_is_in_flight():
    margins = []

    def run(request, options):
        margins.append(request.sm_margin)
        return native_math.run(request, options)

    register_provider(
        "watched", SimpleNamespace(decline=native_math.decline, run=run, FEATURES={"lse"}), replace=True
    )
    # In the backward of a longer ring, gradients are still on their way under the last block.
    for strategy, expected in [("ring", [5, 5, 5, 0] + [5] * 4), ("auto", [5, 0] * 2), ("ulysses", [0])]:
        margins.clear()
        with attention_provider("watched"), parallel.context_parallel(mesh(), strategy=strategy, sm_margin=5):
            attention_dispatch(*torch.randn(3, 1, 6, 16, 8, requires_grad=True)).sum().backward()
        assert margins == expected, strategy


@on_ranks(size=4)
def test_a_hybrid_from_one_dimension():
    for layout in LAYOUTS:
        for mask in ("causal", "window", "key_mask", "documents", "sinks"):
            check("auto", layout, mask, kv_heads=3)
    check("auto", mask="causal", length=24, lengths=[0, 19, 0, 5])
    rows = torch.arange(16)[:, None] // 8
    keep = torch.stack([rows == rows.T] * 3 + [rows >= -rows.T] * 3)  # Only one of the rings has to turn.
    q = torch.randn(1, 6, 16, 8)
    with parallel.context_parallel(mesh()) as cp:
        out = cp.gather(attention_dispatch(*[cp.split(q, 2)] * 3, attn_mask=keep), 2)
    assert reference.relative_error(out, reference.attention(q, q, q, keep=keep)[0]) < FLOAT32_ROUNDING


@on_ranks(size=4)
def test_causal_zigzag_is_one_causal_block_and_unmasked_halves_on_every_rank():
    _, requests, _ = _watched("zigzag", is_causal=True)
    assert [request.features - {"lse"} for request in requests] == [{"causal"}, set(), set(), set()]
    assert [request.q_len * request.k_len for request in requests] == [256, 128, 128, 128]


@on_ranks(size=4)
def test_hidden_blocks_are_neither_computed_nor_sent():
    rank, index = dist.get_rank(), torch.arange(64)
    for arguments, sources in [
        ({"is_causal": True}, range(rank + 1)),
        ({"attn_mask": masks.sliding_window(5)}, range(max(rank - 1, 0), rank + 1)),
        ({"attn_mask": masks.documents(index[None] // 32)}, [rank, rank ^ 1]),
        ({"attn_mask": (index < 20)[None]}, [0, 1]),
        ({"attn_mask": torch.where(index[:, None] // 16 == index // 16, 0, -torch.inf)}, [rank]),
    ]:
        _, requests, received = _watched("contiguous", **arguments)
        assert (len(requests), len(received)) == (len(sources), len(set(sources) - {rank})), arguments


def peak_bytes():
    def step():
        qkv = [torch.randn(1, 4, 1536 // dist.get_world_size(), 64, requires_grad=True) for _ in range(3)]
        with parallel.context_parallel(mesh(), strategy="ring", layout="zigzag"):
            out = attention_dispatch(*qkv, provider="native_flash")
        out.backward(torch.ones_like(out))
        return out

    # The profiler misses a buffer that gloo's own thread happens to free, which can only raise a peak.
    return min(with_peak_bytes(step, torch.device("cpu"))[1] for _ in range(4))


def test_a_ring_ranks_peak_memory_falls_in_proportion():
    peaks = {size: max(world(size).run(peak_bytes)) for size in (2, 3, 4, 8)}
    # In slices, the peak is constant. Two ranks hold less: no transfer waits behind another, and theirs is
    # in the last step, when the packed key and value are gone.
    slices = {size: peak / (4 * 1536 * 64 * 4 / size) for size, peak in peaks.items()}
    assert max(slices.values()) < 1.25 * (slices[2] + 2), slices
    assert slices[8] < 1.1 * slices[4], slices
