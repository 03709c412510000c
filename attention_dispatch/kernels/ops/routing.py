"""Runs a problem on the Hopper kernels where they serve it, and else on the portable ones."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.quantise import rounded

SECOND_BACKWARD = (
    "the triton and fp8 providers have no second derivative; "
    "run the forward pass under attention_provider('native_math')"
)


class Family(NamedTuple):
    forward: ModuleType
    forward_8bit: ModuleType
    backward: ModuleType


def _family(name: str) -> Family:
    return Family(
        *[importlib.import_module(f"attention_dispatch.kernels.{name}.{part}") for part in Family._fields]
    )


@functools.cache
def families(device_index: int) -> tuple[Family, Family]:
    """The kernels to try first on this device, and those that serve everything.

    They are imported here, so that other GPUs don't depend on Gluon, whose names move between releases.
    """
    on_hopper = device_index >= 0 and torch.cuda.get_device_capability(device_index) == (9, 0)
    return _family("hopper" if on_hopper else "portable"), _family("portable")


def conform(tensor: Tensor) -> Tensor:
    """`tensor` if its layout suits a `Problem`, and else a copy with its dimensions in the same order."""
    batch, head, row, element = strides = tensor.stride()
    if element == 1 and not tensor.data_ptr() & 15:
        if batch and head and row and not (batch | head | row) & 7:
            return tensor
        if all(size == 1 or (step and not step & 7) for size, step in zip(tensor.shape[:3], strides)):  # noqa: B905
            return tensor
    return empty_like_rows(tensor, tensor.shape[3]).copy_(tensor)


def forward(
    problem: Problem, want_lse: bool, qk: str | None, repair_tau: float
) -> tuple[Tensor, Tensor | None]:
    first, portable = families(problem.query.get_device())
    if qk is None:
        return (first if first.forward.serves(problem) else portable).forward.forward(problem, want_lse)
    family = first if first.forward_8bit.serves(problem) else portable
    return family.forward_8bit.forward(problem, want_lse, qk, repair_tau)


def backward(
    problem: Problem,
    results: Sequence[Any],
    rounding: Sequence[Any],
    wanted: Sequence[bool],
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of query, key and value, then of bias and sinks if they are `wanted`."""
    (out, lse, grad_out, grad_lse), (qk, repair_tau), (bias_grad, sinks_grad) = results, rounding, wanted
    # Probabilities are recomputed against the forward's log-sum-exp, so they need the forward's inputs.
    # After a repair, those that matter came from the exact ones.
    if qk is not None and repair_tau < 0:
        problem = rounded(problem, qk)
    grad_out = torch.zeros_like(out) if grad_out is None else conform(grad_out)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    first, portable = families(problem.query.get_device())
    serves = first.backward.serves(problem, bias_grad=bias_grad, deterministic=deterministic)
    grads = (first if serves else portable).backward.backward(
        problem, out, lse, grad_out, grad_lse, bias_grad=bias_grad, deterministic=deterministic
    )
    grad_sinks = None
    if sinks_grad and problem.sinks is not None:
        sink_weights = torch.exp(problem.sinks[:, None] - lse).masked_fill(lse == -torch.inf, 0)
        grad_sinks = -(sink_weights * grads.row_terms).sum((0, 2))
    return grads.query, grads.key, grads.value, grads.bias, grad_sinks
