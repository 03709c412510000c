"""Our kernels as a differentiable function of a request. Importing this registers the `torch.library` ops."""

import torch
import torch.nn.functional as F

from attention_dispatch.kernels.ops import eager, library
from attention_dispatch.request import Request, Result


def attend(request: Request, qk: str | None = None, repair_tau: float = -1.0) -> Result:
    """Exact attention, or 8-bit with `qk` set."""
    query, key, value, sinks = request.query, request.key, request.value, request.sinks
    head_dim, value_dim = query.shape[3], value.shape[3]
    if head_dim % 8:
        query, key = F.pad(query, (0, -head_dim % 8)), F.pad(key, (0, -head_dim % 8))
    if value_dim % 8:
        value = F.pad(value, (0, -value_dim % 8))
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
