"""What a log-sum-exp gives a library that lacks them: its gradient, and sinks."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall
from attention_dispatch.backends.lowering.tensors import aligned


class _DifferentiableLse(torch.autograd.Function):
    """With weights P and incoming gradient g, dQ = scale * g * (P @ K) and dK = P.T @ (scale * g * Q).

    Attention with the keys as values gives the first, and its gradient for those values gives the second.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, lse: Tensor, attend: Attend, call: LibraryCall
    ) -> Tensor:
        ctx.save_for_backward(query, key)
        ctx.attend, ctx.scale, ctx.window, ctx.sequences = attend, call.scale, call.window, call.sequences
        return lse.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        query, key = (x.detach() for x in ctx.saved_tensors)
        weight = ctx.scale * grad_lse.mT[..., None]
        with torch.enable_grad():
            value = key.detach().requires_grad_()
            mean_key, _ = ctx.attend(LibraryCall(query, key, value, ctx.scale, ctx.window, ctx.sequences))
        (grad_key,) = torch.autograd.grad(mean_key, value, aligned((weight * query).to(query.dtype)))
        return (weight * mean_key).to(query.dtype), grad_key, None, None, None


def with_lse_gradient(attend: Attend, call: LibraryCall) -> Answer:
    """For a library whose backward ignores the log-sum-exp. The call has no softcap and no bias."""
    out, lse = attend(call)
    assert lse is not None
    return out, _DifferentiableLse.apply(call.query, call.key, lse.detach(), attend, call)


def fold_sinks(out_blhd: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    sinks = sinks.float()[:, None]
    empty = lse == -math.inf
    lse = lse.masked_fill(empty, 0)
    share = torch.sigmoid(lse - sinks).mT[..., None]
    return (out_blhd * share).to(out_blhd.dtype), torch.where(empty, sinks, torch.logaddexp(lse, sinks))
