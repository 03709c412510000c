"""`xformers.ops.fmha`. Every line of `memory_efficient_attention` is paid for on each call."""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.drop_in.autocast import dispatcher
from attention_dispatch.drop_in.calls import check_value_count
from attention_dispatch.drop_in.missing import missing_names, refuse
from attention_dispatch.drop_in.xformers.ops.fmha import attn_bias
from attention_dispatch.drop_in.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)
from attention_dispatch.errors import InvalidArguments, InvalidType


class AttentionOpBase:
    """Names a kernel of xformers. All of those are exact, so the provider in force serves for each."""

    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})


AttentionOp = tuple[type[AttentionOpBase] | None, type[AttentionOpBase] | None]
MemoryEfficientAttentionCutlassOp: AttentionOp = AttentionOpBase, AttentionOpBase
MemoryEfficientAttentionCutlassFwdFlashBwOp = MemoryEfficientAttentionCutlassOp
MemoryEfficientAttentionFlashAttentionOp = MemoryEfficientAttentionCutlassOp

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]
__getattr__ = missing_names("xformers.ops.fmha")


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """On (batch, length, dim), with heads or with groups and heads before `dim`. `p` is for dropout."""
    if op is not None or output_dtype is not None:
        _check_options(op, output_dtype, query.dtype)
    rank = query.ndim
    if key.ndim != rank or value.ndim != rank or not 3 <= rank <= 5:
        raise _shape_error(query, key, value, "give all the layout (batch, length, [[groups,] heads,] dim)")
    if query.is_cpu:
        check_value_count(key, value, 1)
    mask: Any = attn_bias
    is_causal = False
    if isinstance(attn_bias, AttentionBias):
        mask, is_causal = attn_bias._for_call(query, key)
    if mask is not None and (mask is attn_bias or isinstance(mask, Tensor)):
        mask = _by_head(mask, query)
    if rank == 4:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        return dispatcher()(query, key, value, mask, p, is_causal, scale).transpose(1, 2).contiguous()
    if rank == 3:
        query, key, value = query.unsqueeze(1), key.unsqueeze(1), value.unsqueeze(1)
        return dispatcher()(query, key, value, mask, p, is_causal, scale).squeeze(1).contiguous()
    groups = query.shape[2:4]
    if key.shape[2:4] != groups or value.shape[2:4] != groups:
        raise _shape_error(query, key, value, "expand key and value to the query's groups and heads")
    # Heads that `expand` repeated need no copy, unless each must get a gradient of its own.
    trains = torch.is_grad_enabled() and (key.requires_grad or value.requires_grad)
    shared = key.stride(3) == 0 and value.stride(3) == 0 and not trains
    key, value = (
        (key.select(3, 0), value.select(3, 0)) if shared else (key.flatten(2, 3), value.flatten(2, 3))
    )
    query, key, value = query.flatten(2, 3).transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = dispatcher()(query, key, value, mask, p, is_causal, scale, shared)
    return out.transpose(1, 2).contiguous().unflatten(2, groups)


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`memory_efficient_attention`, outside autograd."""
    ops = None if op is None else (op, None)
    with torch.no_grad():
        return memory_efficient_attention(
            query, key, value, attn_bias, p, scale, op=ops, output_dtype=output_dtype
        )


def _by_head(bias: Any, query: Tensor) -> Tensor:
    """A tensor bias as (batch, heads, q_len, k_len)."""
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        found = bias.dtype if isinstance(bias, Tensor) else f"a {type(bias).__module__}.{type(bias).__name__}"
        raise InvalidType(f"attn_bias is {found}; pass floats to add to the scores, or a bias of the drop-in")
    ranks = query.ndim, bias.ndim
    if ranks == (3, 3):
        return bias.unsqueeze(1)
    if ranks == (5, 5):
        return bias.expand(-1, query.shape[2], query.shape[3], -1, -1).flatten(1, 2)
    if ranks != (4, 4) and ranks != (5, 4):  # diffusers passes the second.
        raise InvalidArguments(
            f"attn_bias is {tuple(bias.shape)} and query {tuple(query.shape)}; "
            "give it the layout (batch, [[groups,] heads,] q_len, k_len), with the query's dimensions"
        )
    return bias


def _check_options(op: Any, output_dtype: torch.dtype | None, dtype: torch.dtype) -> None:
    is_ours = isinstance(op, (tuple, list)) and all([each is None or each is AttentionOpBase for each in op])
    if op is not None and not is_ours:
        refuse(f"op={op!r}", "leave it out, and choose a kernel with attention_provider")
    if output_dtype is not None and output_dtype != dtype:
        refuse(f"output_dtype={output_dtype} on inputs in {dtype}", "cast the inputs or the output")


def _shape_error(query: Tensor, key: Tensor, value: Tensor, fix: str) -> InvalidArguments:
    return InvalidArguments(
        f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}; {fix}"
    )
