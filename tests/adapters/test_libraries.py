"""What is particular to one library."""

import sys

import pytest
import torch

from attention_dispatch import (
    InvalidArguments,
    ProviderUnavailable,
    attention_dispatch,
    attention_provider,
    available_providers,
    explain,
    masks,
)
from attention_dispatch.backends.lowering import library, packing
from attention_dispatch.conformance import verify
from tests.adapters.checks import check, inputs, reason
from tests.adapters.stand_ins import LIBRARIES, PAIRS, core
from tests.reference import attention, relative_error


@pytest.mark.parametrize(("provider", "name"), PAIRS)
def test_declines_the_cpu(stand_in, provider, name):
    stand_in(name, capability=(0, 0))
    assert "query is on cpu; use an NVIDIA GPU" in reason(provider, inputs(), is_causal=True)


@pytest.mark.parametrize(
    ("provider", "name", "capability", "grad", "arguments", "words"),
    [
        ("flash", "flash_2", (9, 0), False, {"dropout_p": 0.1, "softcap": 5.0}, "softcap"),
        ("flash", "flash_2", (9, 0), False, {"attn_mask": torch.eye(24).bool()}, "a mask of this form"),
        ("flash", "flash_2", (7, 5), False, {}, "Ampere or newer"),
        ("flash_3", "flash_3", (9, 0), False, {"dropout_p": 0.1}, "dropout"),
        ("flash_3", "flash_3", (10, 0), False, {}, "to Hopper"),
        ("flash_3", "fa3_fwd", (9, 0), True, {}, "gradients"),
        ("flash_3", "fa3_fwd", (9, 0), False, {"attn_mask": masks.sliding_window(3)}, "sliding window"),
        ("flash_3", "flash_3_old", (9, 0), False, {"return_lse": True}, "return_lse"),
        ("flash_4", "flash_4", (8, 0), True, {}, "gradients"),
        ("flash_4", "flash_4", (9, 0), False, {"score_mod": lambda score, *_: score}, "score_mod"),
        ("xformers", "xformers", (9, 0), False, {"attn_mask": torch.zeros(24, 24)}, "would be rounded"),
        ("sage", "sage_2", (9, 0), True, {}, "gradients"),
        ("sage", "sage_2", (10, 0), False, {}, "compute capability 8.0"),
        ("sage_hub", "kernels", (8, 6), False, {}, "compute capability 8.0, 8.9"),
        ("sage_qk_int8_pv_fp8_cuda_sm90", "sage_2", (8, 9), False, {}, "compute capability 9.0"),
        ("fla", "fla", (9, 0), False, {}, "not causal"),
    ],
)
def test_declines_with_a_reason(stand_in, provider, name, capability, grad, arguments, words):
    stand_in(name, capability)
    assert words in reason(provider, inputs(grad=grad), **arguments)
    assert not core.calls


@pytest.mark.parametrize(
    ("provider", "name", "words"),
    [
        ("flash", "flash_4", "pip install flash-attn"),  # The two share the package `flash_attn`.
        ("flash_4", "flash_2", "flash-attn-4"),
        ("sage_qk_int8_pv_fp16_cuda", "sage_1", "it came in version 2"),
    ],
)
def test_another_version_is_not_taken_for_the_library(stand_in, provider, name, words):
    stand_in(name)
    with pytest.raises(ProviderUnavailable, match=words):
        attention_dispatch(*inputs(), provider=provider)


def test_a_build_of_sage_without_a_kernel(stand_in):
    stand_in("sage_2")
    sys.modules["sageattention.core"].SM90_ENABLED = False
    usable = available_providers()
    assert "sage_qk_int8_pv_fp8_cuda" in usable and "sage_qk_int8_pv_fp8_cuda_sm90" not in usable


def test_the_stand_in_for_sage_1_has_its_traps():
    sageattn = LIBRARIES["sage_1"]["sageattention"]["sageattn"]
    q, k, v = inputs(64, dim=64)
    before = k.clone()
    out = sageattn(q, k, v, scale=9.0, attn_mask=torch.eye(64).bool())
    assert not torch.equal(k, before)
    assert relative_error(out, attention(q, before, v)[0]) < 0.01


@pytest.mark.parametrize(
    ("provider", "name"),
    [("sage", "sage_1"), ("sage_varlen", "sage_2"), ("sage_qk_int8_pv_fp16_cuda", "sage_2")],
)
def test_sage_takes_values_past_the_range_of_float16(stand_in, provider, name):
    stand_in(name)
    q, k, v = inputs(64)
    check(provider, (q, k, v))
    assert len(core.calls) == 1
    check(provider, (q, k, v * 1e6))


def test_options_reach_a_sage_kernel(stand_in):
    stand_in("sage_2")
    module, seen = sys.modules["sageattention"], {}
    kernel = module.sageattn_qk_int8_pv_fp8_cuda
    module.sageattn_qk_int8_pv_fp8_cuda = lambda *qkv, **named: seen.update(named) or kernel(*qkv, **named)
    options = {"pv_accum_dtype": "fp32", "smooth_k": False}
    check("sage_qk_int8_pv_fp8_cuda", inputs(), attention_kwargs=options)
    assert options.items() <= seen.items()


def test_nothing_is_downloaded_until_a_hub_provider_is_named(stand_in):
    stand_in("kernels")
    assert "flash_hub" in available_providers()
    attention_dispatch(*inputs())
    verify(cases="decode", device="cpu")
    assert not core.calls
    for _ in range(2):
        check("flash_hub", inputs())
    assert core.calls == ["get_kernel", "flash_attn_func", "flash_attn_func"]


def test_a_kernel_from_a_local_folder(stand_in, tmp_path):
    stand_in("kernels")
    (tmp_path / "flash-attn3" / "build").mkdir(parents=True)
    with attention_provider("flash_3_hub", kernel_path=tmp_path / "flash-attn3"):
        out = attention_dispatch(*inputs())
    assert core.calls == ["get_local_kernel", "flash_attn_func"]
    assert relative_error(out, attention(*inputs())[0]) < 0.01
    with pytest.raises(InvalidArguments, match="is not a folder"):
        attention_dispatch(*inputs(), attention_kwargs={"kernel_path": "no-such"}, provider="flash_3_hub")


def test_a_chain_moves_past_a_kernel_that_cannot_be_loaded(stand_in):
    stand_in("kernels")
    plan = explain(*inputs(), attention_kwargs={"kernel_version": 1}, provider="flash_hub,flash_3_hub")
    assert plan.provider == "flash_3_hub"
    assert "can't load version 1 of kernels-community/flash-attn2" in plan.declined["flash_hub"]


def test_a_mask_edited_in_place_is_packed_again(stand_in):
    stand_in("flash_2")
    keep = torch.ones(2, 1, 1, 24, dtype=torch.bool)
    for hidden in (2, 7):
        keep.data[0, :, :, :hidden] = False
        check("flash", inputs(), keep, keep=keep)
    assert core.calls == ["flash_attn_varlen_func"] * 2


@pytest.mark.parametrize("keep", [None, torch.arange(24) % 3 > 0])
def test_a_batch_past_the_grid_limit_is_split(stand_in, monkeypatch, keep):
    stand_in("flash_2")
    monkeypatch.setattr(packing, "_last_plan", [])
    for module in (library, packing):
        monkeypatch.setattr(module, "MAX_GRID", 4)
    check("flash", inputs(batch=5), keep, keep=keep)
    assert len(core.calls) == 3
