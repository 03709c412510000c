"""Runs a problem on the Hopper kernels or on the portable ones where those decline it."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.portable.backward_8bit_inputs import add_means, centred
from attention_dispatch.kernels.portable.uneven_offsets import redo
from attention_dispatch.kernels.problem import Problem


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
    portable = _family("portable")
    with tolerating("Hopper GPUs get the slower portable kernels"):
        return _family("hopper") if on_hopper else portable, portable
    return portable, portable


def conform(tensor: Tensor) -> Tensor:
    """`tensor` if its layout suits a `Problem`, and else a copy with its dimensions in the same order."""
    batch, head, row, element = strides = tensor.stride()
    if element == 1 and not tensor.data_ptr() & 15:
        if batch and head and row and not (batch | head | row) & 7:
            return tensor
        if all(size == 1 or (step and not step & 7) for size, step in zip(tensor.shape[:3], strides)):  # noqa: B905
            return tensor
    return empty_like_rows(tensor, tensor.shape[3]).copy_(tensor)


def conformed(problem: Problem) -> Problem:
    return Problem(conform(problem.query), conform(problem.key), conform(problem.value), *problem[3:])


def forward(
    problem: Problem, want_lse: bool, qk: str | None, repair_tau: float
) -> tuple[Tensor, Tensor | None]:
    first, portable = families(problem.query.get_device())
    if qk is None:
        return (portable if first.forward.decline(problem) else first).forward.forward(problem, want_lse)
    family = portable if first.forward_8bit.decline(problem) else first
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
    inputs, replayed_lse, means, uneven = (
        (problem, lse, None, None) if qk is None else centred(problem, lse, qk, repair_tau)
    )
    grad_out = torch.zeros_like(out) if grad_out is None else conform(grad_out)
    grad_lse = None if grad_lse is None else grad_lse.contiguous()
    corrected = grad_lse if uneven is None else redo(inputs, uneven, out, replayed_lse, grad_out, grad_lse)
    first, portable = families(problem.query.get_device())
    bias, sinks = problem.bias, problem.sinks
    shifts_rows = bias_grad and bias is not None and bias.shape[3] == 1
    by_score = bias_grad and not shifts_rows
    declined = first.backward.decline(inputs, bias_grad=by_score, deterministic=deterministic)
    grads = (portable if declined else first).backward.backward(
        inputs, out, replayed_lse, grad_out, corrected, bias_grad=by_score, deterministic=deterministic
    )

    # Raising all of a row's scores alike only raises its log-sum-exp, and takes weight from its sink.
    grad_shift, grad_bias, grad_sinks = grad_lse, grads.bias, None
    if sinks is not None and (sinks_grad or shifts_rows or means is not None):
        from_sink = (torch.exp(sinks[:, None] - lse) * grads.delta).masked_fill(lse == -torch.inf, 0)
        grad_shift = from_sink if grad_lse is None else from_sink + grad_lse
        grad_sinks = -from_sink.sum((0, 2)) if sinks_grad else None
    if grad_shift is not None and means is not None:
        add_means(grads.query, grad_shift, lse, means, problem.scale)
    if shifts_rows and bias is not None:
        grad_shift = (
            torch.zeros_like(lse) if grad_shift is None else grad_shift.masked_fill(lse == -torch.inf, 0)
        )
        grad_bias = grad_shift.unsqueeze(3).sum_to_size(bias.shape).to(bias.dtype)
    return grads.query, grads.key, grads.value, grad_bias, grad_sinks
