"""The FlashAttention drop-ins on our kernels: beside the real libraries, and with no wait or dense mask."""

import random

import pytest
import torch

from attention_dispatch import attention_provider, record
from attention_dispatch.drop_in import flash_attn as fa2
from attention_dispatch.drop_in import flash_attn_interface as fa3
from tests.drop_in.flash_calls import Sizes, assert_agree, assert_right, batched, cached, varlen
from tests.kernels.gpu.graphs import captured
from tests.provider_checks import never_waiting

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_kernels")]
# Over 256 tokens, so that a call's kernels don't depend on its drawn lengths.
SIZES = Sizes(torch.bfloat16, "cuda", 128, 700)


def name_of(value):
    return getattr(value, "__name__", str(value)).rpartition(".")[2]


@pytest.mark.parametrize("kind", [batched, varlen], ids=name_of)
def test_agrees_with_flash_attention_2(kind):
    """Trimmed builds have no ALiBi, and no kernel for a cache."""
    real = pytest.importorskip("flash_attn.flash_attn_interface")
    assert real.flash_attn_func is not fa2.flash_attn_func
    for seed in range(12):
        call = kind(random.Random(seed), SIZES, "window softcap" if kind is varlen else "window")
        left, right = call.options.get("window_size", (-1, -1))
        if left >= 0 > right:  # Against its docs, it then ends the window `k_len` keys past the diagonal.
            call.options["window_size"] = left, SIZES.longest // 2
        ours, theirs = call.on(fa2), call.on(real)
        wanted = call.expected()
        assert_agree(ours, wanted)
        # What is truly zero is rounding noise in both.
        assert_agree(
            ours, {name: x if wanted[name].norm() > 1e-9 else wanted[name] for name, x in theirs.items()}
        )


@pytest.mark.hopper
@pytest.mark.parametrize("kind", [batched, varlen, cached], ids=name_of)
def test_agrees_with_flash_attention_3(kind):
    """fa3-fwd has no backward, windows or pages."""
    real = pytest.importorskip("fa3_fwd_interface")
    compared = 0
    for seed in range(12):
        draw = random.Random(seed)
        call = kind(draw, SIZES) if kind is cached else kind(draw, SIZES, grad=False)
        if "block_table" in call.options:
            continue
        # It loads past a cache's end, and takes spare rows only with an index.
        rows = len(call.qkv[0]) if kind is cached and "cache_batch_idx" not in call.options else None
        ours, theirs = (call._replace(qkv=[x[:rows].nan_to_num() for x in call.qkv]) for _ in range(2))
        assert_agree(ours.on(fa3), theirs.on(real))
        assert_agree(*[{"out": x.qkv[1], "values": x.qkv[2]} for x in (ours, theirs)])
        compared += 1
    assert compared >= 6


@pytest.mark.parametrize(
    ("library", "kind", "features"),
    [
        (fa2, varlen, "window"),
        (fa2, varlen, "window alibi"),
        (fa2, batched, "window alibi"),
        (fa3, varlen, "window used"),
        (fa2, cached, "window"),
        (fa2, cached, "alibi"),
    ],
    ids=name_of,
)
def test_drawn_calls_are_right_and_never_wait(library, kind, features):
    for seed in range(6):
        call = kind(random.Random(seed), SIZES, features)
        with record() as calls:
            assert_right(call, library)
        assert [x.provider for x in calls] == ["triton"]
        with never_waiting():
            out = getattr(library, call.function)(*call.qkv, **call.options)
            if out.requires_grad:
                torch.autograd.grad(out, call.qkv, out.detach())


def test_fp8_takes_varlen_with_no_wait():
    call = varlen(random.Random(1), SIZES, grad=False)
    wanted = call.expected()["out"]
    with attention_provider("fp8", min_seq=0, fallback="error"), never_waiting():
        out = fa2.flash_attn_varlen_func(*call.qkv, **call.options)
    assert_agree({"out": out}, {"out": wanted}, 0.05)


@pytest.mark.parametrize("alibi", [False, True])
def test_memory_is_linear_and_a_first_call_does_not_wait(alibi):
    """At this length a dense bool mask would take 16 GiB, and a slot of bits for every tile 2 GiB."""
    total = 2**17
    qkv = [SIZES.normal(total, 2, grad=True) for _ in "qkv"]
    offsets = SIZES.integers([*range(0, total, 1000), total])
    slopes = torch.rand(2, device="cuda") if alibi else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with never_waiting():
        out = fa2.flash_attn_varlen_func(
            *qkv, offsets, offsets.clone(), 1000, 1000, causal=True, alibi_slopes=slopes
        )
        torch.autograd.grad(out, qkv, out.detach())
    assert torch.cuda.max_memory_allocated() - before < 8 * qkv[0].nbytes


def test_deterministic_gradients_repeat_bit_for_bit():
    call = varlen(random.Random(0), SIZES._replace(longest=3000), "deterministic")
    first = call.on(fa2)
    assert_agree(first, call.expected())
    for _ in range(5):
        assert all(map(torch.equal, first.values(), call.on(fa2).values()))


@pytest.mark.parametrize("mode", ["graph", "inference", "compiled"])
def test_offsets_may_change_in_place(mode):
    call = varlen(random.Random(5), SIZES, grad=False)
    wanted = call.expected()["out"]
    attend = fa2.flash_attn_varlen_func
    attend = torch.compile(attend, fullgraph=True, backend="aot_eager") if mode == "compiled" else attend
    with torch.inference_mode(mode == "inference"):
        offsets = call.options["cu_seqlens_k"].clone()
        offsets[1:-1] = 0

        def step():
            return attend(*call.qkv, **{**call.options, "cu_seqlens_k": offsets})

        graph, out = captured(step, step) if mode == "graph" else (None, step())
        offsets.copy_(call.options["cu_seqlens_k"])
        if graph is None:
            out = step()
        else:
            graph.replay()
    assert_agree({"out": out}, {"out": wanted})


def test_a_captured_decoding_step_follows_the_cache():
    keys, values = (torch.full_like(SIZES.normal(2, 1024, 2), torch.nan) for _ in "kv")
    q, k, v, lengths = (
        SIZES.normal(2, 1, 4),
        SIZES.normal(2, 1, 2),
        SIZES.normal(2, 1, 2),
        SIZES.integers([0, 0]),
    )

    def step():
        return fa2.flash_attn_with_kvcache(q, keys, values, k, v, cache_seqlens=lengths, causal=True)

    graph, out = captured(step, step)
    for length in range(1, 4):
        k.normal_()
        v.normal_()
        graph.replay()
        lengths += 1
        with attention_provider("native_math"):
            wanted = fa2.flash_attn_func(*(x.double() for x in (q, keys[:, :length], values[:, :length])))
        assert_agree({"out": out}, {"out": wanted})
