"""The forward and the backward pass over a call's tensors, on one family of kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.kernels.layout import conform
from attention_dispatch.kernels.ops.families import Family
from attention_dispatch.kernels.portable.backward_8bit_inputs import add_means, centred
from attention_dispatch.kernels.portable.fold import fold
from attention_dispatch.kernels.portable.uneven_offsets import redo
from attention_dispatch.kernels.problem import Problem, SequenceTiles, Structure
from attention_dispatch.kernels.regimes import compact, reads_masks_directly
from attention_dispatch.kernels.runtime.launch import apply
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.storage import empty_flat, tile_shape, unflattened
from attention_dispatch.masks.band import Band

Tensors = Sequence[Tensor | None]


class Operands(NamedTuple):
    """`tiles` is the flat analysis of the mask tensors. Without it, a pass analyses `keep` and `bias`.

    Where the settings have no `tile_shape`, `tiles` may be `keep` itself, and a pass analyses only at need.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    seed: Tensor | None
    tiles: Tensor | None
    keep: Tensor | None = None

    @property
    def raw_keep(self) -> Tensor | None:
        """Where the settings have no `tile_shape`."""
        return self.tiles if self.keep is None else self.keep


class Settings(NamedTuple):
    """`tile_shape` is that of the mask tensors' states. With `qk`, the forward is in 8 bits."""

    tile_shape: tuple[int, ...]
    band: Band
    scale: float
    softcap: float | None
    dropout_p: float
    qk: str | None
    repair_tau: float
    deterministic: bool = False  # Whatever torch's own switch says.
    sm_margin: int = 0  # The ops don't take it.


class Forward(NamedTuple):
    settings: Settings
    want_lse: bool
    saves: bool = False

    def on(self, family: Family, structure: Structure | None, *operands: Any) -> Tensors:
        """The output, the log-sum-exp, and what the backward takes as `tiles`."""
        settings, want_lse, saves = self
        problem, flat = _problem(Operands(*operands), structure, settings)
        if saves and problem.keep is not None:  # As on SDPA, the caller may change it before the backward.
            flat = fold(keep := compact(problem.keep), keep.new_empty(keep.shape))
        if settings.qk is None:
            passed_on = problem.spans is not None or family.forward.decline(problem)
            kernels = family.otherwise if passed_on else family
            return *kernels.forward.forward(problem, want_lse), flat
        kernels = family.otherwise if family.forward_8bit.decline(problem) else family
        return *kernels.forward_8bit.forward(problem, want_lse, settings.qk, settings.repair_tau), flat


class Backward(NamedTuple):
    settings: Settings
    bias_grad: bool
    sinks_grad: bool
    deterministic: bool

    def on(self, family: Family, structure: Structure | None, *tensors: Any) -> Tensors:
        """The gradients of query, key and value, then of bias and sinks if they are wanted."""
        *operands, out, lse, grad_out, grad_lse = tensors
        problem, _ = _problem(Operands(*operands), structure, self.settings)
        qk, bias, sinks = self.settings.qk, problem.bias, problem.sinks
        out, lse = conform(out), lse.contiguous()
        grad_out = out.new_full(out.shape, 0) if grad_out is None else conform(grad_out)
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        inputs, replayed_lse, means, uneven = (
            (problem, lse, None, None) if qk is None else centred(problem, lse, qk, self.settings.repair_tau)
        )
        corrected = (
            grad_lse if uneven is None else redo(inputs, uneven, out, replayed_lse, grad_out, grad_lse)
        )
        shifts_rows = self.bias_grad and bias is not None and bias.shape[3] == 1
        deterministic = self.deterministic or self.settings.deterministic
        options = {"bias_grad": self.bias_grad and not shifts_rows, "deterministic": deterministic}
        passed_on = inputs.spans is not None or family.backward.decline(inputs, **options)
        kernels = family.otherwise if passed_on else family
        grads = kernels.backward.backward(inputs, out, replayed_lse, grad_out, corrected, **options)

        # Raising all of a row's scores alike only raises its log-sum-exp, and takes weight from its sink.
        grad_shift, grad_bias, grad_sinks = grad_lse, grads.bias, None
        if sinks is not None and (self.sinks_grad or shifts_rows or means is not None):
            grad_shift, grad_sinks = lse.new_empty(lse.shape), sinks.new_empty(sinks.shape)
            apply(_through_sinks, grad_shift, grad_sinks, sinks, lse, grads.delta, grad_lse)
        if grad_shift is not None and means is not None:
            add_means(grads.query, grad_shift, lse, means, problem.scale)
        if shifts_rows and bias is not None:
            grad_bias = bias.new_full(bias.shape, 0)
            if grad_shift is not None:
                apply(_sum_shifts, grad_bias, grad_shift, lse)
        return grads.query, grads.key, grads.value, grad_bias, grad_sinks if self.sinks_grad else None


def _problem(operands: Operands, structure: Structure | None, settings: Settings) -> tuple[Problem, Any]:
    """With the flat tiles, if it made those that the settings name."""
    query, key, value, bias, sinks, seed, flat, keep = operands
    shape, band, scale, softcap, dropout_p, qk, *_ = settings
    spans = slopes = ends = None
    if isinstance(structure, SequenceTiles):
        spans, slopes, ends = structure.spans, structure.slopes, structure.ends
        structure = structure.tiles
    tiles, made, q_len, k_len = structure, None, query.shape[2], key.shape[2]
    if not shape:
        keep, flat = operands.raw_keep, None
        if (
            structure is not None
            or qk is not None
            or not reads_masks_directly(query, k_len, keep, bias, False)
        ):
            shape = tile_shape(keep, bias, q_len, k_len)
    if shape:
        if flat is None:
            made, alone = empty_flat(shape, query), structure is None and band.is_open
            tiles = from_dense(keep, bias, q_len, k_len, unflattened(made, shape), alone=alone)
        else:
            tiles = unflattened(flat, shape)
        if structure is not None:
            tiles = intersect(structure, tiles)
    qkv, keep = (conform(query), conform(key), conform(value)), None if shape else keep
    margin = fixed(settings.sm_margin)
    problem = Problem(
        *qkv, scale, band, tiles, bias, softcap, sinks, dropout_p, seed, keep, spans, slopes, margin, ends
    )
    return problem, made if settings.tile_shape else None


def _through_sinks(
    grad_shift: Tensor, grad_sinks: Tensor, sinks: Tensor, lse: Tensor, delta: Tensor, grad_lse: Tensor | None
) -> None:
    from_sink = (torch.exp(sinks[:, None] - lse) * delta).masked_fill(lse == -math.inf, 0)
    grad_shift.copy_(from_sink if grad_lse is None else from_sink + grad_lse)
    grad_sinks.copy_(-from_sink.sum((0, 2)))


def _sum_shifts(grad_bias: Tensor, grad_shift: Tensor, lse: Tensor) -> None:
    grad_bias.copy_(grad_shift.masked_fill(lse == -math.inf, 0).unsqueeze(3).sum_to_size(grad_bias.shape))
