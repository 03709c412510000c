"""Our kernels as a differentiable function of a request. Importing this registers the `torch.library` ops."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels.ops import eager, library, routing
from attention_dispatch.request import Request, Result


def attend(request: Request, qk: str | None = None, repair_tau: float = -1.0) -> Result:
    """Exact attention, or 8-bit with `qk` set."""
    query, key, value, sinks = request.query, request.key, request.value, request.sinks
    head_dim, value_dim = query.shape[3], value.shape[3]
    if head_dim % 8 or value_dim % 8:
        query, key, value = _padded(query), _padded(key), _padded(value)
    if sinks is not None:
        sinks = sinks.float().contiguous()
    seed = torch.randint(2**62, (1,), device=query.device) if request.dropout_p else None

    # Tracers and selective checkpointing must see an op. Plain eager calls save its 30 µs.
    traced = (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or type(query).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    )
    out, lse = (library if traced else eager).attend(request, query, key, value, sinks, seed, qk, repair_tau)
    if value_dim % 8:
        out = out[..., :value_dim].clone()
    return Result(out, lse if request.return_lse else None)


def gradients(
    request: Request,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    qk: str | None = None,
    repair_tau: float = -1.0,
) -> tuple[Tensor, ...]:
    """This request's share of dQ, dK and dV, where `out` and `lse` cover more keys than its own.

    It has no sinks, dropout or trained bias. Nothing is traced or differentiated.
    """
    with torch.cuda.device_of(out):
        query, key, value, out, grad_out = map(_padded, (*request.qkv, out, grad_out))
        problem = eager.problem_of(request, query, key, value, None, None)
        results = routing.conform(out.to(query.dtype)), lse.float().contiguous()
        seeds = grad_out.to(query.dtype), None if grad_lse is None else grad_lse.float()
        grads = routing.backward(problem, *results, *seeds, qk, repair_tau, False, False)
    return tuple(grad[..., : x.shape[3]] for grad, x in zip(grads[:3], request.qkv, strict=True))  # type: ignore[index]


def _padded(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[3] % 8)) if tensor.shape[3] % 8 else tensor
