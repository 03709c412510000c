"""The kernels under autograd with no op in between, for calls that nothing is tracing."""

import functools
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import current_device, dispatch_mode_count, is_deterministic
from attention_dispatch.kernels.ops import derivatives, flops, library, plain, routing
from attention_dispatch.kernels.ops.routing import conform, conformed
from attention_dispatch.kernels.problem import Problem, TileMask
from attention_dispatch.kernels.runtime import replay
from attention_dispatch.kernels.runtime.replay import Tensors
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.kept import tiles_of
from attention_dispatch.kernels.tiles.storage import empty_flat, tile_shape, unflattened
from attention_dispatch.masks.band import OPEN
from attention_dispatch.request import Request

# Plain tuples, which are quicker to make than named ones.
Operands = Any  # query, key, value, bias, sinks, seed
Settings = tuple[Any, ...]  # scale, band, softcap, dropout_p, qk, repair_tau


def attend(
    request: Request,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    qk: str | None,
    repair_tau: float,
) -> Any:
    index = query.get_device()
    if index >= 0 and index != current_device():
        with torch.cuda.device(index):
            return attend(request, query, key, value, sinks, seed, qk, repair_tau)

    tensors = query, key, value, request.bias, sinks, seed, request.keep
    settings = request.scale, request.band, request.softcap, request.dropout_p, qk, repair_tau
    structure = None if request.structure is None else tiles_of(request.structure, query, key.shape[2])
    if request.needs_grad:
        return _apply(*tensors, structure, settings)
    return _run(_forward, tensors, structure, settings, request.return_lse)[:2]


def gradients(request: Request, qkv: Tensors, results: Tensors) -> Tensors:
    """From `results`: output, log-sum-exp and their gradients. The request has no sinks or dropout."""
    tensors = *qkv, request.bias, None, None, request.keep, *results
    settings = request.scale, request.band, request.softcap, 0.0, None, -1.0
    mask = request.structure
    structure = None if mask is None else tiles_of(mask, request.query, request.k_len)
    return _run(_backward_alone, tensors, structure, settings, torch.are_deterministic_algorithms_enabled())


def _run(function: Any, tensors: Tensors, structure: TileMask | None, *settings: Any) -> Tensors:
    if structure is None and not dispatch_mode_count():  # A mode must see every allocation.
        return replay.call(function, tensors, None, *settings)
    return function(*tensors, structure, *settings)


def _analyse(
    operands: Operands, keep: Tensor | None, structure: TileMask | None, settings: Settings
) -> tuple[Tensor | None, TileMask | None]:
    """The tiles of the mask tensors, flat and not."""
    query, key, _, bias, _, _ = operands
    if keep is None and bias is None:
        return None, None
    lengths = query.shape[2], key.shape[2]
    shape = tile_shape(keep, bias, *lengths)
    flat, alone = empty_flat(shape, query), structure is None and settings[1] == OPEN
    return flat, from_dense(keep, bias, *lengths, unflattened(flat, shape), alone=alone)


def _problem(
    operands: Operands, dense: TileMask | None, structure: TileMask | None, settings: Settings
) -> Problem:
    query, key, value, bias, sinks, seed = operands
    scale, band, softcap, dropout_p = settings[:4]
    tiles = structure if dense is None else dense if structure is None else intersect(structure, dense)
    return Problem(query, key, value, scale, band, tiles, bias, softcap, sinks, dropout_p, seed)


def _forward(*arguments: Any) -> Tensors:
    """The output, the log-sum-exp and the flat tiles."""
    *operands, keep, structure, settings, want_lse = arguments
    flat, dense = _analyse(operands, keep, structure, settings)
    problem = conformed(_problem(operands, dense, structure, settings))
    return *routing.forward(problem, want_lse, *settings[4:]), flat


def _saved_problem(
    tensors: Tensors, structure: TileMask | None, shape: tuple[int, ...], settings: Settings
) -> Problem:
    *operands, flat = tensors
    return _problem(operands, None if flat is None else unflattened(flat, shape), structure, settings)


def _backward(*arguments: Any) -> Tensors:
    *tensors, out, lse, grad_out, grad_lse, structure, shape, settings, wanted, deterministic = arguments
    problem = conformed(_saved_problem(tensors, structure, shape, settings))
    return routing.backward(problem, (out, lse, grad_out, grad_lse), settings[4:], wanted, deterministic)


def _backward_alone(*arguments: Any) -> Tensors:
    *operands, keep, out, lse, grad_out, grad_lse, structure, settings, deterministic = arguments
    problem = _problem(operands, _analyse(operands, keep, structure, settings)[1], structure, settings)
    results = conform(out), lse.contiguous(), grad_out, grad_lse
    return routing.backward(conformed(problem), results, settings[4:], (False, False), deterministic)[:3]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
        *operands, keep, structure, settings = arguments
        out, lse, flat = _run(_forward, (*operands, keep), structure, settings, True)
        # Whatever is this call's own goes through `save_for_backward`, so that checkpointing can drop it.
        ctx.save_for_backward(*operands, flat, out, lse)
        query, key, _, bias, _, _ = operands
        shape = () if flat is None else tuple(tile_shape(keep, bias, query.shape[2], key.shape[2]))
        ctx.rest = structure, shape, settings
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, needed = (*ctx.saved_tensors, grad_out, grad_lse), ctx.needs_input_grad
        if derivatives.is_batched(grad_out) or derivatives.is_batched(grad_lse):
            problem = _saved_problem(tensors[:-4], *ctx.rest)
            grads: Tensors = plain.gradients(problem, grad_out, grad_lse, needed[:5])
        elif torch.is_grad_enabled():
            problem, lossy = _saved_problem(tensors[:-4], *ctx.rest), ctx.rest[2][4] is not None
            first = functools.partial(_first_derivatives, tensors, needed[3:5], *ctx.rest)
            grads = derivatives.differentiable(first, problem, grad_out, grad_lse, lossy)
        else:
            grads = _first_derivatives(tensors, needed[3:5], *ctx.rest)
        return *grads, None, None, None, None


def _first_derivatives(
    tensors: Tensors,
    wanted: tuple[bool, ...],
    structure: TileMask | None,
    shape: tuple[int, ...],
    settings: Settings,
) -> Tensors:
    if structure is None and dispatch_mode_count():  # A mode that began after the forward.
        flops.teach_counters()
        scale, band, *others = settings
        return library.gradients((*tensors[:-4], [], shape, [], *band, scale, *others), tensors[-4:], wanted)
    deterministic = is_deterministic()
    return _run(_backward, tensors, structure, shape, settings, wanted, deterministic)


# `Function.apply` spends microseconds on torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, _Attention).apply
