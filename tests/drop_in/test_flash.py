"""The drop-ins for FlashAttention 2 and 3, against float64 and the real signatures."""

import copy
import importlib
import inspect
import json
import math
import pickle
import random
from unittest import mock

import pytest
import torch

from attention_dispatch import InvalidArguments, UnsupportedCall, attention_provider, record
from attention_dispatch.backends import native_math
from attention_dispatch.drop_in import flash_attn as fa2
from attention_dispatch.drop_in import flash_attn_interface as fa3
from attention_dispatch.drop_in.flash_attn import bert_padding
from attention_dispatch.drop_in.flash_attn import flash_attn_interface as private
from tests.drop_in.flash_calls import (
    Sizes,
    assert_agree,
    assert_right,
    batched,
    cached,
    varlen,
    with_nan_tail,
)
from tests.paths import ROOT
from tests.reference import relative_error

SIGNATURES = json.loads((ROOT / "tests/backends/stand_ins/signatures.json").read_text())
SMALL = Sizes()
OFFSETS = torch.tensor([0, 3, 8], dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("key", "module"), [("flash_2", private), ("flash_2_padding", bert_padding), ("flash_3", fa3)]
)
def test_signatures_are_the_real_ones(key, module):
    recorded = {name: text for name, text in SIGNATURES[key].items() if name != "origin"}
    assert len(recorded) >= 3
    for name, text in recorded.items():
        own = inspect.signature(getattr(module, name)).parameters.values()
        bare = inspect.Signature([x.replace(annotation=x.empty) for x in own])
        assert bare == inspect.signature(eval(f"lambda {text}: 0")), name


@pytest.mark.parametrize("provider", ["auto", "native", "native_flash", "native_math"])
@pytest.mark.parametrize(
    ("library", "kind", "features"),
    [
        (fa2, batched, "window deterministic"),
        (fa2, batched, "window alibi"),
        (fa2, varlen, "window"),
        (fa2, varlen, "window alibi"),
        (fa2, cached, "window"),
        (fa2, cached, "window alibi"),
        (fa3, batched, "window"),
        (fa3, varlen, "window used"),
    ],
    ids=lambda x: getattr(x, "__name__", x).rpartition(".")[2],
)
def test_drawn_calls_on_the_provider_in_force(provider, library, kind, features):
    features += " softcap" * (provider in ("auto", "native_math"))
    for seed in range(12):
        call = kind(random.Random(seed), SMALL, features)
        with attention_provider(provider, fallback="error"), record() as calls:
            if provider != "native":
                assert_right(call, library)
            else:  # SDPA has no log-sum-exp.
                wanted = call.expected()["out"]
                assert (
                    relative_error(getattr(library, call.function)(*call.qkv, **call.options), wanted) < 1e-5
                )
        assert len(calls) == 1 and provider in ("auto", calls[0].provider)


def test_drawn_caches_of_fa3():
    for seed in range(20):
        assert_right(cached(random.Random(seed), SMALL, "window softcap", table="page_table"), fa3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_drawn_calls_in_16_bits(dtype):
    for seed, kind in enumerate([batched, varlen, cached] * 3):
        assert_right(kind(random.Random(seed), Sizes(dtype), "window alibi" if seed % 2 else ""), fa2)


def test_packed_forms_equal_the_plain_ones():
    qkv = SMALL.normal(2, 8, 3, 4)
    q, k, v = qkv.unbind(2)
    options = {"causal": True, "window_size": (3, 0), "softcap": 2.0, "softmax_scale": 0.4}
    wanted = fa2.flash_attn_func(q, k, v, **options)
    assert torch.equal(fa2.flash_attn_qkvpacked_func(qkv, **options), wanted)
    assert torch.equal(fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], **options), wanted)
    assert torch.equal(fa3.flash_attn_qkvpacked_func(qkv, **options), wanted)
    assert torch.equal(fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=4, **options), wanted)
    options["alibi_slopes"], lengths = torch.rand(2, 4), (OFFSETS, OFFSETS, 5, 5)
    wanted = fa2.flash_attn_varlen_func(q[0], k[0], v[0], *lengths, **options)
    assert torch.equal(fa2.flash_attn_varlen_qkvpacked_func(qkv[0], OFFSETS, 5, **options), wanted)
    assert torch.equal(fa2.flash_attn_varlen_kvpacked_func(q[0], qkv[0, :, 1:], *lengths, **options), wanted)


def test_each_library_has_its_own_lse_for_an_empty_row():
    q, k = SMALL.normal(1, 5, 2), SMALL.normal(1, 2, 2)
    for library, empty in ((fa2, math.inf), (fa3, -math.inf)):
        out, lse, *_ = library.flash_attn_func(q, k, k, causal=True, return_attn_probs=True)
        assert (lse[..., :3] == empty).all() and lse[..., 3:].isfinite().all() and not out[:, :3].any()


def test_dropout_drops_that_share_of_each_sequences_weights():
    q, v = torch.zeros(128, 4, 128), torch.eye(128)[:, None].expand(-1, 4, -1)
    offsets = torch.tensor([0, 64, 128], dtype=torch.int32)
    weights = fa2.flash_attn_varlen_func(q, q, v, offsets, offsets, 64, 64, 0.25)
    assert not weights[:64, :, 64:].any() and not weights[64:, :, :64].any()
    assert weights.unique().tolist() == pytest.approx([0, 1 / 64 / 0.75])
    assert (weights[:64, :, :64] == 0).float().mean() == pytest.approx(0.25, abs=0.02)


def test_calls_with_no_token():
    q, none, offsets = SMALL.normal(3, 2, grad=True), SMALL.normal(0, 2), SMALL.integers([0, 0])
    assert (
        fa2.flash_attn_varlen_func(none, none, none, offsets, offsets, 0, 0, causal=True).shape == none.shape
    )
    out = fa2.flash_attn_varlen_func(
        q, none, none, SMALL.integers([0, 3]), offsets, 3, 0, alibi_slopes=torch.ones(2)
    )
    assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()
    cache = torch.full((1, 4, 2, 16), math.nan)
    for length in (0, offsets[:1]):
        assert not fa2.flash_attn_with_kvcache(q[None], cache, cache, cache_seqlens=length).any()


def test_offsets_may_be_padded_and_leave_tokens_out():
    q = SMALL.normal(11, 2)
    wanted = fa2.flash_attn_varlen_func(q[:8], q[:8], q[:8], OFFSETS, OFFSETS, 5, 5, causal=True)
    for padding in (0, 8):
        offsets = torch.tensor([0, 3, 8, padding, padding])
        out = fa2.flash_attn_varlen_func(q, q, q, offsets, offsets.clone(), 5, 5, causal=True)
        assert relative_error(out[:8], wanted) < 1e-6 and not out[8:].any()


@pytest.mark.parametrize("features", ["", "alibi"])
def test_a_backward_sees_the_offsets_that_its_forward_saw(features):
    call = varlen(random.Random(5), SMALL, features)
    wanted = call.expected()

    def attend_then_change(*args, **options):
        found = fa2.flash_attn_varlen_func(*args, **options)
        options["cu_seqlens_k"][1:-1] = 0
        options.get("alibi_slopes", torch.zeros(1)).mul_(9)
        return found

    with mock.patch.object(native_math, "CPU_CHUNK_SCORES", 500), attention_provider("native_math"):
        assert_agree(call.on(mock.Mock(flash_attn_varlen_func=attend_then_change)), wanted)


def test_only_the_new_tokens_of_a_cache_change():
    keys, values, k, v = (
        SMALL.normal(3, 8, 2),
        SMALL.normal(3, 8, 2),
        SMALL.normal(2, 2, 2),
        SMALL.normal(2, 2, 2),
    )
    wanted, lengths = [keys.clone(), values.clone()], SMALL.integers([1, 6])
    for cache, new in zip(wanted, (k, v), strict=True):
        cache[2, 1:3], cache[0, 6:8] = new
    fa2.flash_attn_with_kvcache(k, keys, values, k, v, None, None, lengths, SMALL.integers([2, 0]))
    assert torch.equal(keys, wanted[0]) and torch.equal(values, wanted[1]) and lengths.tolist() == [1, 6]


@pytest.mark.parametrize("provider", ["native", "native_flash", "native_math"])
@pytest.mark.parametrize("features", ["window", "alibi"])
def test_tokens_past_the_last_offset_may_hold_nan(provider, features):
    with attention_provider(provider, fallback="error"), record() as calls:
        for seed in range(3):
            call = with_nan_tail(varlen(random.Random(seed), SMALL, features), 5)
            if provider != "native":
                assert_right(call, fa2)
            else:  # It has no log-sum-exp.
                out = fa2.flash_attn_varlen_func(*call.qkv, **call.options)
                assert relative_error(out, call.expected()["out"]) < 1e-5
    assert {call.provider for call in calls} == {provider}


def test_compiled_tokens_past_the_last_offset_may_hold_nan():
    torch.compiler.reset()
    compiled = torch.compile(fa2.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    call = with_nan_tail(varlen(random.Random(1), SMALL), 5)
    assert_right(call, mock.Mock(flash_attn_varlen_func=compiled))


def test_packed_queries_on_pages():
    q, k, v = SMALL.normal(8, 4), SMALL.normal(5, 4, 2), SMALL.normal(5, 4, 2)
    pages, key_offsets = SMALL.integers([[3, 0, -1], [4, 2, 1]]), SMALL.integers([0, 6, 16])
    flat = [torch.cat([x[3], x[0, :2], x[4], x[2], x[1, :2]]) for x in (k, v)]
    k[0, 2:] = v[0, 2:] = k[1, 2:] = v[1, 2:] = math.nan
    wanted = fa2.flash_attn_varlen_func(q, *flat, OFFSETS, key_offsets, 5, 10, causal=True)
    by_fa2 = fa2.flash_attn_varlen_func(q, k, v, OFFSETS, key_offsets, 5, 10, causal=True, block_table=pages)
    by_fa3 = fa3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=key_offsets.diff(), page_table=pages, cu_seqlens_q=OFFSETS, causal=True
    )
    assert relative_error(by_fa2, wanted) < 1e-6 and relative_error(by_fa3, wanted) < 1e-6


def test_8bit_inputs_and_qv_of_fa3():
    q, k, v = (SMALL.normal(2, 9, heads).to(torch.float8_e4m3fn) for heads in (4, 2, 2))
    scales = torch.rand(3, 2, 2) + 0.5
    out = fa3.flash_attn_func(q, k, v, None, False, None, *scales)
    wide = [
        x.double() * scale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, scale in zip((q, k, v), scales, strict=True)
    ]
    assert out.dtype == torch.bfloat16 and relative_error(out, fa3.flash_attn_func(*wide)) < 2**-6

    q, k, v, qv = SMALL.normal(4, 1, 9, 1).double()
    scores = (q[0, :, 0] @ k[0, :, 0].T + qv[0, :, 0] @ v[0, :, 0].T) / 32**0.5
    assert (
        relative_error(fa3.flash_attn_func(q, k, v, qv=qv)[0, :, 0], scores.softmax(1) @ v[0, :, 0]) < 1e-12
    )


def test_the_private_passes_make_a_ring():
    """Each half of the keys gets its gradients from the output and log-sum-exp of the whole."""
    q, k, v = (SMALL.normal(2, 12, heads, grad=True) for heads in (4, 2, 2))
    settings, grad_out = (0.0, 0.3, False, -1, -1, 0.0, None, False), SMALL.normal(2, 12, 4)
    wanted = torch.autograd.grad(fa2.flash_attn_func(q, k, v, softmax_scale=0.3), (q, k, v), grad_out)
    out, lse, _, _ = private._flash_attn_forward(q, k, v, *settings)
    shares, grad_k, grad_v = torch.empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for share, half in zip(shares, (slice(5), slice(5, None)), strict=True):
        grads = share, grad_k[:, half], grad_v[:, half]
        private._flash_attn_backward(grad_out, q, k[:, half], v[:, half], out, lse, *grads, *settings)
    assert max(map(relative_error, (shares.sum(0), grad_k, grad_v), wanted)) < 1e-5


def test_the_private_varlen_passes_with_empty_rows():
    qkv, grad_out = [SMALL.normal(8, 2, grad=True) for _ in "qkv"], SMALL.normal(8, 2)
    lengths, slopes = (OFFSETS, SMALL.integers([0, 6, 8]), 5, 6), torch.rand(2)
    whole = fa2.flash_attn_varlen_func(*qkv, *lengths, 0.0, 0.3, True, (2, 0), 0.0, slopes)
    settings, grads = (*lengths, 0.0, 0.3, True, 2, 0, 0.0, slopes, False), torch.empty(3, 8, 2, 16)
    out, lse, _, _ = private._flash_attn_varlen_forward(*qkv, *settings)
    private._flash_attn_varlen_backward(grad_out, *qkv, out, lse, *grads, *settings)
    assert relative_error(out, whole) < 1e-6 and lse.isposinf().any()
    assert max(map(relative_error, grads, torch.autograd.grad(whole, qkv, grad_out))) < 1e-5


def test_padding_round_trips_with_gradients():
    x, mask = SMALL.normal(2, 4, grad=True), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == (
        [1, 2, 4, 5, 6],
        [0, 2, 5],
        3,
        [2, 3],
    )
    assert offsets.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], mask[..., None].expand_as(x).float())

    *_, offsets, longest, used = bert_padding.unpad_input(x, mask, torch.tensor([[1, 0, 0, 1], [0] * 4]))
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 7], 4, [2, 3])
    in_length = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, in_length)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    chosen, whole = bert_padding.index_first_axis_residual(x, torch.tensor([1]))
    assert torch.autograd.grad(chosen.sum() + whole.sum(), x)[0][:, 0, 0].tolist() == [1, 2]


Q = torch.zeros(2, 8, 2, 16)
_VARLEN = Q[0], Q[0], Q[0], OFFSETS


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fa2.flash_attn_func(Q, Q, Q, 0.1, return_attn_probs=True), UnsupportedCall, "with dropout"),
        (lambda: fa3.flash_attn_func(Q, Q, Q, attention_chunk=4), UnsupportedCall, "attention_chunk"),
        (lambda: fa3.flash_attn_func(Q, Q, Q, k_descale=torch.ones(2, 2)), UnsupportedCall, "descales"),
        (lambda: fa3.flash_attn_with_kvcache(Q, Q, Q, cu_seqlens_k_new=OFFSETS), UnsupportedCall, "packed"),
        (lambda: fa2.flash_attn_func(Q[0], Q, Q), InvalidArguments, "layout"),
        (lambda: fa2.flash_attn_qkvpacked_func(Q), InvalidArguments, "layout"),
        (lambda: fa3.flash_attn_qkvpacked_func(Q), InvalidArguments, "num_heads_q"),
        (lambda: fa2.flash_attn_func(Q, Q, Q, window_size=4), InvalidArguments, "two integers"),
        (lambda: fa2.flash_attn_func(Q, Q, Q, alibi_slopes=torch.ones(3)), InvalidArguments, "alibi_slopes"),
        (lambda: fa2.flash_attn_varlen_func(*_VARLEN, OFFSETS[:2], 5, 5), InvalidArguments, "2 numbers"),
        (lambda: fa2.flash_attn_varlen_func(*_VARLEN, OFFSETS * 2, 5, 5), InvalidArguments, "8 tokens"),
        (lambda: fa2.flash_attn_varlen_func(*_VARLEN, OFFSETS.flip(0), 5, 5), InvalidArguments, "not rise"),
        (lambda: fa2.flash_attn_varlen_func(*_VARLEN, OFFSETS.float(), 5, 5), InvalidArguments, "integer"),
        (lambda: fa2.flash_attn_with_kvcache(Q, Q, Q, Q, Q), InvalidArguments, "cache_seqlens"),
        (lambda: fa2.flash_attn_with_kvcache(Q, Q, Q, Q, Q, cache_seqlens=1), InvalidArguments, "room for 8"),
        (lambda: fa2.flash_attn_with_kvcache(Q, Q[:1], Q[:1]), InvalidArguments, "1 rows"),
        (
            lambda: fa2.flash_attn_with_kvcache(Q, Q, Q, block_table=OFFSETS),
            InvalidArguments,
            "table of pages",
        ),
    ],
)
def test_what_cannot_be_honoured_raises(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("module", [fa2, private, bert_padding, fa3], ids=lambda x: x.__name__)
def test_a_missing_name_says_why_and_probes_still_work(module):
    with pytest.raises(ImportError, match=r"drop-in for flash_attn.* has no 'absent': .*install the real"):
        exec(f"from {module.__name__} import absent")
    assert not hasattr(module, "absent") and inspect.unwrap(module) is module
    function = next(x for name, x in inspect.getmembers(module, inspect.isfunction) if name[0] != "_")
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function
    assert importlib.import_module(module.__name__) is module


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "backend"), [(False, "aot_eager"), (True, "eager")])
@pytest.mark.parametrize(
    ("library", "kind", "features"),
    [(fa2, batched, "window"), (fa2, varlen, "window alibi"), (fa2, cached, "alibi"), (fa3, varlen, "used")],
    ids=["batched", "varlen", "cached", "used"],
)
def test_compiles_whole(library, kind, features, dynamic, backend):
    for seed in range(2):
        torch.compiler.reset()
        call = kind(random.Random(seed), SMALL, features)
        function = getattr(library, call.function)
        compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)
        assert_right(call, mock.Mock(**{call.function: compiled}))


@pytest.mark.parametrize(("padding", "longest"), [([], 3), ([0], 10)])
def test_pages_go_by_the_offsets_alone(padding, longest):
    q, k, v = SMALL.normal(8, 4), SMALL.normal(6, 4, 2), SMALL.normal(6, 4, 2)
    flat = [torch.cat([x[:2].flatten(0, 1)[:6], x[3:].flatten(0, 1)[:10]]) for x in (k, v)]
    wanted = fa2.flash_attn_varlen_func(q, *flat, OFFSETS, SMALL.integers([0, 6, 16]), 5, 10)
    offsets = [SMALL.integers(x + padding) for x in ([0, 3, 8], [0, 6, 16])]
    pages = SMALL.integers([[0, 1, 2], [3, 4, 5], *[[0, 0, 0]] * len(padding)])
    out = fa2.flash_attn_varlen_func(q, k, v, *offsets, 5, longest, block_table=pages)
    assert relative_error(out, wanted) < 1e-6


@pytest.mark.parametrize(
    ("name", "indices"),
    [("block_table", [[0, -1], [1, 2]]), ("block_table", [[0, 3], [1, 2]]), ("cache_batch_idx", [-1, 0])],
)
def test_an_index_outside_the_cache_raises_before_anything_is_written(name, indices):
    q, cache = SMALL.normal(2, 1, 2), SMALL.normal(3, 4, 2)
    before, used = cache.clone(), SMALL.integers([4 if name == "block_table" else 3, 1])
    with pytest.raises(InvalidArguments, match="pass indices from 0 to 2"):
        fa2.flash_attn_with_kvcache(
            q, cache, cache, q, q, cache_seqlens=used, **{name: SMALL.integers(indices)}
        )
    assert torch.equal(cache, before)
