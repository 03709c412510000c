"""Finds the keys that some query sees, so that hidden ones set no quantisation scale."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.tiles.lists import live_states
from attention_dispatch.kernels.tiles.storage import KeyTiles, derived_from
from attention_dispatch.kernels.tiles.words import (
    EMPTY,
    KEYS,
    ROWS,
    WORDS,
    is_masked,
    low_bits,
    slot_start,
    word_offsets,
)


def visible_keys(problem: Problem) -> torch.Tensor | None:
    """Bool (batch or 1, kv_heads or 1, k_len) with a last stride of 1; the band counts too.

    None without tiles.
    """
    tiles = problem.tiles
    if tiles is None:
        return None
    q_len, (_, kv_heads, k_len, _) = problem.query.shape[2], problem.key.shape
    lower, upper = problem.band.bounds(q_len, k_len)
    if isinstance(tiles, KeyTiles) and lower <= min(upper, 0) and q_len + upper >= k_len:
        return tiles.keys.narrow(1, 0, 1).select(2, 0)
    kept = derived_from(tiles)
    name = problem.band, kv_heads
    if kept is not None and name in kept:
        return kept[name]

    batch, heads, state_rows, k_tiles = tiles.states.shape
    kv_heads = min(kv_heads, heads)
    visible = tiles.states.new_empty((batch, kv_heads, k_len), dtype=torch.bool)
    sizes = heads // kv_heads, state_rows, q_len, k_len, lower, upper
    step = 16 if visible.is_cuda else 2  # The interpreter reduces one element at a time.
    launch(_find, (batch * kv_heads * k_tiles,), *tiles, visible, *sizes, STEP=step, num_warps=8)
    if kept is not None:
        kept[name] = visible
    return visible


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _find(
    states: tl.tensor,
    bits: tl.tensor,
    visible: tl.tensor,
    group: tl.int32,
    state_rows: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    lower: tl.int32,
    upper: tl.int32,
    STEP: tl.constexpr,
) -> None:
    k_tiles = tl.cdiv(k_len, KEYS)
    plane, key_tile = (tl.program_id(0) // k_tiles).to(tl.int64), tl.program_id(0) % k_tiles
    if (state_rows == 1) & (q_len > ROWS):
        # A key mask: one row that reaches as far as all of them stands for them.
        upper = tl.where(lower <= upper, upper + q_len - 1, upper)
        q_len = tl.minimum(q_len, 1)
    first_keys = key_tile * KEYS + 32 * tl.arange(0, WORDS)[None, None, :]
    seen = tl.zeros((STEP, ROWS, WORDS), tl.int32)
    for head in range(group):
        own = states + (plane * group + head) * state_rows * k_tiles
        for start in range(0, state_rows, STEP):
            row_tiles = start + tl.arange(0, STEP)[:, None, None]
            state = live_states(own, row_tiles, key_tile, state_rows, q_len, k_len, lower, upper)
            words = tl.load(bits + slot_start(state) + word_offsets()[None], mask=is_masked(state), other=-1)
            rows = row_tiles * ROWS + tl.arange(0, ROWS)[None, :, None]
            in_band = low_bits(rows + upper + 1 - first_keys) & ~low_bits(rows + lower - first_keys)
            seen |= tl.where((state != EMPTY) & (rows < q_len), words & in_band, 0)
    found = tl.reduce(tl.reduce(seen, 0, _either), 0, _either)
    bit = tl.arange(0, 32)[None, :]
    keys = key_tile * KEYS + 32 * tl.arange(0, WORDS)[:, None] + bit
    tl.store(visible + plane * k_len + keys, (found[:, None] >> bit & 1) != 0, mask=keys < k_len)
