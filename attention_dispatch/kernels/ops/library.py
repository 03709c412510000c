"""The kernels as `torch.library` ops, for torch.compile, torch.export and selective checkpointing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.ops import derivatives, plain, routing
from attention_dispatch.kernels.ops.routing import conformed
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.storage import budget_for, empty_flat, tile_shape, unflattened
from attention_dispatch.kernels.tiles.structured import from_rule
from attention_dispatch.masks.band import OPEN, Band
from attention_dispatch.masks.dense import visible
from attention_dispatch.masks.rule import Rule, rule_of
from attention_dispatch.request import Request

# A rule is analysed inside the op: how many of its tiles need bits is not known while tracing.
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? seed, "
    "Tensor? tiles, Tensor[] rule, SymInt[] tile_shape, int[] term_sizes, SymInt? lower, SymInt? upper, "
    "float scale, float? softcap, float dropout_p, str? qk, float repair_tau"
)
_RESULTS = "Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse, bool bias_grad, bool sinks_grad"
_TENSORS = 7  # The arguments before `rule`.


def attend(
    request: Request,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    seed: Tensor | None,
    qk: str | None,
    repair_tau: float,
) -> tuple[Tensor, Tensor]:
    q_len, k_len, structure = query.shape[2], key.shape[2], request.structure
    keep, bias = request.keep, request.bias
    rule = None if structure is None else rule_of(structure, q_len, k_len, query.device)
    if structure is not None and rule is None:  # An op can't take a Python function, such as a mask_mod.
        keep = visible(OPEN, structure, keep, structure.batch, structure.heads, q_len, k_len, query.device)
    tiles, shape = None, []
    if keep is not None or bias is not None:
        values, shape = None if bias is None else bias.detach(), tile_shape(keep, bias, q_len, k_len)
        alone = rule is None and request.band.is_open
        tiles = torch.ops.attention_dispatch.mask_tiles(keep, values, shape, q_len, k_len, alone)
    term_sizes, tensors = ([], []) if rule is None else rule
    return torch.ops.attention_dispatch.attention(
        *(query, key, value, bias, sinks, seed, tiles, tensors, shape, term_sizes, *request.band),
        *(request.scale, request.softcap, request.dropout_p, qk, repair_tau),
    )


def _empty_tiles(
    keep: Tensor | None, bias: Tensor | None, shape: list[int], q_len: int, k_len: int, alone: bool = False
) -> Tensor:
    source = bias if keep is None else keep
    assert source is not None
    return empty_flat(shape, source)


@torch.library.custom_op("attention_dispatch::mask_tiles", mutates_args=())
def _mask_tiles(
    keep: Tensor | None, bias: Tensor | None, shape: list[int], q_len: int, k_len: int, alone: bool = False
) -> Tensor:
    tiles = _empty_tiles(keep, bias, shape, q_len, k_len)
    with torch.cuda.device_of(tiles):
        from_dense(keep, bias, q_len, k_len, unflattened(tiles, shape), alone=alone)
    return tiles


_mask_tiles.register_fake(_empty_tiles)


def _problem(*call: Any) -> Problem:
    query, key, value, bias, sinks, seed, flat_tiles, rule, shape, term_sizes, lower, upper = call[:12]
    scale, softcap, dropout_p = call[12:15]
    tiles = None if flat_tiles is None else unflattened(flat_tiles, shape)
    if term_sizes:
        structure = from_rule(Rule(term_sizes, [tensor.contiguous() for tensor in rule]), budget_for(query))
        tiles = structure if tiles is None else intersect(structure, tiles)
    return Problem(query, key, value, scale, Band(lower, upper), tiles, bias, softcap, sinks, dropout_p, seed)


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    """`result`, with the strides that the fake promised."""
    promised = empty_like_rows(like, result.shape[3])
    steps = zip(result.shape, result.stride(), promised.stride(), strict=True)
    return result if all(size == 1 or a == b for size, a, b in steps) else promised.copy_(result)


@torch.library.custom_op(
    "attention_dispatch::attention", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor)"
)
def _attention(*call: Any) -> tuple[Tensor, Tensor | None]:
    with torch.cuda.device_of(call[0]):
        return routing.forward(conformed(_problem(*call)), True, *call[-2:])


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_like_rows(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)


@torch.library.custom_op(
    "attention_dispatch::attention_backward", mutates_args=(), schema=f"({_RESULTS}, {_CALL}) -> Tensor[]"
)
def _attention_backward(*arguments: Any) -> list[Tensor]:
    """The gradients of query, key and value, then those of bias and sinks that were asked for."""
    results, wanted, call = arguments[:4], arguments[4:6], arguments[6:]
    with torch.cuda.device_of(call[0]):
        deterministic = torch.are_deterministic_algorithms_enabled()
        grads = routing.backward(conformed(_problem(*call)), results, call[-2:], wanted, deterministic)
        asked = [grad.contiguous() for grad in grads[3:] if grad is not None]
        return [*map(_laid_out, grads[:3], call[:3]), *asked]


@_attention_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    wanted, call = arguments[4:6], arguments[6:]
    asked = [x.new_empty(x.shape) for x, is_wanted in zip(call[3:5], wanted, strict=True) if is_wanted]
    return [*[empty_like_rows(x, x.shape[3]) for x in call[:3]], *asked]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # The same tensors as in `eager`: a checkpoint may run one way, and recompute the other.
    ctx.save_for_backward(*inputs[:_TENSORS], *output)
    ctx.rest = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def gradients(call: Sequence[Any], results: Sequence[Any], wanted: Sequence[bool]) -> derivatives.Grads:
    """Of query, key and value, then of bias and sinks if they are `wanted`."""
    grads = torch.ops.attention_dispatch.attention_backward(*results, *wanted, *call)
    return *grads[:3], grads[3] if wanted[0] else None, grads[-1] if wanted[1] else None


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    *tensors, out, lse = ctx.saved_tensors
    call, needed = (*tensors, *ctx.rest), ctx.needs_input_grad

    def first() -> derivatives.Grads:
        return gradients(call, (out, lse, grad_out, grad_lse), needed[3:5])

    if derivatives.is_batched(grad_out) or derivatives.is_batched(grad_lse):
        grads: derivatives.Grads = plain.gradients(_problem(*call), grad_out, grad_lse, needed[:5])
    elif torch.is_grad_enabled() and type(out) is Tensor:
        grads = derivatives.differentiable(first, _problem(*call), grad_out, grad_lse, call[-2] is not None)
    else:
        grads = first()
    # One for each leaf of the remaining arguments, in their structure.
    return *grads, *([None] * len(x) if isinstance(x, list) else None for x in needed[5:])


def _refuse(ctx: Any, *grads: Any) -> None:
    raise RuntimeError(
        "a traced call has no second derivative; trace it under attention_provider('native_math')"
    )


_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_autograd(_refuse)
