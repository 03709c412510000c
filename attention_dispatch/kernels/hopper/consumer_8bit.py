"""A warpgroup's share of the 8-bit forward. `kernels/fp8/emulated.py` has the same arithmetic in PyTorch."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.compat.gluon_names import sync_warps
from attention_dispatch.kernels.hopper.epilogue import Results, store_block
from attention_dispatch.kernels.hopper.pipeline import Pipeline, matrix, release, tile_of, wait_ready
from attention_dispatch.kernels.hopper.producer import Tiles, ends_run
from attention_dispatch.kernels.hopper.rounding import Rounding, round_query
from attention_dispatch.kernels.hopper.scores import (
    Rules,
    accumulator_layout,
    finish_scores,
    quad_layout,
)
from attention_dispatch.kernels.hopper.softmax_8bit import (
    TOP_VALUE,
    Running,
    Sums,
    add_in,
    by_row,
    pack_codes,
    prefetch_scales,
    row_sums,
    softmax_step,
    start_output,
    tile_scales,
)
from attention_dispatch.kernels.hopper.tile_means import begin_run, tile_offset
from attention_dispatch.kernels.hopper.tile_scheduler import (
    EMPTY,
    KEYS,
    ROWS,
    Queries,
    Work,
    await_work,
    list_entry,
    read_work,
)
from attention_dispatch.kernels.hopper.tiles_16bit import attend_in_16_bits
from attention_dispatch.kernels.online_softmax import FLOAT32_MIN


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, keys: Pipeline, step: gl.tensor) -> gl.tensor:
    DTYPE: gl.constexpr = gl.int32 if q.dtype == gl.int8 else gl.float32
    zeros = gl.zeros([ROWS, KEYS], DTYPE, accumulator_layout(KEYS, 8))
    return warpgroup_mma(q, tile_of(keys, step).permute([1, 0]), zeros, use_acc=False, is_async=True)


@gluon.jit
def _leave_for_repair(
    work: Work, entry: gl.tuple, rules: Rules, rounding: Rounding, GROUP: gl.constexpr
) -> None:
    shape = rules.shape
    flat_head = (work.batch * shape.heads + work.head).to(gl.int64)
    row_tile = flat_head * gl.cdiv(shape.q_len, ROWS) + work.row // ROWS + GROUP
    gl.store(rounding.repairs + row_tile * gl.cdiv(shape.k_len, KEYS) + entry[0], entry[1], entry[1] != EMPTY)


@gluon.jit
def _needs_repair(
    tile_sums: gl.tensor,
    all_sums: gl.tensor,
    work: Work,
    entry: gl.tuple,
    rules: Rules,
    rounding: Rounding,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Whether a probability reaches tau among the keys so far. If so, notes the tile for the exact kernel."""
    shape, row = rules.shape, work.row + GROUP * ROWS
    live = (row + gl.arange(0, ROWS, gl.SliceLayout(1, all_sums.type.layout)) < shape.q_len)[:, None]
    repair = gl.max((live & (tile_sums > 0) & (rounding.tau * all_sums <= TOP_VALUE)).to(gl.int32)) != 0
    if repair:
        _leave_for_repair(work, entry, rules, rounding, GROUP)
    return repair


class Block(NamedTuple):
    """A group's share of one block of work. `scales` are its tiles', and `row_scale` includes the call's."""

    work: Work
    q: gl.tensor
    row_scale: gl.tensor
    scales: gl.tensor
    queries: Queries
    staging: gl.shared_memory_descriptor


@gluon.jit
def _past_means(
    block: Block,
    entry: gl.tuple,
    next_entry: gl.tuple,
    step: gl.tensor,
    means: Pipeline,
    rules: Rules,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """The step of the next tile's keys. If they begin a run, its means come first."""
    if ends_run(entry[0], next_entry[0], means.buffers.shape[3]):
        step = begin_run(next_entry[0], step, means, block.queries, block.staging, block.work, rules, GROUP)
    return step


@gluon.jit
def _attend_overlapped(
    block: Block,
    entry: gl.tuple,
    sums: Sums,
    step: gl.tensor,
    pipelines: Tiles,
    rules: Rules,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Each round starts the last tile's output, then this tile's scores, and adds the output in under those.

    The first round has weights of zero for that. Code of its own would cost more, in instruction fetches.
    """
    DIFFER: gl.constexpr = pipelines.means is not None
    WHOLE: gl.constexpr = pipelines.key_16bit is not None  # No partial tile is left.
    acc, row_sum, running = sums
    work, keys = block.work, pipelines.key
    p = gl.zeros([ROWS, KEYS], gl.int32, gl.DotOperandLayout(0, acc.type.layout, 4))
    acc_scale = gl.full_like(running.row_max, 1.0)
    for position in range(work.begin, gl.maximum(work.end, work.begin + 1)):
        part, part_sums = start_output(p, pipelines.value, step, rounding.ones)
        products = _start_scores(block.q, keys, step)
        scale, v_scale = tile_scales(
            block.scales, entry, block.row_scale, running, keys.buffers.dtype, DIFFER
        )
        part, part_sums = warpgroup_mma_wait(1, deps=[part, part_sums])
        next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
        if not WHOLE or position > work.begin:  # In those kernels, only a branch keeps it ahead of the wait.
            acc = add_in(acc, acc_scale, part)
        wait_ready(keys, step + 1)
        sync_warps()
        products = warpgroup_mma_wait(0, deps=[products])
        release(keys, step)
        step += 1
        scored = finish_scores(products, scale, work, entry, rules, GROUP, False, WHOLE)
        offset = tile_offset(block.staging, entry, rules, GROUP) if DIFFER else None
        codes, row_scales, running = softmax_step(scored, offset, v_scale, running, rules)
        row_sum = (row_sum + row_sums(part_sums)) * by_row(row_scales[0], row_sum)
        p, acc_scale = pack_codes(codes, CONFIG.width), row_scales[1]
        if DIFFER:
            step = _past_means(block, entry, next_entry, step, pipelines.means, rules, GROUP)
        entry = next_entry
    part, part_sums = start_output(p, pipelines.value, step, rounding.ones)
    part, part_sums = warpgroup_mma_wait(0, deps=[part, part_sums])
    acc = add_in(acc, acc_scale, part)
    release(keys, step)
    return Sums(acc, row_sum + row_sums(part_sums), running), step + 1


@gluon.jit
def _attend_in_turn(
    block: Block,
    entry: gl.tuple,
    sums: Sums,
    step: gl.tensor,
    pipelines: Tiles,
    rules: Rules,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    DIFFER: gl.constexpr = pipelines.means is not None
    acc, row_sum, running = sums
    work, keys, sum_with_repairs = block.work, pipelines.key, row_sum
    for position in range(work.begin, gl.maximum(work.end, work.begin + 1)):
        offset = tile_offset(block.staging, entry, rules, GROUP) if DIFFER else None
        products = _start_scores(block.q, keys, step)
        scale, v_scale = tile_scales(
            block.scales, entry, block.row_scale, running, keys.buffers.dtype, DIFFER
        )
        next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
        wait_ready(keys, step + 1)
        sync_warps()
        products = warpgroup_mma_wait(0, deps=[products])
        release(keys, step)
        step += 1
        scored = finish_scores(products, scale, work, entry, rules, GROUP, False, DIFFER)
        codes, row_scales, running = softmax_step(scored, offset, v_scale, running, rules)
        p = pack_codes(codes, CONFIG.width)
        if DIFFER:
            step = _past_means(block, entry, next_entry, step, pipelines.means, rules, GROUP)
        part, part_sums = start_output(p, pipelines.value, step, rounding.ones)
        part, part_sums = warpgroup_mma_wait(0, deps=[part, part_sums])
        tile_sums = row_sums(part_sums)
        if rounding.tau is not None:
            sum_with_repairs = sum_with_repairs * by_row(row_scales[0], row_sum) + tile_sums
            if _needs_repair(tile_sums, sum_with_repairs, work, entry, rules, rounding, GROUP):
                part, tile_sums = gl.zeros_like(part), gl.zeros_like(tile_sums)
        acc = add_in(acc, row_scales[1], part)
        row_sum = row_sum * by_row(row_scales[0], row_sum) + tile_sums
        entry = next_entry
    release(keys, step)
    return Sums(acc, row_sum, running), step + 1


@gluon.jit
def consume_8bit(
    queries: Queries,
    pipelines: Tiles,
    rules: Rules,
    results: Results,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Any stand-ins and partial tiles come first, in 16 bits. Then a step holds keys and the last values."""
    WIDTH: gl.constexpr = CONFIG.width
    DIFFER: gl.constexpr = pipelines.means is not None
    ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS, 8))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(KEYS, 16), 2)

    shape, want_offset = rules.shape, results.lse | results.sinks != 0
    turn, step = 0, 0
    # Where rows differ, what LLVM would hoist out of this loop is spilled.
    while tl.condition(await_work(queries, turn), disable_licm=DIFFER):
        work = read_work(queries, turn)
        entry = list_entry(rules.lists, work, work.begin, GROUP, CONFIG.groups)
        stats = rounding.stats + work.flat_kv_head.to(gl.int64) * (WIDTH + 2 * gl.cdiv(shape.k_len, KEYS))
        prefetch_scales(stats + WIDTH, shape.k_len)
        if pipelines.key_16bit is not None:
            q_16bit = matrix(queries.buffers, GROUP).load(OPERAND)
            sums, step = attend_in_16_bits(
                q_16bit, pipelines.key_16bit, work, step, rules, stats + WIDTH, rounding, GROUP, CONFIG
            )
        else:
            lowest = gl.full([ROWS], FLOAT32_MIN, gl.float32, ROW)
            zeros = gl.zeros([ROWS, WIDTH], gl.float32, accumulator_layout(WIDTH, 8))
            running = Running(lowest, lowest, gl.to_tensor(1.0))
            sums = Sums(zeros, gl.zeros([ROWS, 4], gl.float32, quad_layout()), running)
            if DIFFER:  # The exact pass takes them, so that no row's keys have a vote on another row's tiles.
                for position in range(work.begin):
                    partial = list_entry(rules.lists, work, position, GROUP, CONFIG.groups)
                    _leave_for_repair(work, partial, rules, rounding, GROUP)
        q, row_scale, offset = round_query(
            queries,
            rounding,
            stats,
            False if DIFFER else True if rounding.log_counts is not None else want_offset,
            GROUP,
            CONFIG.query_in_registers,
            not DIFFER,
        )
        if rounding.log_counts is not None and not DIFFER:  # Unlike the tiles, stand-ins kept the key mean.
            acc, row_sum, running = sums
            anchor = running.anchor - offset * rules.scale
            sums = Sums(acc, row_sum, Running(anchor, anchor, running.v_scale))
        block = Block(work, q, row_scale * rules.scale, stats + WIDTH, queries, results.staging)
        if not DIFFER or work.begin < work.end:
            wait_ready(pipelines.key, step)
            sync_warps()
            if DIFFER:
                step = begin_run(
                    entry[0], step, pipelines.means, queries, results.staging, work, rules, GROUP
                )
            if CONFIG.overlap:
                sums, step = _attend_overlapped(
                    block, entry, sums, step, pipelines, rules, rounding, GROUP, CONFIG
                )
            else:
                sums, step = _attend_in_turn(
                    block, entry, sums, step, pipelines, rules, rounding, GROUP, CONFIG
                )
        else:
            mbarrier.arrive(queries.free.index(0))

        acc, row_sum, running = sums
        whole_sum = gl.convert_layout(gl.max(row_sum, 1), ROW, assert_trivial=True)
        weight = gl.where(whole_sum == 0, 0.0, running.v_scale / whole_sum)
        lse = running.anchor + offset * rules.scale, gl.log(whole_sum * (1 / TOP_VALUE))
        store_block(acc, weight, lse, read_work(queries, turn), shape, results, GROUP, CONFIG.groups)
        turn += 1
    tma.store_wait(0)
