"""One gradient of wide heads: a producer warp feeds one or two consumer warpgroups through one pipeline."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.compat.gluon_names import tma_load
from attention_dispatch.kernels.hopper.backward.epilogue import store_keys
from attention_dispatch.kernels.hopper.backward.layout import ROWS, Shape, is_on_edge
from attention_dispatch.kernels.hopper.backward.passes import follow_previous_kernel
from attention_dispatch.kernels.hopper.backward.scores import Bias, Rules, weights_of
from attention_dispatch.kernels.hopper.backward.wide.walk import (
    Own,
    begin_walk,
    count_walks,
    own_block,
    stop_at,
)
from attention_dispatch.kernels.hopper.pipeline import (
    Copy,
    Pipeline,
    barriers,
    buffers_for,
    fill,
    hidden_zero,
    make_pipeline,
    matrix,
    release,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.scores import HIDDEN, accumulator_layout
from attention_dispatch.kernels.hopper.tile_scheduler import EMPTY, Lists
from attention_dispatch.kernels.views import Rows

_FREE = gl.constexpr(5)  # The first hardware barrier that Triton leaves.


class Side(NamedTuple):
    """Queries and the output's gradient, or keys and values."""

    head: tma.tensor_descriptor
    value: tma.tensor_descriptor


class Shared(NamedTuple):
    """`own` has each group's head parts, then its value parts."""

    own: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    stream: Pipeline


@gluon.jit
def _head_column(own: Own, slot: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The parts whose gradient the program sums come last, and stay in the pipeline for that product."""
    shift = own.first_part + CONFIG.held_parts if CONFIG.of_scores else 0
    return (slot + shift) % CONFIG.head_parts * CONFIG.part_width


@gluon.jit
def _produce(
    owned: Side, streamed: Side, shared: Shared, own: Own, shape: Shape, lists: Lists, CONFIG: gl.constexpr
) -> None:
    PARTS: gl.constexpr = shared.own.shape[0] // CONFIG.groups
    ready, stream = shared.ready.index(0), shared.stream
    mbarrier.expect(ready, shared.own.shape[0] * owned.head.block_type.nbytes)
    for index in range(shared.own.shape[0]):
        first, slot = own.first + index // PARTS * ROWS, index % PARTS
        if slot < CONFIG.head_parts:
            at = (own.batch, own.source_head, first, _head_column(own, slot, CONFIG))
            tma_load(owned.head, at, ready, shared.own.index(index))
        else:
            at = (own.batch, own.source_head, first, (slot - CONFIG.head_parts) * CONFIG.part_width)
            tma_load(owned.value, at, ready, shared.own.index(index))

    filled = 0
    for index in range(count_walks(shape, lists, CONFIG)):
        walk = begin_walk(own, index, shape, lists, CONFIG)
        for step in range(walk.count):
            head, first, _ = stop_at(walk, step, 0, CONFIG)
            head = head if CONFIG.keyed else head // shape.group
            if CONFIG.of_scores:
                for part in range(CONFIG.value_parts):
                    fill(
                        filled,
                        Copy(stream, streamed.value, (own.batch, head, first, part * CONFIG.part_width)),
                    )
                    filled += 1
            for part in range(CONFIG.head_parts):
                fill(
                    filled,
                    Copy(stream, streamed.head, (own.batch, head, first, _head_column(own, part, CONFIG))),
                )
                filled += 1
            if not CONFIG.of_scores:
                for part in range(own.first_part, own.first_part + CONFIG.held_parts):
                    fill(
                        filled,
                        Copy(stream, streamed.value, (own.batch, head, first, part * CONFIG.part_width)),
                    )
                    filled += 1


@gluon.jit
def _product(
    shared: Shared, taken: gl.tensor, FIRST: gl.constexpr, PARTS: gl.constexpr, HELD: gl.constexpr
) -> gl.tensor:
    """Own parts from `FIRST` on, times the next streamed ones. It releases all but the last `HELD`."""
    LAYOUT: gl.constexpr = accumulator_layout(ROWS, 16)
    product = gl.zeros([ROWS, ROWS], gl.float32, LAYOUT)
    for part in gl.static_range(PARTS):
        wait_ready(shared.stream, taken + part)
        left = matrix(shared.own, FIRST + part + hidden_zero(taken))
        right = tile_of(shared.stream, taken + part).permute([1, 0])
        product = warpgroup_mma(left, right, product, use_acc=part > 0, is_async=True)
        if part > 0 and part <= PARTS - HELD:
            warpgroup_mma_wait(1, deps=[gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))])
            release(shared.stream, taken + part - 1)
    product = warpgroup_mma_wait(0, deps=[product])
    if HELD == 0:
        release(shared.stream, taken + PARTS - 1)
    return product


@gluon.jit
def _row_terms(
    starts: gl.tensor, shape: Shape, batch: gl.tensor, head: gl.tensor, row: gl.tensor, KEY_AXIS: gl.constexpr
) -> gl.tensor:
    """A tile of rows past the length reads the last one's. Nothing of it is stored."""
    tiles = gl.cdiv(shape.q_len, ROWS)
    place = (batch * shape.kv_heads * shape.group + head).to(gl.int64) * tiles + gl.minimum(
        row // ROWS, tiles - 1
    )
    rows = gl.arange(0, ROWS, gl.SliceLayout(KEY_AXIS, accumulator_layout(ROWS, 16)))
    return gl.expand_dims(gl.load(starts + place * (2 * ROWS) + rows), KEY_AXIS)


@gluon.jit
def _consume(
    shared: Shared,
    own: Own,
    rules: Rules,
    lists: Lists,
    starts: gl.tensor,
    result: Rows,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = CONFIG.part_width
    HELD: gl.constexpr = CONFIG.held_parts
    FIRST: gl.constexpr = shared.own.shape[0] // CONFIG.groups * GROUP
    KEY_AXIS: gl.constexpr = 0 if CONFIG.keyed else 1
    SUMS: gl.constexpr = accumulator_layout(WIDTH, 16)
    shape, stream, mine = rules.shape, shared.stream, own.first + GROUP * ROWS
    sums: gl.tuple = ()
    for _ in gl.static_range(HELD):
        sums += (gl.zeros([ROWS, WIDTH], gl.float32, SUMS),)
    mbarrier.wait(shared.ready.index(0), 0)
    taken = gl.to_tensor(0)
    for index in range(count_walks(shape, lists, CONFIG)):
        walk = begin_walk(own, index, shape, lists, CONFIG)
        for step in range(walk.count):
            head, first, state = stop_at(walk, step, GROUP, CONFIG)
            row, key = (first, mine) if CONFIG.keyed else (mine, first)
            if CONFIG.of_scores:
                less_delta = _row_terms(starts + ROWS, shape, own.batch, head, row, KEY_AXIS)
                grad_weights = (
                    _product(shared, taken, FIRST + CONFIG.head_parts, CONFIG.value_parts, 0) + less_delta
                )
                taken += CONFIG.value_parts
            start = _row_terms(starts, shape, own.batch, head, row, KEY_AXIS)
            scores = _product(shared, taken, FIRST, CONFIG.head_parts, HELD if CONFIG.of_scores else 0)
            taken += CONFIG.head_parts - (HELD if CONFIG.of_scores else 0)
            if lists is not None and not CONFIG.keyed:  # The tile may be here for the other group's sake.
                start, state = gl.where(state == EMPTY, HIDDEN, start), gl.maximum(state, 0)
            note = (row, state, 0, 2 * head + is_on_edge(shape, row, key, ROWS))
            weights, slopes = weights_of(
                scores, start, rules, own.batch, key, note, key // ROWS & 1, CONFIG.unit, KEY_AXIS
            )
            block = (slopes * grad_weights if CONFIG.of_scores else weights).to(shared.own.dtype)
            block = gl.convert_layout(block, gl.DotOperandLayout(0, SUMS, 2), assert_trivial=True)

            started: gl.tuple = ()
            for part in gl.static_range(HELD):
                if not CONFIG.of_scores:
                    wait_ready(stream, taken + part)
                started += (warpgroup_mma(block, tile_of(stream, taken + part), sums[part], is_async=True),)
            sums = ()
            for part in gl.static_range(HELD):
                sums += (warpgroup_mma_wait(HELD - 1 - part, deps=[started[part]]),)
                release(stream, taken + part)
            taken += HELD

    scale = rules.scale if rules.grad_gain is None else rules.scale / rules.grad_gain
    length = shape.k_len if CONFIG.keyed else shape.q_len
    for part in gl.static_range(HELD):
        column = (own.first_part + part) * WIDTH
        columns = Rows(result.start + column, result.batch_stride, result.head_stride, result.row_stride)
        tile = sums[part] * scale if CONFIG.of_scores else sums[part]
        store_keys(columns, tile, own.batch, own.head, mine, length, CONFIG.dim - column)


@gluon.jit
def wide_gradient(
    own_head: tma.tensor_descriptor,
    own_value: tma.tensor_descriptor,
    streamed_head: tma.tensor_descriptor,
    streamed_value: tma.tensor_descriptor,
    result: Rows,
    starts: gl.tensor,
    shape: Shape,
    lanes: gl.int32,
    section: gl.int32,
    shares: gl.int32,
    lists: Lists,
    scale: gl.tensor,
    softcap: gl.tensor,
    grad_gain: gl.tensor,
    bias: Bias,
    bias_row_stride: gl.int64,
    CONFIG: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = CONFIG.head_parts + (CONFIG.value_parts if CONFIG.of_scores else 0)
    rules = Rules(
        shape, scale, None if lists is None else lists.bits, bias, bias_row_stride, softcap, grad_gain
    )
    owned, streamed = Side(own_head, own_value), Side(streamed_head, streamed_value)
    stream = make_pipeline(streamed_head, CONFIG.stages, CONFIG.groups, _FREE)
    shared = Shared(buffers_for(own_head, CONFIG.groups * PARTS), barriers(1, 1), stream)
    own = own_block(shape, lanes, section, shares, CONFIG)
    fence_async_shared()
    follow_previous_kernel()
    if CONFIG.groups == 2:
        gl.warp_specialize(
            [
                (_consume, (shared, own, rules, lists, starts, result, gl.constexpr(0), CONFIG)),
                (_consume, (shared, own, rules, lists, starts, result, gl.constexpr(1), CONFIG)),
                (_produce, (owned, streamed, shared, own, shape, lists, CONFIG)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (shared, own, rules, lists, starts, result, gl.constexpr(0), CONFIG)),
                (_produce, (owned, streamed, shared, own, shape, lists, CONFIG)),
            ],
            [1],
            [88],
        )
