"""Masks of sequences on our kernels: their tiles, ALiBi, and decoding from a cache."""

import itertools
import random
from unittest import mock

import pytest
import torch

from attention_dispatch import attention_provider, explain, masks, record
from attention_dispatch.dispatch import signature
from attention_dispatch.drop_in import calls
from attention_dispatch.drop_in import flash_attn as fa2
from attention_dispatch.drop_in import flash_attn_interface as fa3
from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.ops import families, library, programs
from attention_dispatch.kernels.tiles import plain
from attention_dispatch.kernels.tiles.sequences import Geometry, allocate, from_sequences
from attention_dispatch.masks.varlen import Sequences, Vectors
from tests import mask_examples
from tests.drop_in.flash_calls import (
    Sizes,
    assert_agree,
    assert_right,
    batched,
    cached,
    varlen,
    with_nan_tail,
)
from tests.kernels.interpreted.tile_reference import assert_describes
from tests.provider_checks import FP8_GRADIENT_ERROR, check, inputs


@pytest.fixture
def sizes(device):
    torch.manual_seed(0)
    torch.compiler.reset()
    with attention_provider("triton", fallback="error"):
        yield Sizes(torch.bfloat16, device, 128, 140, 2)


def assert_tiles(mask, keep, device):
    (q_len, k_len), query = keep.shape[2:], torch.empty(1, 1, keep.shape[2], 8, device=device)
    geometry = Geometry.of(mask, k_len, True)
    assert_describes(from_sequences(geometry, query, *mask.inputs_on(query.device)).tiles, keep)
    plain.fill_sequences(mask, q_len, k_len, query.device, found := allocate(geometry, query, False))
    assert_describes(found.tiles, keep)


def test_tiles_are_exact_and_tight(device):
    for seed in range(40):
        draw = random.Random(seed)
        q_len, k_len = draw.choice([1, 64, 200, 700]), draw.choice([3, 128, 500, 1100])
        assert_tiles(*mask_examples.example("sequences", draw, 2, 1, q_len, k_len, device), device)


@pytest.mark.parametrize("padding", [[], [0, 0], [0], [600, 600]])
def test_tiles_of_many_sequences_with_padded_offsets(device, padding):
    draw = random.Random(0)
    offsets = [5, *sorted(draw.randint(5, 600) for _ in range(300)), 600]
    keep = torch.zeros(1, 1, 900, 900, dtype=torch.bool)
    for start, end in itertools.pairwise(offsets):
        keep[..., start:end, start:end] = True
    padded = torch.tensor(offsets + padding, dtype=torch.int32, device=device)
    assert_tiles(Sequences(Vectors(padded, padded)), keep, device)


@pytest.mark.parametrize(
    ("library", "kind", "features"),
    [
        (fa2, batched, "window alibi"),
        (fa2, varlen, "window"),
        (fa2, varlen, "window alibi"),
        (fa3, varlen, "window used"),
        (fa2, cached, "window"),
        (fa2, cached, "window alibi"),
    ],
    ids=lambda x: getattr(x, "__name__", x).rpartition(".")[2],
)
def test_drawn_calls(sizes, library, kind, features):
    for seed in range(8 if kind is cached else 3):
        with record() as noted:
            assert_right(
                kind(random.Random(seed), sizes._replace(longest=140 + 160 * (kind is cached)), features),
                library,
            )
        assert [x.provider for x in noted] == ["triton"]


def test_a_prefill_reads_no_unused_key(sizes):
    for seed in range(2):
        assert_right(cached(random.Random(seed), sizes, q_len=70), fa2)


def test_few_packed_queries_decode(sizes):
    call = varlen(random.Random(5), sizes._replace(longest=10), "alibi", grad=False)
    for padded in (1, 2):
        call.qkv[padded] = torch.cat(
            [call.qkv[padded], torch.full_like(sizes.normal(300, call.qkv[1].shape[1]), torch.nan)]
        )
    assert_right(call, fa2)


@pytest.fixture
def portable_kernels():
    """Hopper's load whole tiles of keys and values."""
    with (
        mock.patch.object(families, "best_for", lambda index: families.named("portable")),
        mock.patch.dict(programs._formulas, clear=True),
        mock.patch.dict(programs._programs, clear=True),
    ):
        yield


@pytest.mark.parametrize(("features", "tail"), [("", 3), ("window softcap", 200), ("alibi", 70)])
def test_tokens_past_the_last_offset_may_hold_nan(sizes, portable_kernels, features, tail):
    for seed in (1, 3):
        call = with_nan_tail(varlen(random.Random(seed), sizes._replace(longest=70), features), tail)
        if seed == 3 and features != "alibi":
            for name in ("cu_seqlens_q", "cu_seqlens_k"):
                call.options[name] = torch.nn.functional.pad(call.options[name], (0, 2))
        with record() as noted:
            assert_right(call, fa2)
        assert [x.provider for x in noted] == ["triton"]


@pytest.mark.parametrize("provider", ["fp8", "fp8_emulated"])
def test_8bit_tokens_past_the_last_offset_may_hold_nan(sizes, portable_kernels, provider):
    call = with_nan_tail(varlen(random.Random(1), sizes), 9)
    with attention_provider(provider, min_seq=0, fallback="error"), record() as noted:
        found, wanted = call.on(fa2), call.expected()
    for each in (found, wanted):  # In 8 bits, a query that holds NaN has it for its own log-sum-exp.
        each["lse"] = each["lse"][:, :-9]
    assert_agree(found, wanted, FP8_GRADIENT_ERROR)
    assert [x.provider for x in noted] == [provider]


@pytest.mark.filterwarnings("ignore:.*plain PyTorch")
@pytest.mark.parametrize("fails", [False, True])
def test_compiled_tokens_past_the_last_offset_may_hold_nan(sizes, portable_kernels, fails):
    call = with_nan_tail(varlen(random.Random(4), sizes._replace(longest=50)), 9)
    compiled = torch.compile(fa2.flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    failure = KernelFailure("no kernel") if fails else None
    with (
        mock.patch.object(library, "from_sequences", wraps=from_sequences, side_effect=failure),
        mock.patch.object(programs, "run", wraps=programs.run, side_effect=failure) as run,
    ):
        assert_right(call, mock.Mock(flash_attn_varlen_func=compiled))
    assert run.call_count == 2


def test_a_cache_reaches_the_split_key_kernel(sizes):
    q, k, v = inputs(2, 2, 1, 1500, 128, sizes.dtype, sizes.device, kv_heads=1, grad=False)
    mask = masks.sequences(key_lengths=sizes.integers([700, 3]), key_starts=sizes.integers([33, 0]))
    with mock.patch(
        "attention_dispatch.kernels.portable.decode.launch", side_effect=KernelFailure("stop")
    ) as launch:
        programs._formulas.clear()
        explain(q, k, v, mask, enable_gqa=True)
    assert launch.call_args.args[1][1] > 1  # Its grid's splits.
    check("triton", q, k, v, mask, keep=mask.to_dense(1, 1500))


def test_fp8_takes_sequences(sizes):
    with attention_provider("fp8", min_seq=0, fallback="error"), record() as noted:
        assert_right(varlen(random.Random(1), sizes, "used"), fa3, FP8_GRADIENT_ERROR)
    assert [x.provider for x in noted] == ["fp8"]


@pytest.mark.parametrize("features", ["", "alibi"])
def test_a_kept_plan_reads_offsets_anew_and_its_backward_does_not(sizes, features):
    call = varlen(random.Random(5), sizes._replace(longest=60), features)
    wanted, offsets = call.expected(), call.options["cu_seqlens_k"]
    right = offsets.clone()
    offsets[1:-1] = 0
    call.on(fa2)
    offsets.copy_(right)

    def attend_then_change(*args, **options):
        found = fa2.flash_attn_varlen_func(*args, **options)
        offsets[1:-1] = 0
        return found

    with mock.patch.object(signature, "make_plan", side_effect=AssertionError):
        assert_agree(call.on(mock.Mock(flash_attn_varlen_func=attend_then_change)), wanted)


@pytest.mark.parametrize(("kind", "features"), [(varlen, "alibi deterministic"), (varlen, ""), (cached, "")])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(sizes, kind, features, dynamic):
    call = kind(random.Random(4), sizes._replace(longest=50), features)
    compiled = torch.compile(
        getattr(fa2, call.function), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    with (
        mock.patch.object(calls, "_may_vary", lambda *_: True),
        mock.patch.object(programs, "run", wraps=programs.run) as run,
    ):
        assert_right(call, mock.Mock(**{call.function: compiled}))
    assert {x.args[0].settings.deterministic for x in run.call_args_list} == {"deterministic" in features}


@pytest.mark.parametrize("kind", [varlen, cached])
def test_compiled_calls_outlive_failed_kernels(sizes, kind):
    call = kind(random.Random(4), sizes._replace(longest=50), "alibi")
    compiled = torch.compile(getattr(fa2, call.function), fullgraph=True, backend="aot_eager")
    with (
        mock.patch.object(library, "from_sequences", side_effect=KernelFailure("no tiles")),
        mock.patch.object(programs, "run", side_effect=KernelFailure("no attention")),
        pytest.warns(Warning, match="plain PyTorch"),
    ):
        assert_right(call, mock.Mock(**{call.function: compiled}))
