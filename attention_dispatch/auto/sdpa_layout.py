"""The layout that SDPA gives an output. Programs `view` it, so `auto` gives the same."""

import warnings
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from attention_dispatch.compat import torch_names
from attention_dispatch.compat.tracing import constant, hint, in_torch_func
from attention_dispatch.request import Request

# Batch, heads and length, from the outermost.
_BHL, _BLH, _LBH = (0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)
_MATH, _EFFICIENT = SDPBackend.MATH.value, SDPBackend.EFFICIENT_ATTENTION.value

# An order of the dimensions; () for the math kernel's contiguous tensor; or None for any.
Order = tuple[int, ...] | None


def order_of(request: Request, leading: tuple[int, ...] | None) -> Order:
    """The efficient kernel gives BLHD, and the other fused ones the query's order."""
    if leading is not None:  # They take only four dimensions that need no broadcasting.
        return ()
    if request.q_len == 1 and not request.needs_grad:
        return None
    if is_unanimous(request):
        return _BLH
    if not _is_sdpa_call(request) or in_torch_func():  # vmap can't ask for the kernel.
        return None
    kernel = kernel_of(request)
    return () if kernel == _MATH else _BLH if kernel == _EFFICIENT else _order_like(request.query)


def is_unanimous(request: Request) -> bool:
    """As models lay it out, every fused kernel gives one order, and one of them takes the call."""
    query = request.query
    _, heads, _, head_dim = query.shape
    return query.is_cuda and _order_like(query) == _BLH and heads == request.kv_heads and not head_dim % 8


def _order_like(query: Tensor) -> tuple[int, ...]:
    batch_stride, head_stride, row_stride, _ = query.stride()
    return _BHL if head_stride >= row_stride else _LBH if 0 < batch_stride < row_stride else _BLH


def has_order(strides: tuple[int, ...], order: Order) -> bool:
    """A quick answer for the order that models use. False says nothing."""
    batch_stride, head_stride, row_stride, _ = strides
    return order == _BLH and head_stride < row_stride <= batch_stride


def in_order(out: Tensor, order: tuple[int, ...]) -> Tensor:
    """`out`, or a copy."""
    if not order and out.requires_grad:  # The math kernel's backward doesn't read it, so it may change.
        return out.clone(memory_format=torch.contiguous_format)
    if not order or order == _BHL:
        return out.contiguous()
    if not torch.compiler.is_compiling() and has_order(out.stride(), order):
        return out
    ordered = out.permute(order)
    return (
        out if ordered.is_contiguous() else ordered.contiguous().permute([order.index(i) for i in range(4)])
    )


def _is_sdpa_call(request: Request) -> bool:
    extras = request.structure, request.softcap, request.sinks, request.score_mod
    return all([x is None for x in extras]) and request.band.is_plain and not request.return_lse


def kernel_of(request: Request) -> int | None:
    mask = request.keep if request.bias is None else request.bias
    causal = mask is None and request.band.is_causal
    if not (torch.compiler.is_compiling() or torch_names.dispatch_mode_count()):
        return _ask(*request.qkv, mask, request.dropout_p, causal)
    tensors = [x for x in (*request.qkv, mask) if x is not None]
    forms = [(tuple([hint(size) for size in x.shape]), x.requires_grad) for x in tensors]
    dropout, causal = (0.5 if request.dropout_p > 0 else 0.0), (True if causal else False)  # noqa: SIM210
    return _kernel_of_stand_ins(str(request.device), request.dtype, dropout, causal, *forms)


@constant
def _kernel_of_stand_ins(
    device: str, dtype: torch.dtype, dropout_p: float, causal: bool, *forms: tuple[tuple[int, ...], bool]
) -> int | None:
    """A trace can't ask about its own tensors."""
    with torch_names.without_dispatch_modes():
        query, key, value, *mask = (
            torch.empty(shape[3], dtype=dtype, device=device).expand(shape).requires_grad_(grad)
            for shape, grad in forms
        )
        return _ask(query, key, value, (*mask, None)[0], dropout_p, causal)


def _ask(*call: Any) -> int | None:
    """None if no kernel that is switched on takes the call. torch then warns of each, and raises."""
    if torch_names.math_enabled():
        return torch_names.fused_sdp_choice(*call, enable_gqa=True)
    with warnings.catch_warnings(), suppress(RuntimeError):
        warnings.simplefilter("ignore")
        return torch_names.fused_sdp_choice(*call, enable_gqa=True)
    return None
