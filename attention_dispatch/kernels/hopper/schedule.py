"""Which block of queries each multiprocessor takes next, and the producer warp that loads its tiles."""

import functools
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attention_dispatch.kernels import problem
from attention_dispatch.kernels.hopper.pipeline import Ring, fill, fill_both

ROWS = gl.constexpr(problem.TILE_ROWS)
KEYS = gl.constexpr(problem.TILE_KEYS)
EMPTY = gl.constexpr(problem.EMPTY)
FULL = gl.constexpr(problem.FULL)

_MIN_SHARE = 4  # Tiles; a shorter piece costs more in its prologue and merge than it saves.


class Split(NamedTuple):
    """The first `whole` items run whole. The key tiles of the rest are dealt out evenly, `share` to each."""

    programs: int
    whole: int
    share: int
    slots: int


@functools.lru_cache(1024)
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
    batch_stride: gl.tensor
    head_stride: gl.tensor
    block_stride: gl.tensor
    capacity: gl.tensor


class Order(NamedTuple):
    """With a `counter`, programs draw items from it; `section` heads at a time, so that keys stay in L2."""

    counter: gl.tensor
    section: gl.tensor
    whole: gl.tensor
    share: gl.tensor


class Work(NamedTuple):
    """A block of queries and positions `begin` to `end` of its list. `slot` is -1 unless it is a piece."""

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
def _write_note(queries: Queries, turn: gl.tensor, work: Work) -> None:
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


@gluon.jit
def locate(item: gl.tensor, section: gl.tensor, flat_heads: gl.tensor, blocks: gl.tensor) -> gl.tuple:
    """An item's head and block. Late blocks come first, since under a causal mask they take longest."""
    first_head = item // (section * blocks) * section
    within = item - first_head * blocks
    heads = gl.minimum(section, flat_heads - first_head)
    return first_head + within % heads, blocks - 1 - within // heads


@gluon.jit
def _describe(
    flat_head: gl.tensor, block: gl.tensor, shape: Shape, lists: Lists, BLOCK_ROWS: gl.constexpr
) -> Work:
    batch, head, row = flat_head // shape.heads, flat_head % shape.heads, block * BLOCK_ROWS
    if lists is None:
        last_row = gl.minimum(row + BLOCK_ROWS, shape.q_len) - 1
        begin = gl.minimum(gl.maximum(row + shape.lower, 0), shape.k_len - 1) // KEYS
        end = gl.maximum(gl.minimum(last_row + shape.upper, shape.k_len - 1) // KEYS, begin) + 1
        index = 0
    else:
        index = batch * lists.batch_stride + head * lists.head_stride + block * lists.block_stride
        begin, end = 0, gl.load(lists.counts + index)
    return Work(batch, head, row, begin, end, -1, flat_head // shape.group, index)


@gluon.jit
def _load_work(
    work: Work,
    turn: gl.tensor,
    step: gl.tensor,
    descs: gl.tuple,
    queries: Queries,
    rings: gl.tuple,
    lists: Lists,
) -> gl.tensor:
    q_desc, k_desc, v_desc = descs
    keys, values = rings
    GROUPS: gl.constexpr = queries.buffers.shape[0]
    kv_head = work.flat_kv_head - work.batch * k_desc.shape[1]
    tile = list_entry(lists, work, work.begin, 0, GROUPS)[0]
    mbarrier.wait(queries.free.index(0), turn & 1 ^ 1)
    _write_note(queries, turn, work)
    ready = queries.ready.index(0)
    mbarrier.expect(ready, GROUPS * q_desc.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        at = (work.batch, work.head, work.row + group * ROWS, 0)
        tma.async_copy_global_to_shared(q_desc, at, ready, queries.buffers.index(group))
    # Keys run one tile ahead of values, which is the order in which consumers need them.
    fill(keys, step, k_desc, (work.batch, kv_head, tile * KEYS, 0))
    if k_desc.dtype != q_desc.dtype:
        # In 8 bits a barrier costs a twentieth of a tile. So a step holds keys and the values before them.
        for position in range(work.begin + 1, work.end):
            next_tile = list_entry(lists, work, position, 0, GROUPS)[0]
            step += 1
            key_at = (work.batch, kv_head, next_tile * KEYS, 0)
            value_at = (work.batch, kv_head, tile * v_desc.block_shape[2], 0)
            fill_both(rings, step, (k_desc, v_desc), (key_at, value_at))
            tile = next_tile
        fill(values, step + 1, v_desc, (work.batch, kv_head, tile * v_desc.block_shape[2], 0))
        step += 2
    else:
        for position in range(work.begin + 1, gl.maximum(work.end, work.begin + 1) + 1):
            next_tile = list_entry(lists, work, position, 0, GROUPS)[0]
            if keys.ready.shape[0] > 1 and position < work.end:
                fill(keys, step + 1, k_desc, (work.batch, kv_head, next_tile * KEYS, 0))
            fill(values, step, v_desc, (work.batch, kv_head, tile * KEYS, 0))
            if keys.ready.shape[0] == 1 and position < work.end:
                fill(keys, step + 1, k_desc, (work.batch, kv_head, next_tile * KEYS, 0))
            tile = next_tile
            step += 1
    return step


@gluon.jit
def produce(
    descs: gl.tuple, queries: Queries, keys: Ring, values: Ring, shape: Shape, lists: Lists, order: Order
) -> None:
    BLOCK_ROWS: gl.constexpr = queries.buffers.shape[0] * ROWS
    flat_heads, blocks = descs[0].shape[0] * shape.heads, gl.cdiv(shape.q_len, BLOCK_ROWS)
    turn, step = 0, 0
    item = gl.program_id(0)
    while item < order.whole:
        flat_head, block = locate(item, order.section, flat_heads, blocks)
        work = _describe(flat_head, block, shape, lists, BLOCK_ROWS)
        step = _load_work(work, turn, step, descs, queries, (keys, values), lists)
        turn += 1
        if order.counter != 0:
            item = gl.atomic_add(order.counter.to(gl.pointer_type(gl.int32)), 1, sem="relaxed")
        item += gl.num_programs(0)

    k_tiles = gl.cdiv(shape.k_len, KEYS)
    cursor = gl.program_id(0) * order.share
    stop = gl.minimum(cursor + order.share, (flat_heads * blocks - order.whole) * k_tiles)
    while cursor < stop:
        tail_item, first = cursor // k_tiles, cursor % k_tiles
        last = gl.minimum(first + stop - cursor, k_tiles)
        flat_head, block = locate(order.whole + tail_item, 1, flat_heads, blocks)
        work = _describe(flat_head, block, shape, lists, BLOCK_ROWS)
        # A list may be shorter than `k_tiles`, so a piece takes its share of it.
        begin, end = work.end * first // k_tiles, work.end * last // k_tiles
        slot = gl.program_id(0) + tail_item
        piece = Work(work.batch, work.head, work.row, begin, end, slot, work.flat_kv_head, work.list_index)
        step = _load_work(piece, turn, step, descs, queries, (keys, values), lists)
        turn += 1
        cursor += last - first

    mbarrier.wait(queries.free.index(0), turn & 1 ^ 1)
    _write_note(queries, turn, Work(-1, 0, 0, 0, 0, 0, 0, 0))
    mbarrier.arrive(queries.ready.index(0))
