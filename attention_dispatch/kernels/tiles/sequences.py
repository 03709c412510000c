"""Finds the keys that each query of a `Sequences` mask sees, and their tiles, in one launch that never waits.

Both ends of a query's keys rise with the query, so the partial tiles lie along two staircases. On each, no
two tiles have the same sum of indices. That sum is a tile's slot, and memory for bits is linear in length.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attention_dispatch.kernels.problem import SequenceTiles
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.signature import Unaligned
from attention_dispatch.kernels.tiles.storage import count_tiles, empty_bits
from attention_dispatch.kernels.tiles.words import (
    EMPTY,
    FULL,
    KEYS,
    ROWS,
    WORDS,
    inside_words,
    is_masked,
    low_bits,
    slot_start,
    state_of,
    word_offsets,
)
from attention_dispatch.kernels.tiles.words import SLOT_SHIFT as SHIFT
from attention_dispatch.masks.varlen import Sequences

_OPEN = 2**30  # Wider than any sequence, and safe to add to an int32 index.


class Geometry(NamedTuple):
    """A mask's numbers, as the kernel takes them. Unless it is `tiled`, only the decoding kernel can run."""

    batch: int
    k_len: int
    left: int
    right: int
    bottom_right: bool
    tiled: bool

    @staticmethod
    def of(mask: Sequences, k_len: int, tiled: bool) -> "Geometry":
        left, right = [_OPEN if side is None else min(side, _OPEN) for side in (mask.left, mask.right)]
        return Geometry(mask.batch, k_len, left, right, mask.bottom_right, tiled)


def allocate(geometry: Geometry, query: Tensor, has_slopes: bool) -> SequenceTiles:
    batch, (_, heads, q_len, _) = geometry.batch, query.shape
    states = bits = spans = slopes = None
    if geometry.tiled:
        q_tiles, k_tiles = count_tiles(q_len, geometry.k_len)
        states = query.new_empty((batch, 1, q_tiles, k_tiles), dtype=torch.int32)
        bits = empty_bits(batch * 2 * (q_tiles + k_tiles), query)
    if has_slopes or not geometry.tiled:
        spans = query.new_empty((batch, 3, q_len), dtype=torch.int32)
    if has_slopes:
        slopes = query.new_empty((batch, heads, q_len), dtype=torch.float32)
    return SequenceTiles(states, bits, spans, slopes)


def from_sequences(geometry: Geometry, query: Tensor, slopes: Tensor | None, *vectors: Any) -> SequenceTiles:
    """`vectors` are the mask's, on the query's device."""
    (batch, k_len, left, right, bottom_right, _), (_, heads, q_len, _) = geometry, query.shape
    found = allocate(geometry, query, slopes is not None)
    count = batch if vectors[0] is None else vectors[0].shape[0] - 1
    slope_stride = heads if slopes is not None and len(slopes.shape) == 2 else 0
    launch(
        _locate,
        (batch * count_tiles(q_len, k_len)[0],),
        *(*vectors, slopes, *found),
        *(count, slope_stride, heads, q_len, k_len, left, right, int(bottom_right)),
        num_warps=1,
    )
    return found


@triton.jit
def _sequences_of(offsets: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """For each row, the first sequence to end after it, or else the last. Zeros may pad the offsets."""
    STEP: tl.constexpr = 256
    top, bottom = tl.min(rows), tl.max(rows)
    firsts, lasts = tl.zeros((STEP,), tl.int32) + count - 1, tl.zeros((STEP,), tl.int32) + count - 1
    for start in range(0, count, STEP):
        candidates = start + tl.arange(0, STEP)
        ends = tl.load(offsets + 1 + candidates, candidates < count, 0)
        firsts = tl.where(ends > top, tl.minimum(firsts, candidates), firsts)
        lasts = tl.where(ends > bottom, tl.minimum(lasts, candidates), lasts)
    first, last = tl.min(firsts), tl.min(lasts)
    index = tl.zeros_like(rows) + last
    for earlier in range(first, last):
        index = tl.where(tl.load(offsets + 1 + earlier) > rows, tl.minimum(index, earlier), index)
    return index


@triton.jit
def _end_of(offsets: tl.tensor | None, count: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Of the last sequence. Zeros may pad the offsets."""
    STEP: tl.constexpr = 256
    if offsets is not None:
        ends = tl.zeros((STEP,), tl.int32)
        for start in range(0, count, STEP):
            candidates = start + tl.arange(0, STEP)
            ends = tl.maximum(ends, tl.load(offsets + 1 + candidates, candidates < count, 0))
        length = tl.minimum(tl.max(ends), length)
    return length


@triton.jit
def _sort_tiles(
    states: tl.tensor,
    bits: tl.tensor,
    first_slot: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    k_len: tl.tensor,
) -> None:
    """Those of one row tile, whose rows see the keys from `first` to before `end`."""
    STEP: tl.constexpr = 256
    k_tiles, sees = tl.cdiv(k_len, KEYS), first < end
    live, live_end = (
        tl.min(tl.where(sees, first, k_len)) // KEYS,
        tl.cdiv(tl.max(tl.where(sees, end, 0)), KEYS),
    )
    live_end = tl.maximum(live_end, live)
    whole = tl.minimum(tl.maximum(tl.cdiv(tl.max(first), KEYS), live), live_end)
    whole_end = tl.minimum(tl.maximum(tl.min(end) // KEYS, whole), live_end)
    for start in range(0, k_tiles, STEP):
        tiles = start + tl.arange(0, STEP)
        is_whole, is_dead = (tiles >= whole) & (tiles < whole_end), (tiles < live) | (tiles >= live_end)
        tl.store(states + tiles, tl.where(is_whole, FULL, EMPTY), (is_whole | is_dead) & (tiles < k_tiles))
    for step in range(live, live_end - (whole_end - whole)):
        upper = (step >= whole).to(tl.int32)
        tile = step + upper * (whole_end - whole)
        starts = tile * KEYS + 32 * tl.arange(0, WORDS)[None, :]
        words = low_bits(end[:, None] - starts) & ~low_bits(first[:, None] - starts)
        state = state_of(words, inside_words(ROWS, k_len - tile * KEYS), 0)
        if is_masked(state):
            state += (first_slot + 2 * tile + upper) << SHIFT
            tl.store(bits + slot_start(state) + word_offsets(), words)
        tl.store(states + tile, state)


@triton.jit
def _locate(
    offsets: "Unaligned",
    key_offsets: "Unaligned",
    lengths: "Unaligned",
    key_lengths: "Unaligned",
    key_starts: "Unaligned",
    slopes: "Unaligned",
    states: tl.tensor | None,
    bits: tl.tensor | None,
    spans: tl.tensor | None,
    row_slopes: tl.tensor | None,
    count: tl.int32,
    slope_stride: tl.int32,
    heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    left: tl.int32,
    right: tl.int32,
    bottom_right: tl.int32,
) -> None:
    """A program for each row tile, as `Sequences.span`. Whatever the vectors hold, it stays in bounds."""
    q_tiles, k_tiles = tl.cdiv(q_len, ROWS), tl.cdiv(k_len, KEYS)
    batch, row_tile = tl.program_id(0) // q_tiles, tl.program_id(0) % q_tiles
    own_rows = row_tile * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(own_rows, q_len - 1)
    if offsets is None:
        start = tl.zeros_like(rows)
        index, stop, key_start, key_stop = start + batch, start + q_len, start, start + k_len
    else:
        index = _sequences_of(offsets, count, rows)
        start, stop = tl.load(offsets + index), tl.load(offsets + index + 1)
        key_start = tl.minimum(tl.maximum(tl.load(key_offsets + index), 0), k_len)
        key_stop = tl.minimum(tl.maximum(tl.load(key_offsets + index + 1), key_start), k_len)
    if lengths is not None:
        stop = start + tl.minimum(stop - start, tl.load(lengths + index))
    if key_lengths is not None:
        key_stop = key_start + tl.minimum(key_stop - key_start, tl.maximum(tl.load(key_lengths + index), 0))
    if key_starts is not None:
        key_start += tl.minimum(key_stop - key_start, tl.maximum(tl.load(key_starts + index), 0))

    diagonal = rows + tl.where(bottom_right != 0, key_stop - stop, key_start - start)
    first = tl.minimum(tl.maximum(diagonal - left, key_start), key_stop)
    end = tl.minimum(tl.maximum(diagonal + right + 1, first), key_stop)
    # A row outside its sequence sees no key, at a place that keeps both ends rising.
    outside, place = (rows < start) | (rows >= stop), tl.where(rows < start, 0, key_stop)
    place = tl.where((rows >= stop) & (stop <= start) & (index == count - 1), k_len, place)
    first, end = tl.where(outside, place, first), tl.where(outside, place, end)

    if spans is not None:
        own = spans + batch.to(tl.int64) * 3 * q_len + own_rows
        tl.store(own, first, own_rows < q_len)
        tl.store(own + q_len, end, own_rows < q_len)
        tl.store(own + q_len + q_len, diagonal, own_rows < q_len)
    if row_slopes is not None:
        for head in range(heads):
            slope = tl.load(slopes + index * slope_stride + head)
            tl.store(
                row_slopes + (batch * heads + head).to(tl.int64) * q_len + own_rows, slope, own_rows < q_len
            )
    if states is not None and bits is not None:
        if tl.program_id(0) == 0:  # See `SequenceTiles`.
            tl.store(bits, _end_of(offsets, count, q_len))
            tl.store(bits + 1, _end_of(key_offsets, count, k_len))
        first_slot = 1 + 2 * (batch * (q_tiles + k_tiles) + row_tile)
        _sort_tiles(states + tl.program_id(0).to(tl.int64) * k_tiles, bits, first_slot, first, end, k_len)
