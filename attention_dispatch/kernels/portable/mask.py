"""Hides the scores that the band, the lengths or a tile's bits leave out.

After a matrix product a thread holds two lines of a block, and scattered places along each. So visibility is
worked out for 32 places of a line at once, as a word, and each score then tests one bit.
"""

import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import INFINITY
from attention_dispatch.kernels.portable.arguments import Sizes
from attention_dispatch.kernels.portable.block_info import Place
from attention_dispatch.kernels.tiles.words import (
    EMPTY,
    KEYS,
    MASKED,
    ROWS,
    WORDS,
    is_masked,
    low_bits,
    slot_start,
)


@triton.jit
def _places(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, SIZE)[None, :]


@triton.jit
def _hide_unset(scores: tl.tensor, words: tl.tensor) -> tl.tensor:
    # Bits 1 and 2 of a place are the same all through a thread. Shifting by them first leaves constants.
    places = _places(scores.shape[1])
    return tl.where((words >> (places & 6)) & (1 << (places & 25)) != 0, scores, -INFINITY)


@triton.jit
def _words_between(first: tl.tensor, last: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    starts = _places(SIZE) & -32
    return low_bits(last + 1 - starts) & ~low_bits(first - starts)


@triton.jit
def _cut_by_band(sizes: Sizes, place: Place, CONFIG: tl.constexpr) -> tl.tensor:
    """Keys past the length count. Rows past it are never stored, and weigh nothing in backward."""
    last_key = place.first_key + (CONFIG.keys - 1)
    crosses_upper = last_key > tl.minimum(place.first_row + sizes.upper, sizes.k_len - 1)
    return crosses_upper | (place.first_key < place.first_row + (CONFIG.rows - 1) + sizes.lower)


@triton.jit
def _first_word(bits: tl.tensor, state: tl.tensor, place: Place) -> tl.tensor:
    return bits + slot_start(state) + (place.first_row % ROWS * WORDS + place.first_key % KEYS // 32)


@triton.jit
def _load_words(
    addresses: tl.tensor, present: tl.tensor, otherwise: tl.tensor, keys: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """The word that holds each of `keys`, counted from the block's first."""
    words = tl.load(addresses, present, other=otherwise)
    for index in tl.static_range(1, COUNT):
        words = tl.where(keys >> 5 == index, tl.load(addresses + index, present, other=otherwise), words)
    return words


@triton.jit
def hide(
    scores: tl.tensor, bits: tl.tensor | None, sizes: Sizes, place: Place, CONFIG: tl.constexpr
) -> tl.tensor:
    """For a block held rows by keys."""
    cut = _cut_by_band(sizes, place, CONFIG)
    if bits is not None:
        cut |= (place.top_state | place.bottom_state) & MASKED != 0  # EMPTY has every bit set.
    if cut:
        last = tl.minimum(place.rows + sizes.upper, sizes.k_len - 1) - place.first_key
        words = _words_between(place.rows + sizes.lower - place.first_key, last, CONFIG.keys)
        if bits is not None:
            rows = tl.arange(0, CONFIG.rows)[:, None]
            states = tl.where(rows < ROWS, place.top_state, place.bottom_state)
            addresses = _first_word(bits, states, place) + rows % ROWS * WORDS
            all_or_none = tl.where(states == EMPTY, 0, -1)
            own = _load_words(
                addresses, is_masked(states), all_or_none, _places(CONFIG.keys), CONFIG.keys // 32
            )
            words &= own >> (place.first_key % 32) if CONFIG.keys < 32 else own
        scores = _hide_unset(scores, words)
    return scores


@triton.jit
def hide_transposed(
    scores: tl.tensor, bits: tl.tensor | None, sizes: Sizes, place: Place, CONFIG: tl.constexpr
) -> tl.tensor:
    """For a block held keys by rows, within one tile that is not EMPTY."""
    if bits is not None:  # noqa: SIM102 - the first test is made when compiling.
        if is_masked(place.top_state):
            keys = tl.arange(0, CONFIG.keys)[:, None]
            addresses = _first_word(bits, place.top_state, place)
            if CONFIG.bits_by_row:
                addresses += _places(CONFIG.rows) * WORDS
            words = _load_words(addresses, None, None, keys, CONFIG.keys // 32)
            if CONFIG.keys < 32:  # The block may start in the middle of its word.
                keys += place.first_key
            scores = tl.where(words & (1 << (keys & 31)) != 0, scores, -INFINITY)
    if _cut_by_band(sizes, place, CONFIG):
        last = tl.where(place.keys < sizes.k_len, place.keys - sizes.lower - place.first_row, -1)
        scores = _hide_unset(
            scores, _words_between(place.keys - sizes.upper - place.first_row, last, CONFIG.rows)
        )
    return scores
