"""Our kernels as a differentiable function of a request. Importing this registers the `torch.library` ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.compat.torch_names import dispatch_mode_count
from attention_dispatch.kernels.ops import eager, flops, library
from attention_dispatch.request import Request, Result


def attend(request: Request, qk: str | None = None, repair_tau: float = -1.0) -> Result:
    """Exact attention, or 8-bit with `qk` set."""
    query, key, value, sinks = request.query, request.key, request.value, request.sinks
    (batch, heads, q_len, head_dim), (_, kv_heads, _, value_dim) = query.shape, value.shape
    stacked = q_len == 1 and heads != kv_heads and _heads_are_alike(request)
    if stacked:  # When decoding, a group's heads become the rows of one tile, which reads their keys once.
        query = query.view(batch, kv_heads, heads // kv_heads, head_dim)
    if head_dim % 8 or value_dim % 8:
        query, key, value = _padded(query), _padded(key), _padded(value)
    if sinks is not None:
        sinks = sinks.float().contiguous()
    seed = torch.randint(2**62, (1,), device=query.device) if request.dropout_p else None

    # Tracers and selective checkpointing must see an op. Plain eager calls save its 30 µs.
    traced = (
        torch.compiler.is_compiling()
        or dispatch_mode_count()
        or type(query).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )
    if traced and not torch.compiler.is_compiling():
        flops.teach_counters()
    out, lse = (library if traced else eager).attend(request, query, key, value, sinks, seed, qk, repair_tau)
    if value_dim % 8:
        out = out[..., :value_dim].clone()
    if stacked:
        out = out.reshape(batch, heads, 1, value_dim)
        lse = lse.reshape(batch, heads, 1) if request.return_lse else None
    return Result(out, lse if request.return_lse else None)


def gradients(request: Request, merged: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """This request's exact share of dQ, dK and dV, from a `merged` result over more keys than its own.

    It has no sinks, dropout or trained bias. Nothing is traced or differentiated.
    """
    out, lse, grad_out, grad_lse = merged
    qkv = [_padded(x) for x in request.qkv]
    out, grad_out = (_padded(x.to(request.dtype)) for x in (out, grad_out))
    results = out, lse.float(), grad_out, None if grad_lse is None else grad_lse.float()
    with torch.cuda.device_of(out):
        grads: Any = eager.gradients(request, qkv, results)
    sizes = request.head_dim, request.head_dim, request.value_dim
    return tuple(grad[..., :size] if size % 8 else grad for grad, size in zip(grads, sizes, strict=True))


def _heads_are_alike(request: Request) -> bool:
    keep, bias = request.keep, request.bias
    return (
        request.band.is_open
        and request.structure is None
        and request.sinks is None
        and (keep is None or keep.shape[1] == 1)
        and (bias is None or bias.shape[1] == 1)
    )


def _padded(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[3] % 8)) if tensor.shape[3] % 8 else tensor
