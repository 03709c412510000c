"""The forward's producer warp: it takes the next block of queries, and loads the tiles in its list."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attention_dispatch.compat.gluon_names import tma_load
from attention_dispatch.kernels.hopper.pipeline import Copy, Pipeline, fill, part_of
from attention_dispatch.kernels.hopper.tile_scheduler import (
    KEYS,
    ROWS,
    Lists,
    Order,
    Queries,
    Shape,
    Work,
    list_entry,
    write_note,
)


class Tiles(NamedTuple):
    """A descriptor or a pipeline for each thing loaded. From `means` on, for 8 bits where rows differ.

    Without the 16-bit keys and values, partial tiles are passed over. Stand-ins go through their pipeline.
    """

    key: Any
    value: Any
    means: Any
    key_16bit: Any
    value_16bit: Any
    key_stand_ins: Any
    value_stand_ins: Any


@gluon.jit
def locate(item: gl.tensor, section: gl.tensor, flat_heads: gl.tensor, blocks: gl.tensor) -> gl.tuple:
    """An item's head and block. Late blocks come first, since under a causal mask they take longest."""
    first_head = item // (section * blocks) * section
    within = item - first_head * blocks
    heads = gl.minimum(section, flat_heads - first_head)
    return first_head + within % heads, blocks - 1 - within // heads


@gluon.jit
def _describe(
    flat_head: gl.tensor,
    block: gl.tensor,
    shape: Shape,
    lists: Lists,
    partial_counts: gl.tensor,
    BLOCK_ROWS: gl.constexpr,
) -> Work:
    batch, head, row = flat_head // shape.heads, flat_head % shape.heads, block * BLOCK_ROWS
    if lists is None:
        last_row = gl.minimum(row + BLOCK_ROWS, shape.q_len) - 1
        begin = gl.minimum(gl.maximum(row + shape.lower, 0), shape.k_len - 1) // KEYS
        end = gl.maximum(gl.minimum(last_row + shape.upper, shape.k_len - 1) // KEYS, begin) + 1
        index = 0
    else:
        index = batch * lists.batch_stride + head * lists.head_stride + block * lists.block_stride
        begin = 0 if partial_counts is None else gl.load(partial_counts + index)
        end = gl.load(lists.counts + index)
    return Work(batch, head, row, begin, end, -1, flat_head // shape.group, index)


@gluon.jit
def _fill_keys(
    work: Work,
    kv_head: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    desc: tma.tensor_descriptor,
    keys: Pipeline,
) -> None:
    first = Copy(keys, desc, (work.batch, kv_head, tile * KEYS, 0))
    if keys.buffers.shape[0] == keys.ready.shape[0]:
        fill(step, first)
    else:
        PART: gl.constexpr = desc.block_shape[3]
        second = Copy(part_of(keys, 1), desc, (work.batch, kv_head, tile * KEYS, PART))
        fill(step, first, second, Copy(part_of(keys, 2), desc, (work.batch, kv_head, tile * KEYS, 2 * PART)))


@gluon.jit
def _load_wide(
    work: Work,
    kv_head: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    descs: Tiles,
    pipelines: Tiles,
    lists: Lists,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    for position in range(work.begin, gl.maximum(work.end, work.begin + 1)):
        first_key, tile = tile * KEYS, list_entry(lists, work, position + 1, 0, CONFIG.groups)[0]
        for column in range(0, CONFIG.key_parts * CONFIG.part_width, CONFIG.part_width):
            fill(step, Copy(pipelines.key, descs.key, (work.batch, kv_head, first_key, column)))
            step += 1
        for key in range(0, KEYS, descs.value.block_shape[2]):
            fill(step, Copy(pipelines.value, descs.value, (work.batch, kv_head, first_key + key, 0)))
            step += 1
    return step


@gluon.jit
def _load_16bit(
    work: Work,
    kv_head: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    descs: Tiles,
    pipelines: Tiles,
    lists: Lists,
    GROUPS: gl.constexpr,
) -> gl.tensor:
    """Keys run one tile ahead of values, which is the order in which consumers need them."""
    keys, values = pipelines.key, pipelines.value
    _fill_keys(work, kv_head, tile, step, descs.key, keys)
    for position in range(work.begin + 1, gl.maximum(work.end, work.begin + 1) + 1):
        next_tile = list_entry(lists, work, position, 0, GROUPS)[0]
        if keys.ready.shape[0] > 1 and position < work.end:
            _fill_keys(work, kv_head, next_tile, step + 1, descs.key, keys)
        fill(step, Copy(values, descs.value, (work.batch, kv_head, tile * KEYS, 0)))
        if keys.ready.shape[0] == 1 and position < work.end:
            _fill_keys(work, kv_head, next_tile, step + 1, descs.key, keys)
        tile = next_tile
        step += 1
    return step


@gluon.jit
def ends_run(tile: gl.tensor, next_tile: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Whether the next tile has its mean in a later run. Not past the end of a list, where it is tile 0."""
    return next_tile > tile | RUN - 1


@gluon.jit
def _fill_means(
    work: Work, kv_head: gl.tensor, tile: gl.tensor, step: gl.tensor, descs: Tiles, pipelines: Tiles
) -> gl.tensor:
    RUN: gl.constexpr = descs.means.block_shape[2]
    fill(step, Copy(pipelines.means, descs.means, (work.batch, kv_head, tile & -RUN, 0)))
    return step + 1


@gluon.jit
def _load_8bit(
    work: Work,
    kv_head: gl.tensor,
    tile: gl.tensor,
    step: gl.tensor,
    descs: Tiles,
    pipelines: Tiles,
    lists: Lists,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    """In 8 bits a barrier costs a twentieth of a tile. So a step holds keys and the values before them."""
    WIDTH: gl.constexpr = descs.value.block_shape[2]
    if descs.means is not None:
        step = _fill_means(work, kv_head, tile, step, descs, pipelines)
    keys = Copy(pipelines.key, descs.key, (work.batch, kv_head, tile * KEYS, 0))
    # The overlapped loop's first round multiplies zeros by that step's values, which must be numbers.
    values = Copy(pipelines.value, descs.value, (work.batch, kv_head, tile * WIDTH, 0))
    fill(step, keys, values if CONFIG.overlap else None)
    for position in range(work.begin + 1, work.end):
        last_tile, tile = tile, list_entry(lists, work, position, 0, CONFIG.groups)[0]
        step += 1
        if descs.means is not None:  # noqa: SIM102  Triton must settle this one as it compiles.
            if ends_run(last_tile, tile, descs.means.block_shape[2]):
                step = _fill_means(work, kv_head, tile, step, descs, pipelines)
        next_keys = Copy(pipelines.key, descs.key, (work.batch, kv_head, tile * KEYS, 0))
        fill(step, next_keys, Copy(pipelines.value, descs.value, (work.batch, kv_head, last_tile * WIDTH, 0)))
    fill(step + 1, Copy(pipelines.value, descs.value, (work.batch, kv_head, tile * WIDTH, 0)))
    return step + 2


@gluon.jit
def _load_work(
    work: Work,
    turn: gl.tensor,
    step: gl.tensor,
    q_desc: tma.tensor_descriptor,
    descs: Tiles,
    queries: Queries,
    pipelines: Tiles,
    lists: Lists,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    GROUPS: gl.constexpr = CONFIG.groups
    kv_head = work.flat_kv_head - work.batch * descs.key.shape[1]
    tile = list_entry(lists, work, work.begin if descs.key_16bit is None else 0, 0, GROUPS)[0]
    mbarrier.wait(queries.free.index(0), turn & 1 ^ 1)
    write_note(queries, turn, work)
    ready = queries.ready.index(0)
    mbarrier.expect(ready, GROUPS * q_desc.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        at = (work.batch, work.head, work.row + group * ROWS, 0)
        tma_load(q_desc, at, ready, queries.buffers.index(group))
    if descs.key_stand_ins is not None:
        own_head = kv_head if descs.key_stand_ins.shape[1] == descs.key.shape[1] else work.head
        for first in range(0, descs.key_stand_ins.shape[2], KEYS):
            fill(step, Copy(pipelines.key_16bit, descs.key_stand_ins, (work.batch, own_head, first, 0)))
            fill(
                step + 1, Copy(pipelines.value_16bit, descs.value_stand_ins, (work.batch, own_head, first, 0))
            )
            step += 2
    if descs.key_16bit is not None:
        for position in range(work.begin):
            tile_at = (work.batch, kv_head, tile * KEYS, 0)
            tile = list_entry(lists, work, position + 1, 0, GROUPS)[0]
            fill(step, Copy(pipelines.key_16bit, descs.key_16bit, tile_at))
            fill(step + 1, Copy(pipelines.value_16bit, descs.value_16bit, tile_at))
            step += 2
    if CONFIG.value_stages == 0:
        step = _load_wide(work, kv_head, tile, step, descs, pipelines, lists, CONFIG)
    elif descs.key.dtype == q_desc.dtype:
        step = _load_16bit(work, kv_head, tile, step, descs, pipelines, lists, GROUPS)
    elif descs.means is None or work.begin < work.end:
        step = _load_8bit(work, kv_head, tile, step, descs, pipelines, lists, CONFIG)
    return step


@gluon.jit
def produce(
    q_desc: tma.tensor_descriptor,
    descs: Tiles,
    queries: Queries,
    pipelines: Tiles,
    shape: Shape,
    lists: Lists,
    partial_counts: gl.tensor,
    order: Order,
    CONFIG: gl.constexpr,
) -> None:
    BLOCK_ROWS: gl.constexpr = queries.buffers.shape[0] * ROWS
    flat_heads, blocks = q_desc.shape[0] * shape.heads, gl.cdiv(shape.q_len, BLOCK_ROWS)
    turn, step = 0, 0
    item = gl.program_id(0)
    while item < order.whole:
        flat_head, block = locate(item, order.section, flat_heads, blocks)
        work = _describe(flat_head, block, shape, lists, partial_counts, BLOCK_ROWS)
        step = _load_work(work, turn, step, q_desc, descs, queries, pipelines, lists, CONFIG)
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
        work = _describe(flat_head, block, shape, lists, partial_counts, BLOCK_ROWS)
        # A list may be shorter than `k_tiles`, so a split takes its share of it.
        begin, end = work.end * first // k_tiles, work.end * last // k_tiles
        slot = gl.program_id(0) + tail_item
        split_work = Work(
            work.batch, work.head, work.row, begin, end, slot, work.flat_kv_head, work.list_index
        )
        step = _load_work(split_work, turn, step, q_desc, descs, queries, pipelines, lists, CONFIG)
        turn += 1
        cursor += last - first

    mbarrier.wait(queries.free.index(0), turn & 1 ^ 1)
    write_note(queries, turn, Work(-1, 0, 0, 0, 0, 0, 0, 0))
    mbarrier.arrive(queries.ready.index(0))
