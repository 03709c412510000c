"""The kernels as `torch.library` ops, for torch.compile, torch.export and selective checkpointing.

A trace sees neither alignment nor a failed compile, so each op plans and falls back for itself.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.ops import derivatives, plain, programs
from attention_dispatch.kernels.ops.passes import Forward, Operands, Settings, Tensors
from attention_dispatch.kernels.problem import SequenceTiles, Structure, TileMask
from attention_dispatch.kernels.regimes import compact
from attention_dispatch.kernels.tiles import plain as plain_tiles
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.blocks import cells_of, from_blocks
from attention_dispatch.kernels.tiles.sequences import Geometry, allocate, from_sequences
from attention_dispatch.kernels.tiles.storage import budget_for, empty_flat, tile_shape, unflattened
from attention_dispatch.kernels.tiles.structured import from_rule
from attention_dispatch.masks.band import OPEN, Band
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.dense import visible
from attention_dispatch.masks.rule import Rule, rule_of
from attention_dispatch.masks.varlen import Sequences, Vectors

# Exported programs hold these schemas.
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? seed, "
    "Tensor? tiles, Tensor[] rule, SymInt[] tile_shape, int[] term_sizes, SymInt? lower, SymInt? upper, "
    "float scale, float? softcap, float dropout_p, str? qk, float repair_tau, bool deterministic=False"
)
_RESULTS = "Tensor out, Tensor lse, Tensor? grad_out, Tensor? grad_lse, bool bias_grad, bool sinks_grad"


class Call(NamedTuple):
    """The arguments in `_CALL`. The op analyses the rule: a trace can't tell how many bits it needs.

    A rule with tensors but no terms holds a `TileMask`, or `SequenceTiles` with a vector for each None.
    """

    operands: Operands
    rule: Rule
    settings: Settings

    @staticmethod
    def of(operands: Operands, settings: Settings) -> "Call":
        return Call(operands, Rule([], []), settings)

    @staticmethod
    def parse(*arguments: Any) -> "Call":
        tensors, (rule, shape, term_sizes, lower, upper, *numbers) = arguments[:7], arguments[7:]
        settings = Settings(tuple(shape), Band(lower, upper), *numbers)
        return Call(Operands(*tensors), Rule(term_sizes, rule), settings)

    def arguments(self) -> tuple[Any, ...]:
        (*tensors, _), (term_sizes, rule), (shape, band, *numbers, _) = self
        return *tensors, rule, list(shape), term_sizes, *band, *numbers

    def structure(self) -> Structure | None:
        (query, key, *_), rule, _ = self
        if not rule.term_sizes and len(rule.tensors) == len(TileMask._fields):
            return TileMask(*[x.contiguous() for x in rule.tensors])
        if not rule.term_sizes:
            return _with_none(rule.tensors) if rule.tensors else None
        try:
            return from_rule(Rule(rule.term_sizes, [x.contiguous() for x in rule.tensors]), budget_for(query))
        except KernelFailure as failure:
            plain.warn(failure)
        keep = rule.to_dense()
        shape = tile_shape(keep, None, query.shape[2], key.shape[2])
        return plain_tiles.fill(keep, None, unflattened(empty_flat(shape, query), shape))


def attend(
    settings: Settings,
    trains: bool,
    geometry: Geometry | None,
    has_alibi: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    structure: Mask | None,
    keep: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    q_len, k_len, (analysed, band, *numbers, _) = query.shape[2], key.shape[2], settings
    seed = torch.randint(2**62, (1,), device=query.device) if settings.dropout_p else None
    if geometry is not None and isinstance(structure, Sequences):
        slopes, *vectors = structure.inputs_on(query.device)
        inputs = query.detach(), slopes if has_alibi else None, *vectors
        rule: Rule | None = Rule([], torch.ops.attention_dispatch.sequence_tiles(*inputs, *geometry))
    elif structure is not None and (cells := cells_of(structure, keep is None and bias is None)) is not None:
        rule = Rule([], [*from_blocks(structure, cells, q_len, k_len, query.device)])
    else:
        rule = None if structure is None else rule_of(structure, q_len, k_len, query.device)
    if structure is not None and rule is None:  # An op can't take a Python function, such as a mask_mod.
        keep = visible(OPEN, structure, keep, structure.batch, structure.heads, q_len, k_len, query.device)
    shape = list(tile_shape(keep, bias, q_len, k_len)) if analysed or structure is not None else []
    tiles = keep
    if shape:
        values, alone = None if bias is None else bias.detach(), rule is None and band.is_open
        tiles = torch.ops.attention_dispatch.mask_tiles(keep, values, shape, q_len, k_len, alone)
    elif keep is not None and trains:  # The backward needs a copy, and Inductor would drop a plain `clone`.
        tiles = torch.ops.attention_dispatch.mask_tiles(compact(keep), None, [], q_len, k_len)
    term_sizes, tensors = ([], []) if rule is None else rule
    return torch.ops.attention_dispatch.attention(
        query, key, value, bias, sinks, seed, tiles, tensors, shape, term_sizes, *band, *numbers
    )


def _empty_tiles(keep: Tensor | None, bias: Tensor | None, shape: list[int], *_: Any) -> Tensor:
    source = bias if keep is None else keep
    assert source is not None
    return empty_flat(shape, source) if shape else source.new_empty(source.shape)


@torch.library.custom_op("attention_dispatch::mask_tiles", mutates_args=())
def _mask_tiles(
    keep: Tensor | None, bias: Tensor | None, shape: list[int], q_len: int, k_len: int, alone: bool = False
) -> Tensor:
    """With no `shape`, a copy of `keep`."""
    flat = _empty_tiles(keep, bias, shape)
    if keep is not None and not shape:
        return flat.copy_(keep)
    try:
        with torch.cuda.device_of(flat):
            from_dense(keep, bias, q_len, k_len, unflattened(flat, shape), alone=alone)
    except KernelFailure as failure:
        plain.warn(failure)
        plain_tiles.fill(keep, bias, unflattened(flat, shape))
    return flat


_mask_tiles.register_fake(_empty_tiles)


def _with_none(tensors: Sequence[Tensor]) -> SequenceTiles:
    return SequenceTiles(*[None if x.dim() == 1 else x.contiguous() for x in tensors])


def _without_none(found: SequenceTiles, like: Tensor) -> list[Tensor]:
    return [like.new_empty(0) if x is None else x for x in found]


@torch.library.custom_op(
    "attention_dispatch::sequence_tiles",
    mutates_args=(),
    schema="(Tensor query, Tensor? slopes, Tensor? cu_seqlens, Tensor? key_cu_seqlens, Tensor? lengths, "
    "Tensor? key_lengths, Tensor? key_starts, SymInt batch, SymInt k_len, SymInt left, SymInt right, "
    "bool bottom_right, bool tiled) -> Tensor[]",
)
def _sequence_tiles(query: Tensor, *arguments: Any) -> list[Tensor]:
    slopes, *vectors = [x if x is None else x.contiguous() for x in arguments[:6]]
    geometry = Geometry(*arguments[6:])
    try:
        with torch.cuda.device_of(query):
            found = from_sequences(geometry, query, slopes, *vectors)
    except KernelFailure as failure:
        plain.warn(failure)
        mask = Sequences(Vectors(*vectors), geometry.left, geometry.right, geometry.bottom_right, slopes)
        found = allocate(geometry, query, slopes is not None)
        plain_tiles.fill_sequences(mask, query.shape[2], geometry.k_len, query.device, found)
    return _without_none(found, query)


@_sequence_tiles.register_fake
def _(query: Tensor, *arguments: Any) -> list[Tensor]:
    return _without_none(allocate(Geometry(*arguments[6:]), query, arguments[0] is not None), query)


def laid_out(result: Tensor | None, like: Tensor) -> Tensor:
    """`result`, with the strides that the fake promised. None is a gradient of zero."""
    promised = empty_like_rows(like, (like if result is None else result).shape[3])
    if result is None:
        return promised.zero_()
    steps = zip(result.shape, result.stride(), promised.stride(), strict=True)
    return result if all(size == 1 or a == b for size, a, b in steps) else promised.copy_(result)


@torch.library.custom_op(
    "attention_dispatch::attention", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor)"
)
def _attention(*arguments: Any) -> Tensors:
    call = Call.parse(*arguments)
    with torch.cuda.device_of(call.operands.query):
        structure = call.structure()
        try:
            out, lse, _ = programs.run(Forward(call.settings, True), call.operands, structure)
        except KernelFailure as failure:
            plain.warn(failure)
            out, lse = plain.forward(call.operands, structure, call.settings)
            out, lse = laid_out(out, call.operands.query), lse.contiguous()
    return out, lse


@_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_like_rows(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)


@torch.library.custom_op(
    "attention_dispatch::attention_backward", mutates_args=(), schema=f"({_RESULTS}, {_CALL}) -> Tensor[]"
)
def _attention_backward(*arguments: Any) -> list[Tensor]:
    """The gradients of query, key and value, then those of bias and sinks that were asked for."""
    out, lse, grad_out, grad_lse, bias_grad, sinks_grad, *rest = arguments
    call, results = Call.parse(*rest), (out, lse, grad_out, grad_lse)
    query, key, value, *_ = call.operands
    with torch.cuda.device_of(query):
        *of_qkv, of_bias, of_sinks = derivatives.by_kernels(
            call.operands, call.structure(), call.settings, results, bias_grad, sinks_grad
        )
    asked = [grad.contiguous() for grad in (of_bias, of_sinks) if grad is not None]
    return [*map(laid_out, of_qkv, (query, key, value)), *asked]


@_attention_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    _, _, _, _, bias_grad, sinks_grad, query, key, value, bias, sinks, *_ = arguments
    asked = [x.new_empty(x.shape) for x, wanted in ((bias, bias_grad), (sinks, sinks_grad)) if wanted]
    return [*[empty_like_rows(x, x.shape[3]) for x in (query, key, value)], *asked]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # The same tensors as in `eager`: a checkpoint may run one way, and recompute the other.
    (*tensors, _), ctx.rule, ctx.settings = Call.parse(*inputs)
    ctx.save_for_backward(*tensors, *output)
    ctx.set_materialize_grads(False)


def gradients(call: Call, results: Sequence[Any], bias_grad: bool, sinks_grad: bool) -> Tensors:
    """Of query, key and value, then of bias and sinks if they are wanted."""
    op = torch.ops.attention_dispatch.attention_backward
    query, key, value, *asked = op(*results, bias_grad, sinks_grad, *call.arguments())
    return query, key, value, asked[0] if bias_grad else None, asked[-1] if sinks_grad else None


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    *tensors, out, lse = ctx.saved_tensors
    call = Call(Operands(*tensors), ctx.rule, ctx.settings)
    of_query, of_key, of_value, bias_grad, sinks_grad, *others = ctx.needs_input_grad

    def first() -> Tensors:
        return gradients(call, (out, lse, grad_out, grad_lse), bias_grad, sinks_grad)

    twice = torch.is_grad_enabled() and type(out) is Tensor
    if twice or derivatives.is_batched(grad_out) or derivatives.is_batched(grad_lse):
        needed = of_query, of_key, of_value, bias_grad, sinks_grad
        grads = derivatives.unusual(
            first, call.operands, call.structure(), call.settings, grad_out, grad_lse, needed
        )
    else:
        grads = first()
    # One for each leaf of the remaining arguments, in their structure.
    return *grads, *([None] * len(x) if isinstance(x, list) else None for x in others)


def _refuse(ctx: Any, *grads: Any) -> None:
    raise RuntimeError(
        "a traced call has no second derivative; trace it under attention_provider('native_math')"
    )


_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_autograd(_refuse)
