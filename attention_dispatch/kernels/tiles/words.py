"""Device code for one tile's bits: packing them into words, and telling the tile's state from them."""

import triton
import triton.language as tl

from attention_dispatch.kernels import problem

ROWS = tl.constexpr(problem.TILE_ROWS)
KEYS = tl.constexpr(problem.TILE_KEYS)
WORDS = tl.constexpr(problem.TILE_KEYS // 32)
EMPTY = tl.constexpr(problem.EMPTY)
FULL = tl.constexpr(problem.FULL)
MASKED = tl.constexpr(problem.MASKED)
BIASED = tl.constexpr(problem.BIASED)
SLOT_SHIFT = tl.constexpr(problem.SLOT_SHIFT)


@triton.jit
def word_offsets() -> tl.tensor:
    """Where each (row, word) lies in a slot."""
    return tl.arange(0, ROWS)[:, None] * WORDS + tl.arange(0, WORDS)[None, :]


@triton.jit
def key_offsets() -> tl.tensor:
    """The key of each (1, word, bit)."""
    return tl.arange(0, WORDS)[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]


@triton.jit
def pack(keep: tl.tensor) -> tl.tensor:
    """Bool (ROWS, WORDS, 32) to int32 (ROWS, WORDS)."""
    return tl.sum(tl.where(keep, 1 << tl.arange(0, 32)[None, None, :], 0), 2)


@triton.jit
def low_bits(count: tl.tensor) -> tl.tensor:
    """A word with its lowest `count` bits set, for any `count`."""
    return tl.where(count >= 32, -1, ~(-1 << tl.minimum(tl.maximum(count, 0), 31)))


@triton.jit
def inside_words(rows_left: tl.tensor, keys_left: tl.tensor) -> tl.tensor:
    """The bits of a tile that lie within the lengths."""
    keys = low_bits(keys_left - 32 * tl.arange(0, WORDS)[None, :])
    return tl.where(tl.arange(0, ROWS)[:, None] < rows_left, keys, 0)


@triton.jit
def state_of(words: tl.tensor, inside: tl.tensor, biased: tl.tensor) -> tl.tensor:
    """A state without its slot. `biased` has the bits whose bias is not zero."""
    seen = words & inside
    # Three counts of at most 256 words share one reduction.
    votes = tl.where(seen != 0, 1, 0) + tl.where(seen != inside, 1 << 10, 0)
    counts = tl.sum(tl.sum(votes + tl.where((seen & biased) != 0, 1 << 20, 0), 1), 0)
    flags = tl.where((counts >> 10 & 1023) != 0, MASKED, FULL) + tl.where(counts >> 20 != 0, BIASED, 0)
    return tl.where((counts & 1023) != 0, flags, EMPTY)


@triton.jit
def is_masked(state: tl.tensor) -> tl.tensor:
    return (state != EMPTY) & ((state & MASKED) != 0)


@triton.jit
def is_biased(state: tl.tensor) -> tl.tensor:
    return (state != EMPTY) & (state & BIASED != 0)


@triton.jit
def slot_start(state: tl.tensor) -> tl.tensor:
    """int64: the bits of a long mask pass 2**31 words."""
    return (state >> SLOT_SHIFT).to(tl.int64) * (ROWS * WORDS)


@triton.jit
def store_tile(
    words: tl.tensor,
    state: tl.tensor,
    tile: tl.tensor,
    states: tl.tensor,
    bits: tl.tensor,
    counter: tl.tensor,
    slots: tl.tensor,
) -> None:
    """Writes a tile's state, and its bits if it needs them: in its own slot, or the counter's next."""
    if is_masked(state):
        slot = tile if counter is None else tl.atomic_add(counter, 1, sem="relaxed")
        state += slot << SLOT_SHIFT
        tl.store(bits + slot_start(state) + word_offsets(), words, mask=slot < slots)
    tl.store(states + tile, state)
