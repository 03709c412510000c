"""The tiles that the 8-bit forward computes in 16 bits, before all others.

Those are sparse attention's stand-ins and, where rows differ, the tiles that a group sees only in part, so
that a key has no part in a row that can't see it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.compat.gluon_names import sync_warps
from attention_dispatch.kernels.hopper.consumer_exact import (
    begin_softmax,
    rescale,
    softmax_step,
    start_scores,
)
from attention_dispatch.kernels.hopper.pipeline import Pipeline, release, tile_of, wait_ready
from attention_dispatch.kernels.hopper.rounding import Rounding
from attention_dispatch.kernels.hopper.scores import (
    HIDDEN,
    Rules,
    accumulator_layout,
    finish_scores,
    row_max,
    unit_of,
    visible_bits,
)
from attention_dispatch.kernels.hopper.softmax_8bit import TOP_VALUE, Running, Sums
from attention_dispatch.kernels.hopper.tile_scheduler import EMPTY, KEYS, ROWS, Work, list_entry
from attention_dispatch.kernels.online_softmax import FLOAT32_MIN

_STRIP = gl.constexpr(32)


@gluon.jit
def _clear_spoilt(values: gl.shared_memory_descriptor, spoilt: gl.tensor) -> None:
    """A weight of zero would not hide a NaN. Every group writes the same, so none waits for another."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    for strip in gl.static_range(KEYS // _STRIP):
        sound = gl.load(spoilt + strip * _STRIP + gl.arange(0, _STRIP, gl.SliceLayout(1, LAYOUT))) == 0
        rows = values.slice(strip * _STRIP, _STRIP)
        block = rows.load(LAYOUT)
        rows.store(gl.where(sound[:, None], block, gl.zeros_like(block)))
    fence_async_shared()
    sync_warps()


@gluon.jit
def _attend_stand_ins(
    q: gl.tensor,
    pipeline: Pipeline,
    work: Work,
    step: gl.tensor,
    rules: Rules,
    log_counts: gl.tensor,
    running: gl.tuple,
    acc: gl.tensor,
    GROUP: gl.constexpr,
) -> gl.tuple:
    """Each skipped block counts as its means, once for each of its keys. See `StandIns`."""
    SCORES: gl.constexpr = accumulator_layout(KEYS, 16)
    shape = rules.shape
    blocks, tiles = gl.cdiv(shape.q_len, KEYS), gl.cdiv(gl.cdiv(shape.k_len, KEYS), KEYS)
    block = gl.minimum((work.row + GROUP * ROWS) // KEYS, blocks - 1)
    log_counts += ((work.batch * shape.heads + work.head).to(gl.int64) * blocks + block) * tiles * KEYS
    for tile in range(tiles):
        counts = gl.load(log_counts + tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES)))[None, :]
        wait_ready(pipeline, step)
        products = start_scores(q, pipeline, step)
        wait_ready(pipeline, step + 1)
        sync_warps()
        products = warpgroup_mma_wait(0, deps=[products])
        release(pipeline, step)
        # Adding -inf would not hide a product that is NaN.
        scores = gl.where(counts == HIDDEN, HIDDEN, products + counts * (1 / rules.scale))
        weights, row_scale, running = softmax_step((scores, rules.scale, row_max(scores)), running, rules)
        p = gl.convert_layout(
            weights.to(q.dtype), gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True
        )
        acc = warpgroup_mma(p, tile_of(pipeline, step + 1), rescale(acc, row_scale))
        release(pipeline, step + 1)
        step += 2
    return running, acc, step


@gluon.jit
def _attend_partial(
    q: gl.tensor,
    pipeline: Pipeline,
    work: Work,
    step: gl.tensor,
    rules: Rules,
    scales: gl.tensor,
    spoilt: gl.tensor,
    running: gl.tuple,
    acc: gl.tensor,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    SCORES: gl.constexpr = accumulator_layout(KEYS, 16)
    OUT: gl.constexpr = acc.type.layout
    scale = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES)) + rules.scale
    for position in range(work.begin):
        entry = list_entry(rules.lists, work, position, GROUP, CONFIG.groups)
        wait_ready(pipeline, step)
        if CONFIG.groups > 2 and entry[1] == EMPTY:  # Three groups always straddle a diagonal's tiles.
            release(pipeline, step)
            wait_ready(pipeline, step + 1)
            release(pipeline, step + 1)
        else:
            products = start_scores(q, pipeline, step)
            v_scale = gl.load(scales + 2 * entry[0] + 1)
            own_spoilt = (
                spoilt + (work.flat_kv_head.to(gl.int64) * gl.cdiv(rules.shape.k_len, KEYS) + entry[0]) * KEYS
            )
            visible = visible_bits(work, entry, rules, GROUP, SCORES, False)
            sync_warps()
            products = warpgroup_mma_wait(0, deps=[products])
            release(pipeline, step)
            if (
                v_scale != v_scale
            ):  # The rows that see a spoilt value get its NaN through their scores instead.
                products += gl.load(own_spoilt + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES)))[None, :]
            scored = finish_scores(products, scale, work, entry, rules, GROUP, visible=visible)
            weights, row_scale, running = softmax_step(scored, running, rules)
            p = gl.convert_layout(weights.to(q.dtype), gl.DotOperandLayout(0, OUT, 2), assert_trivial=True)
            acc = rescale(acc, row_scale)
            wait_ready(pipeline, step + 1)
            if v_scale != v_scale:
                _clear_spoilt(tile_of(pipeline, step + 1), own_spoilt)
            acc = warpgroup_mma(p, tile_of(pipeline, step + 1), acc)
            release(pipeline, step + 1)
        step += 2
    return running, acc, step


@gluon.jit
def attend_in_16_bits(
    q: gl.tensor,
    pipeline: Pipeline,
    work: Work,
    step: gl.tensor,
    rules: Rules,
    scales: gl.tensor,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Returns the sums that the 8-bit tiles go on from, and the next step. A tile takes two steps."""
    WIDTH: gl.constexpr = CONFIG.width
    running, acc = begin_softmax(rules), gl.zeros([ROWS, WIDTH], gl.float32, accumulator_layout(WIDTH, 16))
    if rounding.log_counts is not None:
        running, acc, step = _attend_stand_ins(
            q, pipeline, work, step, rules, rounding.log_counts, running, acc, GROUP
        )
    if rounding.spoilt is not None:
        running, acc, step = _attend_partial(
            q, pipeline, work, step, rules, scales, rounding.spoilt, running, acc, GROUP, CONFIG
        )

    # In the 8-bit sums, a row's top weight is TOP_VALUE. The excess is no more than the top's own rounding.
    top, _, sums = running
    row_sum = gl.sum(sums, 1)
    sums = (row_sum * TOP_VALUE)[:, None].broadcast_to([ROWS, 4])
    acc = gl.convert_layout(acc, accumulator_layout(WIDTH, 8), assert_trivial=True)
    no_key = gl.convert_layout(row_sum, top.type.layout, assert_trivial=True) == 0
    anchor = gl.where(no_key, FLOAT32_MIN, top * unit_of(rules))
    anchor = gl.convert_layout(anchor, gl.SliceLayout(1, accumulator_layout(KEYS, 8)), assert_trivial=True)
    return Sums(acc, sums, Running(anchor, anchor, gl.to_tensor(TOP_VALUE))), step
