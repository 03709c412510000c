"""The step that the backward kernels share: a block's weights and the gradient of its scores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import replay, replay_start
from attention_dispatch.kernels.portable.arguments import Scoring, Sizes
from attention_dispatch.kernels.portable.block_info import Place, lengths_in_use
from attention_dispatch.kernels.portable.dropout import kept
from attention_dispatch.kernels.portable.products import row_products
from attention_dispatch.kernels.portable.scores import scores_of
from attention_dispatch.kernels.views import View, locate, matrix

ROW_PADDING = tl.constexpr(2)
KEY_PADDING = tl.constexpr(8)


class Saved(NamedTuple):
    """What every backward kernel reads.

    The query's kernel runs first, and writes `by_row` for the others. It holds two float32 for each row, side
    by side: its `replay_start`, and the row's delta. Rows are padded to a multiple of ROW_PADDING,
    so that these too load 16 bytes at a time.
    """

    query: View
    key: View
    value: View
    grad_out: View
    by_row: View


class Results(NamedTuple):
    """The forward's."""

    out: View
    lse: View


@triton.jit
def row_terms(
    results: Results,
    grad_o: tl.tuple,
    grad_lse: View | None,
    scoring: Scoring,
    sizes: Sizes,
    batch: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    CONFIG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's `replay_start` and delta."""
    rows = first_row + tl.arange(0, CONFIG.rows)
    inside = rows < lengths_in_use(scoring)[0]
    row_lse = tl.load(locate(results.lse, batch, head, rows), inside, other=0.0)
    delta = row_products(matrix(results.out, batch, head, sizes.q_len), first_row, grad_o, CONFIG)
    if grad_lse is not None:
        delta -= tl.load(locate(grad_lse, batch, head, rows), inside, other=0.0)
    return replay_start(row_lse, scoring.bias is not None, CONFIG.replay_unit), delta


@triton.jit
def load_by_row(
    saved: Saved, sizes: Sizes, batch: tl.tensor, head: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Rows past the length get zeros, which do no harm: their query and `grad_out` are zeros as well."""
    offsets = first_row // ROWS * (2 * ROWS) + tl.arange(0, 2 * ROWS)
    inside = offsets < tl.cdiv(sizes.q_len, ROW_PADDING) * (2 * ROW_PADDING)
    pairs = tl.load(matrix(saved.by_row, batch, head, sizes.q_len).start + offsets, inside, other=0.0)
    return tl.split(pairs.reshape(ROWS, 2))


class Block(NamedTuple):
    """`weights` are after dropout. `grad_products` still lacks `remaining_scale`."""

    weights: Any
    grad_scores: Any
    grad_products: Any


@triton.jit
def differentiate(
    products: tl.tensor,
    grad_weights: tl.tensor,
    starts: tl.tensor,
    delta: tl.tensor,
    scoring: Scoring,
    sizes: Sizes,
    place: Place,
    salts: tl.tuple,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> Block:
    """`grad_weights` is `grad_out` times the values; `starts` and `delta` have one number a row."""
    KEY_AXIS: tl.constexpr = 0 if TRANSPOSED else 1
    scores, slope = scores_of(products, scoring, sizes, place, CONFIG, TRANSPOSED, CONFIG.replay_unit)
    if CONFIG.late_scale:
        scores *= scoring.scale * CONFIG.replay_unit
    weights = replay(scores + tl.expand_dims(starts, KEY_AXIS), CONFIG.replay_unit)
    surviving = weights
    if scoring.dropout is not None:
        keep = kept(scoring.dropout, salts, place.first_row, place.first_key, CONFIG, TRANSPOSED)
        factors = tl.where(keep, scoring.dropout.gain, 0.0)
        surviving, grad_weights = weights * factors, grad_weights * factors
    grad_scores = weights * (grad_weights - tl.expand_dims(delta, KEY_AXIS))
    if scoring.grad_gain is not None:
        slope *= scoring.grad_gain
    return Block(surviving, grad_scores, grad_scores * slope)


@triton.jit
def remaining_scale(scoring: Scoring) -> tl.tensor:
    return scoring.scale if scoring.grad_gain is None else scoring.scale / scoring.grad_gain


@triton.jit
def store_grad_bias(
    grad_bias: View,
    sizes: Sizes,
    batch: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    block: tl.tensor,
) -> None:
    """The rows of `grad_bias` are padded to a multiple of KEY_PADDING, so that stores are 16 bytes wide."""
    target = matrix(grad_bias, batch, head, sizes.q_len)
    rows = first_row + tl.arange(0, block.shape[0])[:, None]
    keys = first_key // block.shape[1] * block.shape[1] + tl.arange(0, block.shape[1])[None, :]
    inside = (rows < sizes.q_len) & (keys < tl.cdiv(sizes.k_len, KEY_PADDING) * KEY_PADDING)
    tl.store(target.start + rows * target.row_stride + keys, block.to(target.start.dtype.element_ty), inside)
