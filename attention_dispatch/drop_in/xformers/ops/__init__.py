"""`xformers.ops`."""

import torch

from attention_dispatch.drop_in.missing import missing_names
from attention_dispatch.drop_in.xformers.ops import fmha
from attention_dispatch.drop_in.xformers.ops.fmha import (
    AttentionBias,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)
from attention_dispatch.drop_in.xformers.ops.indexing import index_select_cat, scaled_index_add

AttentionMask = AttentionBias

__all__ = [
    "AttentionBias",
    "AttentionMask",
    "AttentionOp",
    "AttentionOpBase",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "scaled_index_add",
    "unbind",
]
__getattr__ = missing_names("xformers.ops")


def unbind(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    """`torch.unbind`."""
    return x.unbind(dim)
