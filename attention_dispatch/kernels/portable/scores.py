"""From a block of query-key products to scores: scale, softcap, bias, then the masks."""

import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import LOG2_E
from attention_dispatch.kernels.portable.arguments import Scoring, Sizes
from attention_dispatch.kernels.portable.block_info import Place
from attention_dispatch.kernels.portable.mask import hide, hide_transposed
from attention_dispatch.kernels.tiles.words import BIASED, EMPTY
from attention_dispatch.kernels.views import locate, matrix


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to float32, which the hardware's own is not. Near zero the closed form would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _bias(
    scoring: Scoring, sizes: Sizes, place: Place, CONFIG: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    top_biased = (place.top_state != EMPTY) & (place.top_state & BIASED != 0)
    biased = top_biased | (place.bottom_state != EMPTY) & (place.bottom_state & BIASED != 0)
    if CONFIG.bias_by_row and CONFIG.bias_by_key:
        source = matrix(scoring.bias, place.batch, place.head, sizes.q_len)
        rows, keys = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.keys)[None, :]
        rows_left = tl.where(biased, sizes.q_len - place.first_row, 0)
        inside = (rows < rows_left) & (keys < tl.cdiv(sizes.k_len, 8) * 8 - place.first_key)
        corner = source.start + place.first_row * source.row_stride + place.first_key
        bias = tl.load(corner + (rows * source.row_stride + keys), inside, other=0.0)
        if TRANSPOSED:
            bias = tl.trans(bias)
    elif CONFIG.bias_by_key:
        start = locate(scoring.bias, place.batch, place.head, 0)
        bias = tl.load(start + place.keys, (place.keys < sizes.k_len) & biased, other=0.0)
    else:
        addresses = locate(scoring.bias, place.batch, place.head, place.rows)
        bias = tl.load(addresses, (place.rows < sizes.q_len) & biased, other=0.0)
    return bias.to(tl.float32)


@triton.jit
def scores_of(
    products: tl.tensor,
    scoring: Scoring,
    sizes: Sizes,
    place: Place,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
    BASE: tl.constexpr = 1.0,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, -inf where hidden, and the slope of the softcap.

    Times `unit_of` they are logits, or with `late_scale` off, logits times `BASE`.
    """
    slope = 1.0
    if CONFIG.late_scale:
        scores = products
    elif scoring.softcap is None:
        scores = products * (scoring.scale * BASE)
    else:
        capped = _tanh(products * (scoring.scale / scoring.softcap))
        scores = capped * (scoring.softcap * BASE)
        slope = 1 - capped * capped
    if scoring.bias is not None:
        scores += _bias(scoring, sizes, place, CONFIG, TRANSPOSED) * BASE
    if TRANSPOSED:
        scores = hide_transposed(scores, scoring.bits, sizes, place, CONFIG)
    else:
        scores = hide(scores, scoring.bits, sizes, place, CONFIG)
    return scores, slope


@triton.jit
def unit_of(scoring: Scoring, CONFIG: tl.constexpr) -> tl.tensor:
    return scoring.scale if CONFIG.late_scale else tl.full((), 1.0, tl.float32)
