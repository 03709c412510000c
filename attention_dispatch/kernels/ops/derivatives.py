"""The backward of a call, where autograd batches it or will differentiate it again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import is_functorch_wrapped, is_legacy_batched
from attention_dispatch.kernels.ops import plain
from attention_dispatch.kernels.problem import Problem

NO_SECOND_DERIVATIVE = (
    "the fp8 provider has no second derivative; run the forward pass under attention_provider('native_math')"
)

_INPUTS = "query", "key", "value", "bias", "sinks"

Grads = Sequence[Tensor | None]


def is_batched(grad: Tensor | None) -> bool:
    """As under `is_grads_batched` or vmap. Such a tensor has no memory for a kernel to read."""
    return grad is not None and (is_legacy_batched(grad) or is_functorch_wrapped(grad))


def differentiable(
    first: Callable[[], Grads],
    problem: Problem,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    lossy: bool,
) -> Grads:
    """Under `create_graph`: the kernels' `first` derivatives, tied to what they depend on."""
    tensors = *problem[:3], problem.bias, problem.sinks, grad_out, grad_lse
    return _Gradients.apply(first, problem, lossy, *tensors)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Callable[[], Grads], problem: Problem, lossy: bool, *tensors: Any) -> Grads:
        ctx.save_for_backward(*tensors)
        ctx.settings = {name: value for name, value in problem._asdict().items() if name not in _INPUTS}
        ctx.lossy = lossy
        ctx.set_materialize_grads(False)
        return tuple(first())

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Grads:
        if ctx.lossy:
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        thrice = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors: list[Any] = [x if x is None else _as_input(x) for x in ctx.saved_tensors]
            query, key, value, bias, sinks, grad_out, grad_lse = tensors
            problem = Problem(query, key, value, bias=bias, sinks=sinks, **ctx.settings)
            grads = plain.gradients(problem, grad_out, grad_lse, [weight is not None for weight in weights])
            pairs: Any = [pair for pair in zip(grads, weights, strict=True) if pair[0] is not None]
            inputs = [x for x in tensors if x is not None]
            found = iter(
                torch.autograd.grad(
                    [grad for grad, _ in pairs],
                    inputs,
                    [weight for _, weight in pairs],
                    create_graph=thrice,
                    allow_unused=True,
                )
            )
        return None, None, None, *(x if x is None else next(found) for x in tensors)


def _as_input(x: Tensor) -> Tensor:
    """A new node, so that derivatives by it are partial ones, though `grad_out` may depend on the query."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
