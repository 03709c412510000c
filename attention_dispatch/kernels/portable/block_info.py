"""Which block a program owns, and which blocks along the other side of the scores it visits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attention_dispatch.kernels import problem as contract
from attention_dispatch.kernels.portable.arguments import Scoring, Sizes
from attention_dispatch.kernels.portable.tiling import Tiling, blocks_in
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.tiles.lists import by_key, by_query, partial_then_whole
from attention_dispatch.kernels.views import View, locate, view

TILE_ROWS = tl.constexpr(contract.TILE_ROWS)
TILE_KEYS = tl.constexpr(contract.TILE_KEYS)
FULL = tl.constexpr(contract.FULL)


class Lists(NamedTuple):
    """`TileLists` as kernel arguments."""

    counts: View
    entries: View


class SplitLists(NamedTuple):
    """Those with `partial_counts`. Triton 3.6 can't pass on a tuple that has None beside tuples."""

    counts: View
    entries: View
    partial_counts: View


def key_lists(problem: Problem, tiling: Tiling) -> Lists | None:
    """The key tiles that each block of rows visits."""
    if problem.tiles is None:
        return None
    group = blocks_in(tiling.rows, contract.TILE_ROWS)
    lists = by_query(problem, group)
    return Lists(view(lists.counts), view(lists.entries))


def partial_and_whole_lists(problem: Problem) -> SplitLists:
    """For each tile of rows."""
    lists = partial_then_whole(problem, 1)
    assert lists.partial_counts is not None
    return SplitLists(view(lists.counts), view(lists.entries), view(lists.partial_counts))


def row_lists(problem: Problem) -> Lists | None:
    """The row tiles that each block of keys visits."""
    if problem.tiles is None:
        return None
    lists = by_key(problem)
    return Lists(view(lists.counts), view(lists.entries))


@triton.jit
def own_block(
    heads: tl.tensor, length: tl.tensor, SIZE: tl.constexpr, LAST_FIRST: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, head and first index. The grid is flat, as its other axes stop at 65,535."""
    blocks = tl.cdiv(length, SIZE)
    batch_head = tl.program_id(0) // blocks
    block = tl.program_id(0) % blocks
    if LAST_FIRST:  # Under a causal mask the last rows have the most work, which should not start last.
        block = blocks - 1 - block
    return batch_head // heads, batch_head % heads, block * SIZE


@triton.jit
def lengths_in_use(scoring: Scoring) -> tuple[tl.tensor, tl.tensor]:
    """Of queries and keys. Later ones are loaded as zeros, since a weight of zero would not hide a NaN."""
    q_used, k_used = scoring.sizes.q_len, scoring.sizes.k_len
    if scoring.ends is not None:
        q_used, k_used = tl.load(scoring.ends), tl.load(scoring.ends + 1)
    return q_used, k_used


class Walk(NamedTuple):
    """`origin` is the address of a tile list, or without one the index at which the band begins.

    A loop that may have no steps goes under a test for that. Otherwise ptxas can find a path on which the
    accumulator is set while a product is pending, and then makes every product on Hopper wait for the last.
    """

    steps: Any
    origin: Any


class Stop(NamedTuple):
    """A visited block's first index, and the tile states of its first and last 64 rows."""

    first: Any
    top_state: Any
    bottom_state: Any


@triton.jit
def band_walk(begin: tl.tensor, end: tl.tensor, SIZE: tl.constexpr) -> Walk:
    origin = tl.maximum(begin, 0) // SIZE * SIZE
    return Walk(tl.cdiv(tl.maximum(end - origin, 0), SIZE), origin)


@triton.jit
def _list_walk(
    lists: Lists, batch: tl.tensor, head: tl.tensor, block: tl.tensor, STEPS_PER_TILE: tl.constexpr
) -> Walk:
    tiles = tl.load(locate(lists.counts, batch, head, block))
    return Walk(tiles * STEPS_PER_TILE, locate(lists.entries, batch, head, block))


@triton.jit
def walk_keys(
    lists: Lists | None,
    sizes: Sizes,
    batch: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    CONFIG: tl.constexpr,
) -> Walk:
    if CONFIG.once:
        walk = Walk(tl.full((), 1, tl.int32), tl.zeros_like(first_row))
    elif lists is None:
        end = tl.minimum(first_row + CONFIG.rows + sizes.upper, sizes.k_len)
        walk = band_walk(first_row + sizes.lower, end, CONFIG.keys)
    else:
        block = first_row // (CONFIG.rows if CONFIG.rows > TILE_ROWS else TILE_ROWS)
        walk = _list_walk(lists, batch, head, block, TILE_KEYS // CONFIG.keys)
    return walk


@triton.jit
def walk_rows(
    lists: Lists | None,
    sizes: Sizes,
    batch: tl.tensor,
    head: tl.tensor,
    first_key: tl.tensor,
    CONFIG: tl.constexpr,
) -> Walk:
    if lists is None:
        end = tl.minimum(first_key + CONFIG.keys - sizes.lower, sizes.q_len)
        walk = band_walk(first_key - sizes.upper, end, CONFIG.rows)
    else:
        walk = _list_walk(lists, batch, head, first_key // TILE_KEYS, TILE_ROWS // CONFIG.rows)
    return walk


@triton.jit
def whole_stop(first: tl.tensor) -> Stop:
    """Where there are no tiles."""
    full = tl.full((), FULL, tl.int32)
    return Stop(first, full, full)


@triton.jit
def _stop(walk: Walk, step: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, STATES: tl.constexpr) -> Stop:
    if walk.origin.dtype.is_ptr():
        tile = step // (TILE // SIZE)
        entry = walk.origin + tile * (1 + STATES)
        index, top_state, bottom_state = 0, 0, 0
        if step < walk.steps:  # A masked load would be prefetched too, and waiting for it drains the others.
            index, top_state, bottom_state = tl.load(entry), tl.load(entry + 1), tl.load(entry + STATES)
        stop = Stop(index * TILE + (step * SIZE - tile * TILE), top_state, bottom_state)
    else:
        stop = whole_stop(walk.origin + step * SIZE)
    return stop


@triton.jit
def key_stop(walk: Walk, step: tl.tensor, CONFIG: tl.constexpr) -> Stop:
    """Loops call this a step ahead: Triton prefetches less when an address is loaded in the same step."""
    return _stop(walk, step, CONFIG.keys, TILE_KEYS, 2 if CONFIG.rows > TILE_ROWS else 1)


@triton.jit
def row_stop(walk: Walk, step: tl.tensor, CONFIG: tl.constexpr) -> Stop:
    return _stop(walk, step, CONFIG.rows, TILE_ROWS, 1)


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
