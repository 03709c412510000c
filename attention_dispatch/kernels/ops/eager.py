"""The kernels under autograd with no op in between, for calls that nothing is tracing."""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.kernels import replay
from attention_dispatch.kernels.ops import routing
from attention_dispatch.kernels.ops.routing import conform
from attention_dispatch.kernels.problem import Problem, TileMask
from attention_dispatch.kernels.replay import Tensors
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.kept import tiles_of
from attention_dispatch.kernels.tiles.storage import KeptTiles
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
    if index >= 0 and index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return attend(request, query, key, value, sinks, seed, qk, repair_tau)

    tensors = query, key, value, request.bias, sinks, seed, request.keep
    settings = request.scale, request.band, request.softcap, request.dropout_p, qk, repair_tau
    structure = None if request.structure is None else tiles_of(request.structure, query, key.shape[2])
    if request.needs_grad:
        return _apply(*tensors, structure, settings)
    return _run(_forward, tensors, structure, settings, request.return_lse)[:2]


def gradients(request: Request, qkv: Tensors, results: Tensors, qk: str | None, repair_tau: float) -> Tensors:
    """From `results`: output, log-sum-exp and their gradients. The request has no sinks or dropout."""
    tensors = *qkv, request.bias, None, None, request.keep, *results
    settings = request.scale, request.band, request.softcap, 0.0, qk, repair_tau
    mask = request.structure
    structure = None if mask is None else tiles_of(mask, request.query, request.k_len)
    return _run(_backward_alone, tensors, structure, settings, torch.are_deterministic_algorithms_enabled())


def _run(function: Any, tensors: Tensors, structure: TileMask | None, *settings: Any) -> Tensors:
    if structure is None and not torch._C._len_torch_dispatch_stack():  # A mode must see every allocation.
        return replay.call(function, tensors, None, *settings)
    return function(*tensors, structure, *settings)


def _tiles(operands: Operands, keep: Tensor | None, structure: TileMask | None) -> TileMask | None:
    query, key, _, bias, _, _ = operands
    if keep is None and bias is None:
        return structure
    tiles = from_dense(keep, bias, query.shape[2], key.shape[2])
    return tiles if structure is None else intersect(structure, tiles)


def _problem(operands: Operands, tiles: TileMask | None, settings: Settings) -> Problem:
    query, key, value, bias, sinks, seed = operands
    scale, band, softcap, dropout_p = settings[:4]
    qkv = conform(query), conform(key), conform(value)
    return Problem(*qkv, scale, band, tiles, bias, softcap, sinks, dropout_p, seed)


def _forward(*arguments: Any) -> Tensors:
    """The output and the log-sum-exp, then the states and bits of tiles that no mask keeps."""
    *operands, keep, structure, settings, want_lse = arguments
    tiles = _tiles(operands, keep, structure)
    out, lse = routing.forward(_problem(operands, tiles, settings), want_lse, *settings[4:])
    return out, lse, *((None, None) if tiles is None or type(tiles) is KeptTiles else tiles)


def _backward(*arguments: Any) -> Tensors:
    *operands, states, bits, out, lse, grad_out, grad_lse, kept, settings, wanted, deterministic = arguments
    problem = _problem(operands, kept if states is None else TileMask(states, bits), settings)
    return routing.backward(problem, (out, lse, grad_out, grad_lse), settings[4:], wanted, deterministic)


def _backward_alone(*arguments: Any) -> Tensors:
    *operands, keep, out, lse, grad_out, grad_lse, structure, settings, deterministic = arguments
    problem = _problem(operands, _tiles(operands, keep, structure), settings)
    results = conform(out), lse.contiguous(), grad_out, grad_lse
    return routing.backward(problem, results, settings[4:], (False, False), deterministic)[:3]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
        *operands, keep, structure, settings = arguments
        out, lse, states, bits = _run(_forward, (*operands, keep), structure, settings, True)
        # Whatever is this call's own goes through `save_for_backward`, so that checkpointing can drop it.
        ctx.save_for_backward(*operands, states, bits, out, lse)
        ctx.rest = structure if states is None else None, settings
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = *ctx.saved_tensors, grad_out, grad_lse
        kept, settings = ctx.rest
        rest = kept, settings, ctx.needs_input_grad[3:5], torch._C._get_deterministic_algorithms()
        twice = torch.is_grad_enabled()
        grads = _Gradients.apply(*tensors, *rest) if twice else _run(_backward, tensors, *rest)
        return *grads, None, None, None, None


class _Gradients(torch.autograd.Function):
    """Under `create_graph`, ties the gradients to what they depend on, so that differentiating them fails."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensors:
        return _backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> None:
        raise RuntimeError(routing.SECOND_BACKWARD)


# `Function.apply` spends microseconds on torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, _Attention).apply
