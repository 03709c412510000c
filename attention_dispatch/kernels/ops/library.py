"""The kernels as `torch.library` ops, for torch.compile, torch.export and selective checkpointing."""

import math
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.ops import routing
from attention_dispatch.kernels.ops.routing import conform
from attention_dispatch.kernels.problem import TILE_ROWS, Problem, TileMask
from attention_dispatch.kernels.tiles.analyse import from_dense, tile_shape
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.storage import SLOT_BYTES, budget_for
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
        tiles = torch.ops.attention_dispatch.mask_tiles(keep, values, shape, q_len, k_len)
    term_sizes, tensors = ([], []) if rule is None else rule
    return torch.ops.attention_dispatch.attention(
        *(query, key, value, bias, sinks, seed, tiles, tensors, shape, term_sizes, *request.band),
        *(request.scale, request.softcap, request.dropout_p, qk, repair_tau),
    )


def _empty_tiles(
    keep: Tensor | None, bias: Tensor | None, shape: list[int], q_len: int, k_len: int
) -> Tensor:
    """Bits and then states, flat: a graph would be specialised on whether any count of tiles is 1."""
    source = bias if keep is None else keep
    assert source is not None
    return source.new_empty(math.prod(shape) * (SLOT_BYTES // 4 + 1), dtype=torch.int32)


def _unflattened(tiles: Tensor, shape: list[int]) -> TileMask:
    slots = math.prod(shape)
    return TileMask(tiles[-slots:].view(shape), tiles[:-slots].view(slots, TILE_ROWS, -1))


@torch.library.custom_op("attention_dispatch::mask_tiles", mutates_args=())
def _mask_tiles(keep: Tensor | None, bias: Tensor | None, shape: list[int], q_len: int, k_len: int) -> Tensor:
    tiles = _empty_tiles(keep, bias, shape, q_len, k_len)
    with torch.cuda.device_of(tiles):
        from_dense(keep, bias, q_len, k_len, _unflattened(tiles, shape))
    return tiles


_mask_tiles.register_fake(_empty_tiles)


def _problem(*call: Any) -> Problem:
    query, key, value, bias, sinks, seed, flat_tiles, rule, shape, term_sizes, lower, upper = call[:12]
    scale, softcap, dropout_p = call[12:15]
    tiles = None if flat_tiles is None else _unflattened(flat_tiles, shape)
    if term_sizes:
        structure = from_rule(Rule(term_sizes, [tensor.contiguous() for tensor in rule]), budget_for(query))
        tiles = structure if tiles is None else intersect(structure, tiles)
    qkv = conform(query), conform(key), conform(value)
    return Problem(*qkv, scale, Band(lower, upper), tiles, bias, softcap, sinks, dropout_p, seed)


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
        return routing.forward(_problem(*call), True, *call[-2:])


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
        grads = routing.backward(_problem(*call), results, call[-2:], wanted, deterministic)
        asked = [grad.contiguous() for grad in grads[3:] if grad is not None]
        return [*map(_laid_out, grads[:3], call[:3]), *asked]


@_attention_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    wanted, call = arguments[4:6], arguments[6:]
    asked = [x.new_empty(x.shape) for x, is_wanted in zip(call[3:5], wanted, strict=True) if is_wanted]
    return [*[empty_like_rows(x, x.shape[3]) for x in call[:3]], *asked]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS], *inputs[_TENSORS])
    ctx.rest = inputs[_TENSORS + 1 :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    tensors, rule = saved[:_TENSORS], saved[_TENSORS:]
    wanted = ctx.needs_input_grad[3:5]
    grads = torch.ops.attention_dispatch.attention_backward(
        out, lse, grad_out, grad_lse, *wanted, *tensors, rule, *ctx.rest
    )
    grad_bias, grad_sinks = grads[3] if wanted[0] else None, grads[-1] if wanted[1] else None
    # One for each leaf of the remaining arguments, in their structure.
    nothing = [[None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad[5:]]
    return *grads[:3], grad_bias, grad_sinks, *nothing


def _refuse(ctx: Any, *grads: Any) -> None:
    raise RuntimeError(routing.SECOND_BACKWARD)


_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_autograd(_refuse)
