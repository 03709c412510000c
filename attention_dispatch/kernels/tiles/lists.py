"""Lists the tiles that a mask and a band leave alive, for each block of queries or of keys."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.launch import launch
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, TileLists, TileMask
from attention_dispatch.kernels.tiles.storage import KeptTiles, count_tiles, derived_from
from attention_dispatch.kernels.tiles.words import EMPTY, KEYS, ROWS
from attention_dispatch.masks.band import OPEN, Band

_KEPT_LISTS = 16  # A mask meets a few bands and groups; more means a band that moves on every call.


def by_query(tiles: TileMask, band: Band, q_len: int, k_len: int, group: int) -> TileLists:
    """For each `group` row tiles, the key tiles to visit. A key mask with no band has one list for all."""
    return _lists(tiles, band, q_len, k_len, group, False)


def by_key(tiles: TileMask, band: Band, q_len: int, k_len: int) -> TileLists:
    """For each key tile, the row tiles to visit."""
    return _lists(tiles, band, q_len, k_len, 1, True)


def _lists(tiles: TileMask, band: Band, q_len: int, k_len: int, group: int, keyed: bool) -> TileLists:
    kept = derived_from(tiles)
    name = band, group, keyed
    if kept is not None and name in kept:
        return kept[name]

    states = tiles.states
    batch, heads, state_rows, _ = states.shape
    q_tiles, k_tiles = count_tiles(q_len, k_len)
    lower, upper = band.bounds(q_len, k_len)
    if keyed:
        blocks, capacity = k_tiles, min(q_tiles, max(upper - lower + TILE_KEYS, 0) // TILE_ROWS + 2)
    else:
        blocks = 1 if state_rows == 1 and band == OPEN else -(-q_tiles // group)
        capacity = min(k_tiles, max(upper - lower + group * TILE_ROWS, 0) // TILE_KEYS + 2)
    counts = torch.empty((batch, heads, blocks), dtype=torch.int32, device=states.device)

    def fill(capacity: int) -> torch.Tensor:
        shape = batch, heads, blocks, capacity, 1 + group
        entries = torch.empty(shape, dtype=torch.int32, device=states.device)
        sizes = blocks, capacity, state_rows, q_len, k_len, lower, upper
        grid = (batch * heads * blocks,)
        launch(_list, grid, states, counts, entries, *sizes, GROUP=group, BY_KEY=keyed, num_warps=1)
        return entries

    if kept is None:
        return TileLists(counts, fill(capacity))
    assert isinstance(tiles, KeptTiles)
    if counts.numel() * capacity * (1 + group) * 4 > tiles.budget:
        fill(1)  # Count first, so that memory follows the live tiles.
        capacity = max(int(counts.max()), 1)
    if len(kept) >= _KEPT_LISTS:
        kept.clear()
    lists = kept[name] = TileLists(counts, fill(capacity))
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
    """These tiles' states in one plane of `states`; EMPTY outside the lengths and the band."""
    row, key = row_tiles * ROWS, key_tiles * KEYS
    last_row, last_key = tl.minimum(row + ROWS, q_len) - 1, tl.minimum(key + KEYS, k_len) - 1
    in_band = tl.maximum(key - last_row, lower) <= tl.minimum(last_key - row, upper)
    offsets = tl.where(state_rows == 1, 0, row_tiles) * tl.cdiv(k_len, KEYS) + key_tiles
    return tl.load(states + offsets, mask=in_band & (row < q_len) & (key < k_len), other=EMPTY)


@triton.jit(do_not_specialize=["blocks", "capacity", "state_rows", "q_len", "k_len", "lower", "upper"])
def _list(
    states: tl.tensor,
    counts: tl.tensor,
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
    states += (program // blocks).to(tl.int64) * state_rows * k_tiles
    entries += program.to(tl.int64) * capacity * (1 + GROUP)
    members = tl.arange(0, 1 if GROUP == 1 else 2 if GROUP == 2 else 4)[None, :]
    count = 0
    for start in range(0, tl.cdiv(q_len, ROWS) if BY_KEY else k_tiles, STEP):
        index = start + tl.arange(0, STEP)
        if BY_KEY:
            row_tiles, key_tiles = index[:, None], block + members
        else:
            row_tiles, key_tiles = block * GROUP + tl.minimum(members, GROUP - 1), index[:, None]
        state = live_states(states, row_tiles, key_tiles, state_rows, q_len, k_len, lower, upper)
        alive = (tl.max(state, 1) != EMPTY).to(tl.int32)
        place = count + tl.cumsum(alive, 0) - 1
        wanted = (alive != 0) & (place < capacity)
        entry = entries + place * (1 + GROUP)
        tl.store(entry, index, mask=wanted)
        tl.store(entry[:, None] + 1 + members, state, mask=wanted[:, None] & (members < GROUP))
        count += tl.sum(alive, 0)
    tl.store(counts + program, count)
