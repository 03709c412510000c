"""The forward's blocks of work: how they are dealt out, and how the producer tells consumers of one."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attention_dispatch.kernels import problem
from attention_dispatch.kernels.runtime.driver import multiprocessors
from attention_dispatch.kernels.runtime.signature import Int32

ROWS = gl.constexpr(problem.TILE_ROWS)
KEYS = gl.constexpr(problem.TILE_KEYS)
EMPTY = gl.constexpr(problem.EMPTY)
FULL = gl.constexpr(problem.FULL)

_MIN_SHARE = 4  # Tiles; a shorter split costs more in its prologue and combine than it saves.


def most_programs(call: problem.Problem) -> int:
    """Of a persistent kernel: one to a multiprocessor, but for the margin."""
    return max(multiprocessors(call.query.device) - call.sm_margin, 1)


class Split(NamedTuple):
    """The first `whole` items run whole. The key tiles of the rest are dealt out evenly, `share` to each."""

    programs: int
    whole: int
    share: int
    slots: int


def split_last_wave(items: int, k_tiles: int, programs: int, min_saving: int, max_slots: int) -> Split:
    """Spreads the last, partly filled wave over every multiprocessor, if that saves `min_saving` tiles."""
    tail = items % programs
    share = max(-(-tail * k_tiles // programs), _MIN_SHARE)
    sharers = -(-tail * k_tiles // share)
    if tail == 0 or k_tiles - share < min_saving or sharers + tail > max_slots:
        return Split(min(items, programs), items, 0, 0)
    return Split(programs if items > tail else sharers, items - tail, share, sharers + tail)


class Shape(NamedTuple):
    heads: gl.tensor
    group: gl.tensor  # Query heads to a key head.
    q_len: gl.tensor
    k_len: gl.tensor
    lower: gl.tensor
    upper: gl.tensor


class Lists(NamedTuple):
    """`TileLists` and bits. Strides count whole lists, and are 0 where the mask broadcasts."""

    counts: gl.tensor
    entries: gl.tensor
    bits: gl.tensor
    batch_stride: Int32
    head_stride: Int32
    block_stride: Int32
    capacity: Int32


def lists_of(lists: problem.TileLists, bits: torch.Tensor) -> Lists:
    batch, heads, blocks, capacity, _ = lists.entries.shape
    strides = heads * blocks * (batch > 1), blocks * (heads > 1), int(blocks > 1)
    return Lists(lists.counts, lists.entries, bits, *strides, capacity)


class Order(NamedTuple):
    """With a `counter`, programs draw items from it; `section` heads at a time, so that keys stay in L2."""

    counter: gl.tensor
    section: Int32
    whole: Int32
    share: Int32


class Work(NamedTuple):
    """A block of queries and positions `begin` to `end` of its list. `slot` is -1 unless it is a split.

    In a list with `partial_counts`, the partial tiles are those before `begin`.
    """

    batch: gl.tensor
    head: gl.tensor
    row: gl.tensor
    begin: gl.tensor
    end: gl.tensor
    slot: gl.tensor
    flat_kv_head: gl.tensor
    list_index: gl.tensor


class Queries(NamedTuple):
    """One block of queries in shared memory. Its `Work` travels on the same barriers, in `notes`."""

    buffers: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor
    notes: gl.shared_memory_descriptor


FIELDS = gl.constexpr(len(Work._fields))


@gluon.jit
def make_notes() -> gl.shared_memory_descriptor:
    # Two sets: the producer writes the next only when every consumer has begun this one.
    return gl.allocate_shared_memory(gl.int32, [2 * FIELDS, 1], mbarrier.MBarrierLayout())


@gluon.jit
def write_note(queries: Queries, turn: gl.tensor, work: Work) -> None:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for field in gl.static_range(FIELDS):
        queries.notes.index((turn & 1) * FIELDS + field).store(gl.full([1], 0, gl.int32, ONE) + work[field])


@gluon.jit
def _read_field(queries: Queries, turn: gl.tensor, FIELD: gl.constexpr) -> gl.tensor:
    ONE: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.max(queries.notes.index((turn & 1) * FIELDS + FIELD).load(ONE), 0)


@gluon.jit
def read_work(queries: Queries, turn: gl.tensor) -> Work:
    """Reading again after the main loop is cheaper than holding registers through it."""
    return Work(
        _read_field(queries, turn, 0),
        _read_field(queries, turn, 1),
        _read_field(queries, turn, 2),
        _read_field(queries, turn, 3),
        _read_field(queries, turn, 4),
        _read_field(queries, turn, 5),
        _read_field(queries, turn, 6),
        _read_field(queries, turn, 7),
    )


@gluon.jit
def await_work(queries: Queries, turn: gl.tensor) -> gl.tensor:
    """Waits for the next block of queries, and says whether there is one."""
    mbarrier.wait(queries.ready.index(0), turn & 1)
    return _read_field(queries, turn, 0) >= 0


@gluon.jit
def list_entry(
    lists: Lists, work: Work, position: gl.tensor, GROUP: gl.constexpr, GROUPS: gl.constexpr
) -> gl.tuple:
    """The key tile at a position and its state. Past the end it is an empty tile 0, so no list is empty."""
    if lists is None:
        return position, FULL
    else:
        at = lists.entries + (work.list_index.to(gl.int64) * lists.capacity + position) * (1 + GROUPS)
        listed = position < work.end
        return gl.load(at, mask=listed, other=0), gl.load(at + 1 + GROUP, mask=listed, other=EMPTY)
