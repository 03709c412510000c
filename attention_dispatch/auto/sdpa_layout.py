"""The layout that SDPA gives an output. Programs `view` it, so `auto` gives the same."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attention_dispatch.compat.torch_names import (
    dispatch_mode_count,
    fused_sdp_choice,
    without_dispatch_modes,
)
from attention_dispatch.compat.tracing import constant, hint, in_torch_func
from attention_dispatch.request import Request

# Batch, heads and length, from the outermost.
_BHL, _BLH, _LBH = (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)
_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value


def laid_out(out: Tensor, request: Request) -> Tensor:
    """`out`, or a copy. The math kernel gives BHLD, the efficient one BLHD, and the others the query's."""
    query = request.query
    batch_stride, head_stride, row_stride, _ = query.stride()
    order = _BHL if head_stride >= row_stride else _LBH if 0 < batch_stride < row_stride else _BLH
    _, heads, q_len, head_dim = query.shape
    if q_len == 1 and not out.requires_grad:
        return out
    # As models lay it out, every fused kernel agrees, and one of them takes the call.
    if order != _BLH or heads != request.kv_heads or head_dim % 8 or not query.is_cuda:
        if not _is_sdpa_call(request) or in_torch_func():  # vmap can't ask for the kernel.
            return out
        kernel = _kernel_of(request)
        if kernel == _MATH:
            return as_math(out)
        order = _BLH if kernel == _EFFICIENT else order
    elif not torch.compiler.is_compiling() and out.stride(1) < out.stride(2):
        return out
    ordered = out.permute(order)
    return (
        out if ordered.is_contiguous() else ordered.contiguous().permute([order.index(i) for i in range(4)])
    )


def as_math(out: Tensor) -> Tensor:
    """The math kernel's output is contiguous. Its backward doesn't read it, so it may change in place."""
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()


def _is_sdpa_call(request: Request) -> bool:
    extras = request.structure, request.softcap, request.sinks, request.score_mod
    return all([x is None for x in extras]) and request.band.is_plain and not request.return_lse


def _kernel_of(request: Request) -> int:
    mask = request.keep if request.bias is None else request.bias
    causal = mask is None and request.band.is_causal
    if not (torch.compiler.is_compiling() or dispatch_mode_count()):
        return fused_sdp_choice(*request.qkv, mask, request.dropout_p, causal, enable_gqa=True)
    tensors = [x for x in (*request.qkv, mask) if x is not None]
    forms = [(tuple([hint(size) for size in x.shape]), x.requires_grad) for x in tensors]
    dropout, causal = (0.5 if request.dropout_p > 0 else 0.0), (True if causal else False)  # noqa: SIM210
    return _kernel_of_stand_ins(str(request.device), request.dtype, dropout, causal, *forms)


@constant
def _kernel_of_stand_ins(
    device: str, dtype: torch.dtype, dropout_p: float, causal: bool, *forms: tuple[tuple[int, ...], bool]
) -> int:
    """A trace can't ask about its own tensors."""
    with without_dispatch_modes():
        query, key, value, *mask = (
            torch.empty(shape[3], dtype=dtype, device=device).expand(shape).requires_grad_(grad)
            for shape, grad in forms
        )
        return fused_sdp_choice(query, key, value, (*mask, None)[0], dropout_p, causal, enable_gqa=True)
