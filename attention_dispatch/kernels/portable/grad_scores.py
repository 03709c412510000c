"""The step that the three backward kernels share: a block's weights and the gradient of its scores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.call import Call, Sizes
from attention_dispatch.kernels.portable.dropout import kept
from attention_dispatch.kernels.portable.scores import Place, scores_of
from attention_dispatch.kernels.portable.softmax import replay
from attention_dispatch.kernels.portable.views import View, matrix

ROW_PADDING = tl.constexpr(4)


class Saved(NamedTuple):
    """What every backward kernel reads.

    The query's kernel runs first, and writes the last two for the others. They hold one float32 a row, and
    are padded to a multiple of ROW_PADDING rows so that they too load 16 bytes at a time.
    """

    query: View
    key: View
    value: View
    grad_out: View
    lse_base2: View
    row_terms: View


@triton.jit
def load_by_row(
    tensor: View, sizes: Sizes, batch: tl.tensor, head: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Rows past the length get zeros, which do no harm: their query and `grad_out` are zeros as well."""
    rows = first_row // ROWS * ROWS + tl.arange(0, ROWS)
    inside = rows < tl.cdiv(sizes.q_len, ROW_PADDING) * ROW_PADDING
    return tl.load(matrix(tensor, batch, head, sizes.q_len).start + rows, inside, other=0.0)


class Block(NamedTuple):
    """`weights` are after dropout but before its gain. `grad_products` still lacks the scale."""

    weights: Any
    grad_scores: Any
    grad_products: Any


@triton.jit
def differentiate(
    products: tl.tensor,
    grad_weights: tl.tensor,
    lse_base2: tl.tensor,
    row_terms: tl.tensor,
    call: Call,
    sizes: Sizes,
    place: Place,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> Block:
    """`grad_weights` is `grad_out` times the values; `lse_base2` and `row_terms` have one number a row."""
    KEY_AXIS: tl.constexpr = 0 if TRANSPOSED else 1
    scores, slope = scores_of(products, call, sizes, place, CONFIG)
    weights = replay(scores, tl.expand_dims(lse_base2, KEY_AXIS), call, CONFIG)
    surviving = weights
    if call.dropout is not None:
        keep = kept(
            call.dropout, place.batch, place.head, place.first_row, place.first_key, CONFIG.rows, CONFIG.keys
        )
        if TRANSPOSED:
            keep = tl.trans(keep)
        surviving = tl.where(keep, weights, 0.0)
        grad_weights = tl.where(keep, grad_weights * call.dropout.gain, 0.0)
    grad_scores = weights * (grad_weights - tl.expand_dims(row_terms, KEY_AXIS))
    return Block(surviving, grad_scores, grad_scores * slope)
