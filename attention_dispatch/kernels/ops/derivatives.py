"""The backward of a call: by the kernels, or where autograd batches it or will differentiate it again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.guards import is_lazy
from attention_dispatch.compat.torch_names import (
    is_deterministic,
    is_functorch_wrapped,
    is_legacy_batched,
    with_autograd,
)
from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.ops import plain, programs
from attention_dispatch.kernels.ops.passes import Backward, Operands, Settings, Tensors
from attention_dispatch.kernels.problem import Structure

NO_SECOND_DERIVATIVE = (
    "the fp8 provider has no second derivative; run the forward pass under attention_provider('native_math')"
)


def by_kernels(
    operands: Operands,
    structure: Structure | None,
    settings: Settings,
    results: Tensors,
    bias_grad: bool,
    sinks_grad: bool,
) -> Tensors:
    """Of query, key, value, bias and sinks, from `results`: output, log-sum-exp and their gradients."""
    results = [x.clone() if x is not None and is_lazy(x) else x for x in results]
    try:
        work = Backward(settings, bias_grad, sinks_grad, is_deterministic())
        return programs.run(work, (*operands, *results), structure)
    except KernelFailure as failure:
        plain.warn(failure)
    _, _, grad_out, grad_lse = results
    wanted = True, True, True, bias_grad, sinks_grad
    with with_autograd():
        return plain.gradients(operands, structure, settings, grad_out, grad_lse, wanted)


def is_batched(grad: Tensor | None) -> bool:
    """As under `is_grads_batched` or vmap. Such a tensor has no memory for a kernel to read."""
    return grad is not None and (is_legacy_batched(grad) or is_functorch_wrapped(grad))


def unusual(
    first: Callable[[], Tensors],
    operands: Operands,
    structure: Structure | None,
    settings: Settings,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    needed: Sequence[bool],
) -> Tensors:
    """Batched gradients or, under `create_graph`, the kernels' `first` ones tied to what they depend on."""
    if is_batched(grad_out) or is_batched(grad_lse):
        return plain.gradients(operands, structure, settings, grad_out, grad_lse, needed)
    inputs = [getattr(operands, name) for name in plain.INPUTS]
    rest = operands.seed, operands.tiles, structure, settings
    return _Gradients.apply(first, rest, *inputs, grad_out, grad_lse)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Callable[[], Tensors], rest: tuple[Any, ...], *tensors: Any) -> Tensors:
        ctx.save_for_backward(*tensors)
        ctx.rest = rest
        ctx.set_materialize_grads(False)
        return tuple(first())

    @staticmethod
    def backward(ctx: Any, *weights: Tensor | None) -> Tensors:
        seed, tiles, structure, settings = ctx.rest
        if settings.qk is not None:
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        thrice = torch.is_grad_enabled()
        with torch.enable_grad():
            tensors: list[Any] = [x if x is None else plain.as_input(x) for x in ctx.saved_tensors]
            query, key, value, bias, sinks, grad_out, grad_lse = tensors
            operands = Operands(query, key, value, bias, sinks, seed, tiles)
            wanted = [weight is not None for weight in weights]
            grads = plain.gradients(operands, structure, settings, grad_out, grad_lse, wanted)
            pairs: Any = [pair for pair in zip(grads, weights, strict=True) if pair[0] is not None]
            outputs, factors = zip(*pairs, strict=True)
            inputs = [x for x in tensors if x is not None]
            found = iter(
                torch.autograd.grad(outputs, inputs, factors, create_graph=thrice, allow_unused=True)
            )
        return None, None, *(x if x is None else next(found) for x in tensors)
