"""The backward's producer warp: it takes items of work, walks their steps, and loads what they need."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attention_dispatch.compat.gluon_names import tma_load
from attention_dispatch.kernels.hopper.backward.layout import (
    ITEM_FREE,
    KEYS,
    ROWS,
    STEP_FREE,
    Item,
    Order,
    Shape,
    Steps,
    is_on_edge,
    locate,
    meet,
    write_note,
)
from attention_dispatch.kernels.hopper.scores import BIASED
from attention_dispatch.kernels.hopper.tile_scheduler import Lists


class Sources(NamedTuple):
    query: tma.tensor_descriptor
    key: tma.tensor_descriptor
    value: tma.tensor_descriptor
    grad_out: tma.tensor_descriptor
    starts: tma.tensor_descriptor
    bias: tma.tensor_descriptor


class Work(NamedTuple):
    batch: gl.tensor
    kv_head: gl.tensor
    key: gl.tensor
    steps: gl.tensor
    spill: gl.tensor


@gluon.jit
def _load(
    source: tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    ready: gl.shared_memory_descriptor,
    tile: gl.shared_memory_descriptor,
) -> None:
    tma_load(source, [batch, head, row, 0], ready, tile)


@gluon.jit
def _send_item(sources: Sources, item: Item, work: Work) -> None:
    ready = item.ready.index(0)
    meet(ITEM_FREE, 288, True)
    write_note(item.notes.index(0), work.steps, work.key, 0, 0)
    write_note(item.notes.index(1), work.batch, work.kv_head, work.spill, 0)
    if work.steps > 0:
        mbarrier.expect(ready, 2 * sources.key.block_type.nbytes)
        _load(sources.key, work.batch, work.kv_head, work.key, ready, item.key.index(0))
        _load(sources.value, work.batch, work.kv_head, work.key, ready, item.value.index(0))
    else:
        mbarrier.arrive(ready)


@gluon.jit
def _send_step(
    sources: Sources,
    steps: Steps,
    shape: Shape,
    work: Work,
    head: gl.tensor,
    row_tile: gl.tensor,
    state: gl.tensor,
    stage: gl.tensor,
) -> None:
    row = row_tile * ROWS
    place = (work.batch * shape.kv_heads * shape.group + head) * gl.cdiv(shape.q_len, ROWS) + row_tile
    ready = steps.ready.index(stage)
    meet(STEP_FREE + stage, 288, True)
    write_note(steps.notes.index(stage), row, state, place, head * 2 + is_on_edge(shape, row, work.key, KEYS))
    BYTES: gl.constexpr = 2 * sources.query.block_type.nbytes + sources.starts.block_type.nbytes
    if sources.bias is not None and state & BIASED != 0:
        mbarrier.expect(ready, BYTES + sources.bias.block_type.nbytes)
        batch, own_head = (
            gl.minimum(work.batch, sources.bias.shape[0] - 1),
            gl.minimum(head, sources.bias.shape[1] - 1),
        )
        tma_load(sources.bias, [batch, own_head, row, work.key], ready, steps.bias.index(stage))
    else:
        mbarrier.expect(ready, BYTES)
    tma_load(sources.starts, [place * 16, 0], ready, steps.starts.index(stage))
    _load(sources.query, work.batch, head, row, ready, steps.query.index(stage))
    _load(sources.grad_out, work.batch, head, row, ready, steps.grad_out.index(stage))


@gluon.jit
def _send_work(
    sources: Sources,
    item: Item,
    steps: Steps,
    shape: Shape,
    order: Order,
    lists: Lists,
    index: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    stage: gl.tensor,
) -> gl.tensor:
    """Sends the steps of one item from the fraction `begin / shares` up to `end / shares`."""
    STAGES: gl.constexpr = steps.ready.shape[0]
    lane, tile, rank = locate(index, gl.cdiv(shape.k_len, KEYS), order.lanes, order.section)
    batch, kv_head, key = lane // shape.kv_heads, lane % shape.kv_heads, tile * KEYS
    # Programs share rows in L2 if they reach them together. Causal items all hold the last rows, so those
    # that start together go down from there, and those that will end together go up to there.
    rising = gl.where(order.section == 1, index, rank) // gl.num_programs(0) & 1 != 0

    together = shape.group  # Query heads that share one list, and take each row tile in turn.
    if lists is None:
        first = gl.maximum(key - shape.upper, 0) // ROWS
        stop = gl.minimum(gl.minimum(key + KEYS, shape.k_len) - shape.lower, shape.q_len)
        count = gl.maximum(gl.cdiv(stop, ROWS) - first, 0)
        step_count = count * together * end // order.shares - count * together * begin // order.shares
    else:
        together = gl.where(lists.head_stride == 0, together, 1)
        listed = batch * lists.batch_stride + kv_head * shape.group * lists.head_stride + tile
        step_count = 0
        for member in range(0, shape.group, together):
            length = gl.load(lists.counts + listed + member * lists.head_stride) * together
            step_count += length * end // order.shares - length * begin // order.shares

    work = Work(batch, kv_head, key, step_count, index - order.whole)
    if step_count == 0:
        _send_item(sources, item, work)
    ahead = gl.minimum(
        step_count, STAGES - 1
    )  # These steps load while the last item still holds the keys' buffer.
    for member in range(0, shape.group, together):
        if lists is not None:
            own_list = listed + member * lists.head_stride
            count = gl.load(lists.counts + own_list)
        for step in range(count * together * begin // order.shares, count * together * end // order.shares):
            head = kv_head * shape.group + member + step % together
            at = gl.where(rising, step // together, count - 1 - step // together)
            if lists is None:
                row_tile, state = first + at, BIASED
            else:
                entry = lists.entries + (own_list.to(gl.int64) * lists.capacity + at) * 2
                row_tile, state = gl.load(entry), gl.load(entry + 1)
            _send_step(sources, steps, shape, work, head, row_tile, state, stage)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
            ahead -= 1
            if ahead == 0:
                _send_item(sources, item, work)
    return stage


@gluon.jit
def produce(
    sources: Sources, item: Item, steps: Steps, shape: Shape, order: Order, lists: Lists, tickets: gl.tensor
) -> None:
    """A ticket is a whole item, or one share of the shared items, which may span two of them."""
    stage = 0
    ticket = gl.program_id(0)
    while ticket < order.whole + gl.where(order.shared > 0, order.shares, 0):
        index, begin, left = ticket, 0, order.shares
        if ticket >= order.whole:
            at = (ticket - order.whole) * order.shared
            index, begin, left = order.whole + at // order.shares, at % order.shares, order.shared
        while left > 0:
            end = gl.minimum(begin + left, order.shares)
            stage = _send_work(sources, item, steps, shape, order, lists, index, begin, end, stage)
            index, begin, left = index + 1, 0, left - (end - begin)
        ticket = gl.num_programs(0) + gl.atomic_add(tickets, 1, sem="relaxed")
    meet(ITEM_FREE, 288, True)
    write_note(item.notes.index(0), -1, 0, 0, 0)
    mbarrier.arrive(item.ready.index(0))
