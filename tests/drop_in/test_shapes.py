"""Shapes that every real library refuses."""

from functools import partial

import pytest
import torch

from attention_dispatch import InvalidArguments
from attention_dispatch.drop_in import flash_attn, flash_attn_interface, sageattention, xformers

OFFSETS = torch.tensor([0, 3], dtype=torch.int32)
CALLS = {
    "flash_attn": flash_attn.flash_attn_func,
    "flash_attn_interface": flash_attn_interface.flash_attn_func,
    "varlen": lambda *qkv: flash_attn.flash_attn_varlen_func(*[x[0] for x in qkv], OFFSETS, OFFSETS, 3, 3),
    "xformers": xformers.ops.memory_efficient_attention,
    "sageattention": partial(sageattention.sageattn, tensor_layout="NHD"),
}


@pytest.mark.parametrize("name", CALLS)
def test_fewer_values_than_keys_raise(name):
    x = torch.randn(1, 6, 2, 16)
    with pytest.raises(InvalidArguments):
        CALLS[name](x, x, x[:, :3])
