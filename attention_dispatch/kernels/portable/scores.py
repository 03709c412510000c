"""From a block of query-key products to scores: scale, softcap, bias, then the masks."""

import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import INFINITY, LOG2_E
from attention_dispatch.kernels.portable.arguments import Scoring, Sizes
from attention_dispatch.kernels.portable.block_info import Place
from attention_dispatch.kernels.portable.mask import hide, hide_transposed
from attention_dispatch.kernels.tiles.words import is_biased
from attention_dispatch.kernels.views import View, locate, matrix


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to float32, which the hardware's own is not. Near zero the closed form would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _load_mask(
    mask: View,
    wanted: tl.tensor,
    sizes: Sizes,
    place: Place,
    BY_ROW: tl.constexpr,
    BY_KEY: tl.constexpr,
    ALIGNED: tl.constexpr,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """What broadcasts to the block. It is zero past the lengths, and if not `wanted`."""
    if ALIGNED:
        RUN: tl.constexpr = 16 if mask.start.dtype.element_ty.is_int() else 8
        source = matrix(mask, place.batch, place.head, sizes.q_len)
        rows, keys = tl.arange(0, CONFIG.rows)[:, None], tl.arange(0, CONFIG.keys)[None, :]
        rows_left = tl.where(wanted, sizes.q_len - place.first_row, 0)
        inside = (rows < rows_left) & (keys < tl.cdiv(sizes.k_len, RUN) * RUN - place.first_key)
        corner = source.start + place.first_row * source.row_stride + place.first_key
        block = tl.load(corner + (rows * source.row_stride + keys), inside, other=0)
        if TRANSPOSED:
            block = tl.trans(block)
    else:
        addresses = locate(mask, place.batch, place.head, place.rows if BY_ROW else 0)
        if BY_ROW:
            wanted &= place.rows < sizes.q_len
        if BY_KEY:
            addresses, wanted = addresses + place.keys, wanted & (place.keys < sizes.k_len)
        block = tl.load(addresses, wanted, other=0)
    return block


@triton.jit
def load_masks(
    scoring: Scoring, sizes: Sizes, place: Place, CONFIG: tl.constexpr, TRANSPOSED: tl.constexpr = False
) -> tl.tuple:
    """The block's bias and keep. One that the call lacks is a scalar, never read.

    A forward loads them before its first product. Otherwise Triton runs the softmax in their layout.
    """
    always = tl.full((), 1, tl.int1)
    bias, keep = always, always
    if scoring.bias is not None:
        wanted = (
            always if scoring.bits is None else is_biased(place.top_state) | is_biased(place.bottom_state)
        )
        bias = _load_mask(
            scoring.bias,
            wanted,
            sizes,
            place,
            CONFIG.bias_by_row,
            CONFIG.bias_by_key,
            CONFIG.bias_aligned,
            CONFIG,
            TRANSPOSED,
        )
    if scoring.keep is not None:
        keep = _load_mask(
            scoring.keep,
            always,
            sizes,
            place,
            CONFIG.keep_by_row,
            True,
            CONFIG.keep_aligned,
            CONFIG,
            TRANSPOSED,
        )
    return bias, keep


@triton.jit
def _within_sequences(
    scores: tl.tensor, scoring: Scoring, sizes: Sizes, place: Place, BASE: tl.constexpr
) -> tl.tensor:
    """Adds ALiBi. Where there are no tiles, it also hides the keys outside each row's span."""
    rows = tl.minimum(place.rows, sizes.q_len - 1)
    if scoring.slopes is not None:
        diagonal = tl.load(locate(scoring.spans, place.batch, 2, rows))
        slope = tl.load(locate(scoring.slopes, place.batch, place.head, rows)) * BASE
        # Counted from the block, so that only its sides are converted, and near keys are exact at any length.
        near = (place.keys - place.first_key).to(tl.float32) - (diagonal - place.first_key).to(tl.float32)
        scores -= slope * tl.abs(near)
    if scoring.bits is None:
        first = tl.load(locate(scoring.spans, place.batch, 0, rows))
        end = tl.load(locate(scoring.spans, place.batch, 1, rows))
        scores = tl.where((place.keys >= first) & (place.keys < end), scores, -INFINITY)
    return scores


@triton.jit
def scores_of(
    products: tl.tensor,
    scoring: Scoring,
    sizes: Sizes,
    place: Place,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
    BASE: tl.constexpr = 1.0,
    masks: tl.tuple | None = None,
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
    bias, keep = load_masks(scoring, sizes, place, CONFIG, TRANSPOSED) if masks is None else masks
    if scoring.bias is not None:
        scores += bias.to(tl.float32) * BASE
        if scoring.bits is None:
            scores = tl.where(bias.to(tl.float32) <= CONFIG.hiding, -INFINITY, scores)
    if scoring.spans is not None:
        scores = _within_sequences(scores, scoring, sizes, place, BASE)
    if scoring.keep is not None:
        scores = tl.where(keep, scores, -INFINITY)
    if TRANSPOSED:
        scores = hide_transposed(scores, scoring.bits, sizes, place, CONFIG)
    else:
        scores = hide(scores, scoring.bits, sizes, place, CONFIG)
    return scores, slope


@triton.jit
def unit_of(scoring: Scoring, CONFIG: tl.constexpr) -> tl.tensor:
    return scoring.scale if CONFIG.late_scale else tl.full((), 1.0, tl.float32)
