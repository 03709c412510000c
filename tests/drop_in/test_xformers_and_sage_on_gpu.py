"""The drop-ins beside the real xformers and SageAttention, in one dtype and head size, to compile little."""

import importlib

import pytest
import torch

from attention_dispatch import attention_provider, install, record, registry, uninstall
from attention_dispatch.drop_in import sageattention
from attention_dispatch.drop_in.xformers.ops import fmha
from tests import reference
from tests.drop_in.xformers_calls import KINDS, Call, assert_close
from tests.provider_checks import FP8_ERROR, never_waiting

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
ROUNDING = 2 * torch.finfo(torch.bfloat16).eps


def drawn(kind, seed, heads=(2,)):
    return Call(
        *kind, seed, heads=heads, dim=128, longest=400, tame=True, device=DEVICE, dtype=torch.bfloat16
    )


def need(provider):
    if registry.load(provider).problem:
        pytest.skip(f"needs the real {provider}")


@pytest.mark.parametrize("kind", KINDS, ids=", ".join)
def test_xformers_agrees_with_the_real_one(kind):
    need("xformers")
    real = importlib.import_module("xformers.ops.fmha")
    trains = kind[0] != "padded" and kind != ("tensor", "causal")  # It has no backward for these.
    for seed in range(2):
        call = drawn(kind, seed)
        with record() as calls:
            actual = call.results(fmha, grad=trains)
        assert len(calls) == 1
        assert_close(actual, call.expected()[: len(actual)], ROUNDING)
        assert_close(actual, call.results(real, grad=trains), ROUNDING)


@pytest.mark.parametrize("heads", [(), (2, 2)])
def test_xformers_agrees_in_three_and_five_dimensions(heads):
    need("xformers")
    call, trains = drawn(("whole", "causal"), 0, heads), not heads
    real = importlib.import_module("xformers.ops.fmha")
    assert_close(call.results(fmha, grad=trains), call.results(real, grad=trains), ROUNDING)


@pytest.mark.parametrize(
    "kind", [("blocks", "causal"), ("cross blocks", "local bottom right")], ids=", ".join
)
def test_block_diagonal_calls_neither_wait_nor_build_a_mask(own_kernels, kind):
    call = drawn(kind, 0)
    call.results(fmha)  # Compiles.
    call.q_lens = call.k_lens = [512] * 64
    if kind[0] == "cross blocks":
        call.k_lens = [511, 513] * 32
    tokens = 512 * 64
    call.grad_out, *call.tensors = torch.randn(4, 1, tokens, 2, 128, device=DEVICE, dtype=torch.bfloat16)
    call.results(fmha)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with never_waiting(), record() as calls:
        call.results(fmha)
    assert [each.provider for each in calls] == ["triton"]
    assert torch.cuda.max_memory_allocated() - before < tokens**2 / 2


def assert_like_sage(ours, theirs, exact):
    assert (ours.shape, ours.dtype, ours.stride()) == (theirs.shape, theirs.dtype, theirs.stride())
    assert reference.relative_error(ours, exact) < FP8_ERROR
    assert reference.relative_error(ours, theirs) < FP8_ERROR


@pytest.mark.parametrize(("layout", "causal"), [("HND", False), ("NHD", True)])
def test_sageattn_runs_on_fp8_and_agrees_with_the_real_one(own_kernels, layout, causal):
    need("sage")
    length = 2211 if causal else 2240  # Sage 1 gives weight to what fills its last block of 64 keys.
    qkv = [torch.randn(2, heads, length, 128, device=DEVICE).bfloat16() for heads in (4, 2, 2)]
    exact = reference.attention(*qkv, causal=causal, scale=0.1)[0]
    if layout == "NHD":
        exact, *qkv = (x.transpose(1, 2).contiguous() for x in (exact, *qkv))
    with record() as calls:
        ours = sageattention.sageattn(*qkv, layout, causal, 0.1)
    assert [call.provider for call in calls] == ["fp8"]
    assert_like_sage(
        ours, importlib.import_module("sageattention").sageattn(*qkv, layout, causal, 0.1), exact
    )


@pytest.mark.parametrize("causal", [False, True])
def test_sageattn_varlen_runs_on_fp8_and_agrees_with_the_real_one(own_kernels, causal):
    need("sage")
    q_lens, k_lens = [1500, 3, 700], [1600, 128, 768]  # Unequal, so that the alignment shows.
    qkv = [torch.randn(sum(n), 4, 128, device=DEVICE).bfloat16() for n in (q_lens, k_lens, k_lens)]
    offsets = [torch.tensor([0, *n], device=DEVICE).cumsum(0).int() for n in (q_lens, k_lens)]
    runs = zip(
        *(x.transpose(0, 1).split(n, 1) for x, n in zip(qkv, (q_lens, k_lens, k_lens), strict=True)),
        strict=True,
    )
    exact = torch.cat([reference.attention(*run, causal=causal)[0] for run in runs], 1).transpose(0, 1)
    arguments = *qkv, *offsets, max(q_lens), max(k_lens), causal
    with record() as calls:
        ours = sageattention.sageattn_varlen(*arguments)
    assert [call.provider for call in calls] == ["fp8"]
    assert_like_sage(ours, importlib.import_module("sageattention").sageattn_varlen(*arguments), exact)


@pytest.mark.parametrize(
    ("provider", "function"),
    [
        ("flash", "flash_attn:flash_attn_func"),
        ("flash_3", "flash_attn_interface:flash_attn_func"),
        ("xformers", "xformers.ops:memory_efficient_attention"),
        ("sage", "sageattention:sageattn"),
    ],
)
def test_each_real_library_runs_under_its_own_drop_in(provider, function):
    registry.forget(provider)
    install(replace="all")
    try:
        need(provider)
        module, _, name = function.partition(":")
        attend = getattr(importlib.import_module(module), name)
        assert attend.__module__.startswith("attention_dispatch.drop_in")
        options = {"tensor_layout": "NHD"} if provider == "sage" else {}
        call = drawn(("whole", "none"), 0)
        call.scale = None
        # The adapter of FlashAttention is traced into the library, whose modules must then be the real ones.
        for run in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True)):
            with attention_provider(provider, fallback="error"):
                out = run(*call.tensors, **options)
            assert_close([out], call.expected()[:1], FP8_ERROR if provider == "sage" else ROUNDING)
    finally:
        uninstall()
