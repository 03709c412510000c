"""One block's share of the gradients of attention that was merged from many."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from attention_dispatch.dispatch import execution
from attention_dispatch.kernels.merge import share
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.attention.schedule import Task, part
from attention_dispatch.request import Request
from attention_dispatch.scope.chains import Step


@dataclass(frozen=True)
class Merged:
    """The result over all keys, and its gradients."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None

    @cached_property
    def delta(self) -> Tensor:
        delta = _row_dot(self.out, self.grad_out, self.lse.dtype)
        return delta if self.grad_lse is None else delta - self.grad_lse


def block_gradients(
    task: Task, provider: Step, settings: Request, masking: Masking, qkv: Sequence[Tensor], whole: Merged
) -> tuple[Tensor, ...]:
    """The gradients of the block's query, key and value, then of the whole bias if it needs one."""
    rows = task.block.rows
    trained = [masking.bias] if masking.bias is not None and masking.bias.requires_grad else []
    adapter, options = provider.adapter, provider.options
    if hasattr(adapter, "gradients") and not trained and settings.dropout_p == 0:
        # Given the whole row's LSE, a flash backward yields just the block's share, with no second forward.
        request = task.request(settings, masking, *qkv)
        merged = (whole.out, whole.lse, whole.grad_out, whole.grad_lse)
        grads = adapter.gradients(request, options, *(x if x is None else part(x, rows) for x in merged))
        if grads is not None:
            return tuple(grads)

    with torch.enable_grad():
        request = task.request(settings, masking, *(x.detach().requires_grad_() for x in qkv))
        out, lse = execution.run_step(provider, request)
    assert lse is not None
    # The whole is the sum of `weight * out` over blocks, and each weight depends on every block's LSE.
    weight = share(lse.detach(), part(whole.lse, rows))
    grad_out = part(whole.grad_out, rows)
    grad_lse = weight * (_row_dot(out.detach(), grad_out, weight.dtype) - part(whole.delta, rows))
    grad_out = torch.mul(grad_out, weight.unsqueeze(-1), out=torch.empty_like(out))
    return torch.autograd.grad((out, lse), (*request.qkv, *trained), (grad_out, grad_lse.to(lse.dtype)))


def _row_dot(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return (a.to(dtype) * b).sum(-1)
