"""The tiles of a structured mask and a dense one together."""

import triton
import triton.language as tl

from attention_dispatch.kernels.problem import TileMask
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.tiles.storage import empty_bits
from attention_dispatch.kernels.tiles.words import (
    BIASED,
    EMPTY,
    MASKED,
    SLOT_SHIFT,
    is_masked,
    slot_start,
    word_offsets,
)


def intersect(structure: TileMask, dense: TileMask) -> TileMask:
    """Slots follow those of the two, so a key mask adds little to a structure's. Only `dense` is BIASED."""
    own_batch, own_heads, q_tiles, k_tiles = structure.states.shape
    batch, heads = max(own_batch, dense.states.shape[0]), max(own_heads, dense.states.shape[1])
    states = dense.states.new_empty((batch, heads, q_tiles, k_tiles))
    dense_slots, own_slots = dense.bits.shape[0], structure.bits.shape[0]
    bits = empty_bits(dense_slots + own_slots * (batch // own_batch) * (heads // own_heads), states)
    launch(
        _intersect,
        (states.numel(),),
        *(*structure, *dense, states, bits, own_batch, own_heads, own_slots, *dense.states.shape[:3]),
        *(dense_slots, heads, q_tiles, k_tiles),
        num_warps=1,
    )
    return TileMask(states, bits)


@triton.jit
def _intersect(
    own_states: tl.tensor,
    own_bits: tl.tensor,
    dense_states: tl.tensor,
    dense_bits: tl.tensor,
    states: tl.tensor,
    bits: tl.tensor,
    own_batch: tl.int32,
    own_heads: tl.int32,
    own_slots: tl.int32,
    dense_batch: tl.int32,
    dense_heads: tl.int32,
    dense_rows: tl.int32,
    dense_slots: tl.int32,
    heads: tl.int32,
    q_tiles: tl.int32,
    k_tiles: tl.int32,
) -> None:
    tile = tl.program_id(0)
    strip, key = tile // k_tiles, tile % k_tiles
    b, h, row = strip // q_tiles // heads, strip // q_tiles % heads, strip % q_tiles
    # Each size is 1 or the whole, so a remainder broadcasts.
    own = tl.load(own_states + ((b % own_batch * own_heads + h % own_heads) * q_tiles + row) * k_tiles + key)
    dense_strip = (b % dense_batch * dense_heads + h % dense_heads) * dense_rows + row % dense_rows
    dense = tl.load(dense_states + dense_strip * k_tiles + key)

    state = tl.where(own == EMPTY, EMPTY, dense)
    if (state != EMPTY) & (is_masked(own) | is_masked(dense)):
        words = tl.load(own_bits + slot_start(own) + word_offsets(), mask=is_masked(own), other=-1)
        words &= tl.load(dense_bits + slot_start(dense) + word_offsets(), mask=is_masked(dense), other=-1)
        if is_masked(own):  # Otherwise all the tiles that share the dense slot write the same bits to it.
            repeat = b // own_batch * (heads // own_heads) + h // own_heads
            slot = dense_slots + repeat * own_slots + (own >> SLOT_SHIFT)
            state = (slot << SLOT_SHIFT) + MASKED + (dense & BIASED)
        tl.store(bits + slot_start(state) + word_offsets(), words)
        state = tl.where(tl.max((words != 0).to(tl.int32)) != 0, state, EMPTY)
    tl.store(states + tile, state)
