"""From a block of query-key products to scores in base 2: scale, softcap, bias, then the masks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attention_dispatch.kernels import problem as contract
from attention_dispatch.kernels.portable.call import INFINITY, LOG2_E, Call, Sizes
from attention_dispatch.kernels.portable.views import locate, matrix
from attention_dispatch.kernels.portable.walk import TILE_KEYS, TILE_ROWS, Stop

EMPTY = tl.constexpr(contract.EMPTY)
MASKED = tl.constexpr(contract.MASKED)
BIASED = tl.constexpr(contract.BIASED)
SLOT_SHIFT = tl.constexpr(contract.SLOT_SHIFT)


class Place(NamedTuple):
    """Where a block of scores lies. `rows` and `keys` broadcast to it, whichever way round it is held."""

    batch: Any
    head: Any
    first_row: Any
    first_key: Any
    rows: Any
    keys: Any
    top_state: Any
    bottom_state: Any


@triton.jit
def place_of(
    batch: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    stop: Stop,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> Place:
    first_key = first_key // CONFIG.keys * CONFIG.keys  # It is a multiple already; this proves it.
    rows = tl.expand_dims(first_row + tl.arange(0, CONFIG.rows), 0 if TRANSPOSED else 1)
    keys = tl.expand_dims(first_key + tl.arange(0, CONFIG.keys), 1 if TRANSPOSED else 0)
    return Place(batch, head, first_row, first_key, rows, keys, stop.top_state, stop.bottom_state)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Accurate to float32, which the hardware's own is not. Near zero the closed form would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def _bias(call: Call, sizes: Sizes, place: Place, CONFIG: tl.constexpr) -> tl.tensor:
    top_biased = (place.top_state != EMPTY) & (place.top_state & BIASED != 0)
    biased = top_biased | (place.bottom_state != EMPTY) & (place.bottom_state & BIASED != 0)
    if CONFIG.bias_by_row and CONFIG.bias_by_key:
        source = matrix(call.bias, place.batch, place.head, sizes.q_len)
        inside = (place.rows < sizes.q_len) & (place.keys < tl.cdiv(sizes.k_len, 8) * 8)
        bias = tl.load(source.start + place.rows * source.row_stride + place.keys, inside & biased, other=0.0)
    elif CONFIG.bias_by_key:
        start = locate(call.bias, place.batch, place.head, 0)
        bias = tl.load(start + place.keys, (place.keys < sizes.k_len) & biased, other=0.0)
    else:
        addresses = locate(call.bias, place.batch, place.head, place.rows)
        bias = tl.load(addresses, (place.rows < sizes.q_len) & biased, other=0.0)
    return bias.to(tl.float32)


@triton.jit
def _hide_by_band(scores: tl.tensor, sizes: Sizes, place: Place, CONFIG: tl.constexpr) -> tl.tensor:
    """Also hides keys past the length. Rows past it are never stored, and weigh nothing in backward."""
    last_key = place.first_key + (CONFIG.keys - 1)
    crosses_upper = last_key > tl.minimum(place.first_row + sizes.upper, sizes.k_len - 1)
    crosses_lower = place.first_key < place.first_row + (CONFIG.rows - 1) + sizes.lower
    if crosses_upper | crosses_lower:
        last_seen = tl.minimum(place.rows + sizes.upper, sizes.k_len - 1)
        seen = (place.keys >= place.rows + sizes.lower) & (place.keys <= last_seen)
        scores = tl.where(seen, scores, -INFINITY)
    return scores


@triton.jit
def _hide_by_bits(scores: tl.tensor, bits: tl.tensor, place: Place, CONFIG: tl.constexpr) -> tl.tensor:
    if (place.top_state | place.bottom_state) & MASKED != 0:  # EMPTY has every bit set.
        states = tl.where(place.rows - place.first_row < TILE_ROWS, place.top_state, place.bottom_state)
        has_bits = (states != EMPTY) & (states & MASKED != 0)
        all_or_none = tl.where(states == EMPTY, 0, -1)
        tile_rows = (states >> SLOT_SHIFT).to(tl.int64) * TILE_ROWS + place.rows % TILE_ROWS
        addresses = bits + tile_rows * (TILE_KEYS // 32) + place.first_key % TILE_KEYS // 32
        offsets = place.keys - place.first_key
        words = tl.zeros(scores.shape, tl.int32)
        for index in tl.static_range(CONFIG.keys // 32):
            word = tl.load(addresses + index, has_bits, other=all_or_none)
            words = tl.where(offsets >> 5 == index, word, words)
        scores = tl.where(words & (1 << (offsets & 31)) != 0, scores, -INFINITY)
    return scores


@triton.jit
def scores_of(
    products: tl.tensor, call: Call, sizes: Sizes, place: Place, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, -inf where hidden, and the slope of the softcap. `in_base2` finishes the scores."""
    slope = 1.0
    if CONFIG.late_scale:
        scores = products
    elif call.softcap is None:
        scores = products * (call.scale * LOG2_E)
    else:
        capped = _tanh(products * (call.scale / call.softcap))
        scores = capped * (call.softcap * LOG2_E)
        slope = 1 - capped * capped
    if call.bias is not None:
        scores += _bias(call, sizes, place, CONFIG) * LOG2_E
    if call.bits is not None:
        scores = _hide_by_bits(scores, call.bits, place, CONFIG)
    return _hide_by_band(scores, sizes, place, CONFIG), slope


@triton.jit
def in_base2(scores: tl.tensor, call: Call, CONFIG: tl.constexpr) -> tl.tensor:
    if CONFIG.late_scale:
        scores *= call.scale * LOG2_E
    return scores
