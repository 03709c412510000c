"""What the backward's kernels and warps agree on: sizes, the order of work, and shared memory.

An item of work is one tile of keys of one lane, a (batch, key head) pair. A step is one tile of rows of one
query head against those keys. Two consumer warpgroups take half of the keys each.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attention_dispatch.kernels import problem
from attention_dispatch.kernels.runtime.signature import Int32

ROWS = gl.constexpr(problem.TILE_ROWS)
KEYS = gl.constexpr(problem.TILE_KEYS)
HALF = gl.constexpr(problem.TILE_KEYS // 2)
SUM_COLUMNS = gl.constexpr(32)  # The float32 sums are a matrix of 128-byte rows, for TMA.
SPILL_TILES = gl.constexpr(4)  # A shared item sums two halves of dK, then two of dV.

# Hardware barriers, after the five that Triton takes.
ITEM_FREE = gl.constexpr(5)
STEP_FREE = gl.constexpr(8)  # One for each stage.
HALF_READY = gl.constexpr(12)  # Two for each warpgroup: one for each tile of the exchange.


class Shape(NamedTuple):
    kv_heads: Int32
    group: Int32
    q_len: Int32
    k_len: Int32
    lower: Int32
    upper: Int32


class Order(NamedTuple):
    """Lanes run in sections of `section` (the last takes the rest), and a section key tile by key tile.

    The first `whole` items go to one program each. The other `shared` are cut into `shares` equal runs.
    """

    lanes: Int32
    section: Int32
    whole: Int32
    shared: Int32
    shares: Int32


class Item(NamedTuple):
    """The keys and values in hand, and two notes on them. `steps` is -1 when no work is left."""

    key: gl.shared_memory_descriptor
    value: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor  # (steps, first key, -, -) and (batch, key head, spill slot or < 0, -)
    ready: gl.shared_memory_descriptor


class Steps(NamedTuple):
    """A pipeline of steps."""

    query: gl.shared_memory_descriptor
    grad_out: gl.shared_memory_descriptor
    starts: gl.shared_memory_descriptor  # Each row's `replay_start`, then its -delta.
    notes: gl.shared_memory_descriptor  # (first row, tile state, place among the sums, head * 2 + on an edge)
    ready: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor  # None where consumers load it themselves.


class Exchange(NamedTuple):
    """Two tiles of score gradients, of which each warpgroup writes half and reads all, and room for dQ."""

    grad_scores: gl.shared_memory_descriptor
    grad_query: gl.shared_memory_descriptor


@triton.jit
def locate(item: gl.tensor, k_tiles: gl.tensor, lanes: gl.tensor, section: gl.tensor) -> gl.tuple:
    """An item's lane and key tile, and its rank within its section."""
    last = lanes // section * section - section
    first = tl.minimum(item // (section * k_tiles) * section, last)
    width, rank = tl.where(first == last, lanes - last, section), item - first * k_tiles
    return first + rank % width, rank // width, rank


@gluon.jit
def is_on_edge(shape: Shape, row: gl.tensor, key: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """1 if the band or the keys' end cuts through this tile of rows by `KEYS` keys, and else 0."""
    last_key = key + KEYS - 1
    cut = (key - (row + ROWS - 1) < shape.lower) | (last_key - row > shape.upper)
    return (cut | (last_key >= shape.k_len)).to(gl.int32)


@gluon.jit
def write_note(
    note: gl.shared_memory_descriptor, a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor
) -> None:
    at = gl.arange(0, 4, gl.BlockedLayout([4], [32], [1], [0]))
    note.store(gl.where(at == 0, a, gl.where(at == 1, b, gl.where(at == 2, c, d))))


@gluon.jit
def read_note(note: gl.shared_memory_descriptor) -> gl.tuple:
    even, odd = gl.split(note.load(gl.BlockedLayout([4], [32], [4], [0])).reshape([2, 2]))
    a, c = gl.split(even.reshape([1, 2]))
    b, d = gl.split(odd.reshape([1, 2]))
    return gl.sum(a, 0), gl.sum(b, 0), gl.sum(c, 0), gl.sum(d, 0)


@gluon.jit
def advance(steps: Steps, stage: gl.tensor, phase: gl.tensor) -> gl.tuple:
    wraps = stage == steps.ready.shape[0] - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def meet(barrier: gl.tensor, threads: gl.tensor, wanted: gl.tensor) -> None:
    code: gl.constexpr = "@$3 bar.sync $1, $2; // $0"
    gl.inline_asm_elementwise(code, "=r,r,r,b", [barrier, threads, wanted], gl.int32, False, 1)


@gluon.jit
def arrive(barrier: gl.tensor, threads: gl.tensor, wanted: gl.tensor) -> None:
    code: gl.constexpr = "@$3 bar.arrive $1, $2; // $0"
    gl.inline_asm_elementwise(code, "=r,r,r,b", [barrier, threads, wanted], gl.int32, False, 1)
