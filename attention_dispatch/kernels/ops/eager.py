"""The kernels under autograd with no op in between, for calls that nothing is tracing."""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.kernels.ops import routing
from attention_dispatch.kernels.ops.routing import conform
from attention_dispatch.kernels.problem import Problem, TileMask
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.kept import tiles_of
from attention_dispatch.kernels.tiles.storage import KeptTiles
from attention_dispatch.request import Request


def attend(
    request: Request,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    qk: str | None,
    repair_tau: float,
) -> tuple[Tensor, Tensor | None]:
    index = query.get_device()
    if index >= 0 and index != torch._C._cuda_getDevice():
        with torch.cuda.device(index):
            return attend(request, query, key, value, sinks, seed, qk, repair_tau)

    problem = problem_of(request, query, key, value, sinks, seed)
    if request.needs_grad:
        return _apply(*problem[:3], problem.bias, sinks, problem, qk, repair_tau)
    return routing.forward(problem, request.return_lse, qk, repair_tau)


def problem_of(
    request: Request, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, seed: Tensor | None
) -> Problem:
    keep, bias = request.keep, request.bias
    tiles = None if keep is None and bias is None else from_dense(keep, bias, query.shape[2], key.shape[2])
    if request.structure is not None:
        structure = tiles_of(request.structure, query, key.shape[2])
        tiles = structure if tiles is None else intersect(structure, tiles)
    return Problem(
        conform(query), conform(key), conform(value), request.scale, request.band, tiles, bias,
        request.softcap, sinks, request.dropout_p, seed,
    )  # fmt: skip


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        problem: Problem,
        qk: str | None,
        repair_tau: float,
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = routing.forward(problem, True, qk, repair_tau)
        # Whatever is this call's own goes through `save_for_backward`, so that checkpointing can drop it.
        tiles = problem.tiles
        shared = tiles is None or type(tiles) is KeptTiles
        ctx.save_for_backward(
            query, key, value, bias, sinks, problem.seed, out, lse, *(() if shared else tiles)
        )
        ctx.rest = problem.scale, problem.band, tiles if shared else None, problem.softcap, problem.dropout_p
        ctx.rounding = qk, repair_tau
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        query, key, value, bias, sinks, seed, out, lse, *own_tiles = ctx.saved_tensors
        scale, band, tiles, softcap, dropout_p = ctx.rest
        tiles = TileMask(*own_tiles) if own_tiles else tiles
        # Hooks that offload saved tensors may hand them back in another layout.
        qkv = conform(query), conform(key), conform(value)
        problem = Problem(*qkv, scale, band, tiles, bias, softcap, sinks, dropout_p, seed)
        arguments = problem, out, lse, grad_out, grad_lse, *ctx.rounding, *ctx.needs_input_grad[3:5]
        if torch.is_grad_enabled():
            grads = _Gradients.apply(arguments, query, key, value, bias, sinks, grad_out, grad_lse)
        else:
            grads = routing.backward(*arguments)
        return *grads, None, None, None


class _Gradients(torch.autograd.Function):
    """Under `create_graph`, ties the gradients to what they depend on, so that differentiating them fails."""

    @staticmethod
    def forward(ctx: Any, arguments: tuple[Any, ...], *inputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return routing.backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> None:
        raise RuntimeError(routing.SECOND_BACKWARD)


# `Function.apply` spends microseconds on torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, _Attention).apply
