"""Lists the tiles that a mask and a band leave alive, for each block of queries or of keys."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, Problem, TileLists
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.tiles.storage import KeptTiles, count_tiles, derived_from
from attention_dispatch.kernels.tiles.words import EMPTY, FULL, KEYS, MASKED, ROWS

_KEPT_LISTS = 16  # A mask meets a few bands and groups; more means a band that moves on every call.


def by_query(problem: Problem, group: int) -> TileLists:
    """For each `group` row tiles, the key tiles to visit. A key mask with no band has one list for all."""
    return _lists(problem, group, keyed=False, split=False)


def partial_then_whole(problem: Problem, group: int) -> TileLists:
    """`by_query`, with `partial_counts`."""
    return _lists(problem, group, keyed=False, split=True)


def by_key(problem: Problem) -> TileLists:
    """For each key tile, the row tiles to visit."""
    return _lists(problem, 1, keyed=True, split=False)


def _lists(problem: Problem, group: int, keyed: bool, split: bool) -> TileLists:
    tiles, band, q_len, k_len = problem.tiles, problem.band, problem.query.shape[2], problem.key.shape[2]
    kept = None if tiles is None else derived_from(tiles)
    name = band, group, keyed, split
    if kept is not None and name in kept:
        return kept[name]

    states = None if tiles is None else tiles.states
    batch, heads, state_rows = (1, 1, 1) if states is None else states.shape[:3]
    q_tiles, k_tiles = count_tiles(q_len, k_len)
    lower, upper = band.bounds(q_len, k_len)
    if keyed:
        blocks, capacity = k_tiles, min(q_tiles, max(upper - lower + TILE_KEYS, 0) // TILE_ROWS + 2)
    else:
        blocks = 1 if state_rows == 1 and band.is_open else -(-q_tiles // group)
        capacity = min(k_tiles, max(upper - lower + group * TILE_ROWS, 0) // TILE_KEYS + 2)
    counts = (problem.query if states is None else states).new_empty(
        (batch, heads, blocks), dtype=torch.int32
    )
    partial_counts = counts.new_empty(counts.shape) if split else None
    if split and group > 1:  # A tile may be partial to one row tile, and whole to another.
        capacity *= 2

    def fill(capacity: int) -> torch.Tensor:
        shape = batch, heads, blocks, capacity, 1 + group
        entries = counts.new_empty(shape)
        sizes = blocks, capacity, state_rows, q_len, k_len, lower, upper
        grid = (batch * heads * blocks,)
        results = counts, partial_counts, entries
        launch(_list, grid, states, *results, *sizes, GROUP=group, BY_KEY=keyed, num_warps=1)
        return entries

    if kept is None:
        return TileLists(counts, fill(capacity), partial_counts)
    assert isinstance(tiles, KeptTiles)
    if counts.numel() * capacity * (1 + group) * 4 > tiles.budget:
        fill(1)  # Count first, so that memory follows the live tiles.
        capacity = max(int(counts.max()), 1)
    if len(kept) >= _KEPT_LISTS:
        kept.clear()
    lists = kept[name] = TileLists(counts, fill(capacity), partial_counts)
    return lists


@triton.jit
def live_states(
    states: tl.tensor,
    row_tiles: tl.tensor,
    key_tiles: tl.tensor,
    state_rows: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
) -> tl.tensor:
    """These tiles' states in a plane of `states`, or FULL without; EMPTY outside the lengths and band."""
    row, key = row_tiles * ROWS, key_tiles * KEYS
    last_row, last_key = tl.minimum(row + ROWS, q_len) - 1, tl.minimum(key + KEYS, k_len) - 1
    in_band = tl.maximum(key - last_row, lower) <= tl.minimum(last_key - row, upper)
    live = in_band & (row < q_len) & (key < k_len)
    if states is None:
        state = tl.where(live, FULL, EMPTY)
    else:
        offsets = tl.where(state_rows == 1, 0, row_tiles) * tl.cdiv(k_len, KEYS) + key_tiles
        state = tl.load(states + offsets, mask=live, other=EMPTY)
    return state


@triton.jit
def _is_partial(
    state: tl.tensor,
    row: tl.tensor,
    key: tl.tensor,
    q_len: tl.tensor,
    k_len: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
) -> tl.tensor:
    last_row, last_key = tl.minimum(row + ROWS, q_len) - 1, tl.minimum(key + KEYS, k_len) - 1
    return (state & MASKED != 0) | (key - last_row < lower) | (last_key - row > upper)


@triton.jit
def _list(
    states: tl.tensor,
    counts: tl.tensor,
    partial_counts: tl.tensor,
    entries: tl.tensor,
    blocks: tl.int32,
    capacity: tl.int32,
    state_rows: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    lower: tl.int32,
    upper: tl.int32,
    GROUP: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> None:
    STEP: tl.constexpr = 128
    program = tl.program_id(0)
    block = program % blocks
    k_tiles = tl.cdiv(k_len, KEYS)
    if states is not None:
        states += (program // blocks).to(tl.int64) * state_rows * k_tiles
    entries += program.to(tl.int64) * capacity * (1 + GROUP)
    members = tl.arange(0, 1 if GROUP == 1 else 2 if GROUP == 2 else 4)[None, :]
    count = 0
    for run in tl.static_range(1 if partial_counts is None else 2):
        if run == 1:
            tl.store(partial_counts + program, count)
        for start in range(0, tl.cdiv(q_len, ROWS) if BY_KEY else k_tiles, STEP):
            index = start + tl.arange(0, STEP)
            if BY_KEY:
                row_tiles, key_tiles = index[:, None], block + members
            else:
                row_tiles, key_tiles = block * GROUP + tl.minimum(members, GROUP - 1), index[:, None]
            state = live_states(states, row_tiles, key_tiles, state_rows, q_len, k_len, lower, upper)
            if partial_counts is not None:
                partial = _is_partial(state, row_tiles * ROWS, key_tiles * KEYS, q_len, k_len, lower, upper)
                state = tl.where(partial if run == 0 else ~partial, state, EMPTY)
            alive = (tl.max(state, 1) != EMPTY).to(tl.int32)
            place = count + tl.cumsum(alive, 0) - 1
            wanted = (alive != 0) & (place < capacity)
            entry = entries + place * (1 + GROUP)
            tl.store(entry, index, mask=wanted)
            tl.store(entry[:, None] + 1 + members, state, mask=wanted[:, None] & (members < GROUP))
            count += tl.sum(alive, 0)
    tl.store(counts + program, count)
