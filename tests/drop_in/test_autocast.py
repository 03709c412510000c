"""One rule in every drop-in: autocast changes nothing, unless the inputs' dtypes are mixed."""

import pytest
import torch

from attention_dispatch.drop_in import flash_attn, flash_attn_interface, sageattention, xformers
from tests.probes import qkv

OFFSETS = torch.tensor([0, 2, 6], dtype=torch.int32)
ANGLES = torch.arange(24.0).view(12, 2)


def varlen(function):
    return lambda *inputs: function(*[x[0] for x in inputs], OFFSETS, OFFSETS, 4, 4)


def decode(q, k, v):
    caches = [x.detach().repeat(1, 2, 1, 1) for x in (k, v)]
    return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, ANGLES.cos(), ANGLES.sin(), 6)


def from_lists(*inputs):
    lists = [x.split(3, 1) for x in inputs]
    bias, *joined = xformers.ops.fmha.BlockDiagonalMask.from_tensor_lists_qkv(*lists)
    return xformers.ops.memory_efficient_attention(*joined, bias)


CALLS = {
    "flash_attn": flash_attn.flash_attn_func,
    "flash_attn, varlen": varlen(flash_attn.flash_attn_varlen_func),
    "flash_attn, cache": decode,
    "flash_attn_interface": flash_attn_interface.flash_attn_func,
    "flash_attn_interface, varlen": varlen(flash_attn_interface.flash_attn_varlen_func),
    "flash_attn_interface, qv": lambda q, k, v: flash_attn_interface.flash_attn_func(q, k, v, qv=q),
    "xformers": xformers.ops.memory_efficient_attention,
    "xformers, no heads": lambda *x: xformers.ops.memory_efficient_attention(*[each[0] for each in x]),
    "xformers, groups": lambda *x: xformers.ops.memory_efficient_attention(*[each[None] for each in x]),
    "xformers, lists": from_lists,
    "sageattention": sageattention.sageattn,
    "sageattention, varlen": varlen(sageattention.sageattn_varlen),
}
DTYPES = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("name", CALLS)
def test_inputs_of_one_dtype_give_what_they_do_without_autocast(name):
    for dtype in DTYPES:
        inputs = qkv(1, 6, 2, 16, dtype=dtype, requires_grad=True)
        expected = CALLS[name](*inputs)
        (expected_grad,) = torch.autograd.grad(expected.square().sum(), inputs[0])
        for cast_to in DTYPES[:2]:
            with torch.autocast("cpu", cast_to):
                out = CALLS[name](*inputs)
            assert out.dtype == dtype and out.equal(expected), (dtype, cast_to)
            assert torch.autograd.grad(out.square().sum(), inputs[0])[0].equal(expected_grad)


@pytest.mark.parametrize("name", [name for name in CALLS if "cache" not in name])
def test_mixed_inputs_get_autocasts_dtype(name):
    q, k, v = qkv(1, 6, 2, 16, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        out = CALLS[name](q.float(), k.float(), v)
    assert out.dtype == torch.bfloat16 and out.equal(CALLS[name](q, k, v))


def test_index_select_cat_keeps_its_dtype():
    rows = torch.arange(6.0).view(3, 2).half()
    with torch.autocast("cpu", torch.bfloat16):
        out = xformers.ops.index_select_cat([rows, rows], [torch.tensor([2]), torch.tensor([0])])
    assert out.dtype == torch.float16 and out.tolist() == [4, 5, 0, 1]
