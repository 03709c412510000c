"""A warpgroup's share of the 8-bit forward. `kernels/fp8/emulated.py` has the same arithmetic in PyTorch."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.compat.gluon_names import sync_warps
from attention_dispatch.kernels.hopper.epilogue import Results, store_block
from attention_dispatch.kernels.hopper.partial_tiles import attend_partial, mean_products, tile_offset
from attention_dispatch.kernels.hopper.pipeline import Pipeline, matrix, release, tile_of, wait_ready
from attention_dispatch.kernels.hopper.producer import MEANS, Tiles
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
    row_sums,
    softmax_step,
    start_output,
    tile_scales,
)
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
    """Each round starts this tile's scores and the last tile's output. All else waits until they run.

    The first round has weights of zero for that. Code of its own would cost more, in instruction fetches.
    """
    acc, row_sum, running = sums
    work, keys = block.work, pipelines.key
    p = gl.zeros([ROWS, KEYS], gl.int32, gl.DotOperandLayout(0, acc.type.layout, 4))
    acc_scale = gl.zeros_like(running.row_max)
    wait_ready(keys, step)
    sync_warps()
    for position in range(work.begin, gl.maximum(work.end, work.begin + 1)):
        products = _start_scores(block.q, keys, step)
        part, part_sums = start_output(p, pipelines.value, step, rounding.ones)
        scale, v_scale = tile_scales(block.scales, entry, block.row_scale, running, keys.buffers.dtype, False)
        next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
        wait_ready(keys, step + 1)
        sync_warps()  # Triton wants one in each round; here it costs nothing.
        products, part, part_sums = warpgroup_mma_wait(0, deps=[products, part, part_sums])
        release(keys, step)
        scored = finish_scores(products, scale, work, entry, rules, GROUP, False)
        acc = add_in(acc, acc_scale, part)
        codes, row_scales, running = softmax_step(scored, None, v_scale, running, rules)
        row_sum = (row_sum + row_sums(part_sums)) * by_row(row_scales[0], row_sum)
        p, acc_scale, entry = pack_codes(codes, CONFIG.width), row_scales[1], next_entry
        step += 1
    part, part_sums = start_output(p, pipelines.value, step, rounding.ones)
    part, part_sums = warpgroup_mma_wait(0, deps=[part, part_sums])
    acc = add_in(acc, acc_scale, part)
    release(keys, step)
    return Sums(acc, row_sum + row_sums(part_sums), running), step + 1


@gluon.jit
def _attend_in_turn(
    block: Block,
    q_16bit: gl.tensor,
    entry: gl.tuple,
    sums: Sums,
    step: gl.tensor,
    pipelines: Tiles,
    rules: Rules,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Where rows differ, the inner loop takes one run of tiles, whose means come from one product."""
    DIFFER: gl.constexpr = pipelines.means is not None
    acc, row_sum, running = sums
    work, keys, sum_with_repairs = block.work, pipelines.key, row_sum
    position, end = work.begin, gl.maximum(work.end, work.begin + 1)
    wait_ready(keys, step)
    sync_warps()
    while position < end:
        offsets = mean_products(q_16bit, pipelines.means, step) if DIFFER else None
        run_end, more = entry[0] | MEANS - 1, True
        while more:
            products = _start_scores(block.q, keys, step)
            scale, v_scale = tile_scales(
                block.scales, entry, block.row_scale, running, keys.buffers.dtype, DIFFER
            )
            next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
            wait_ready(keys, step + 1)
            offset = tile_offset(offsets, entry, rules) if DIFFER else None
            sync_warps()
            products = warpgroup_mma_wait(0, deps=[products])
            release(keys, step)
            step += 1
            scored = finish_scores(products, scale, work, entry, rules, GROUP, False, DIFFER)
            codes, row_scales, running = softmax_step(scored, offset, v_scale, running, rules)
            part, part_sums = start_output(
                pack_codes(codes, CONFIG.width), pipelines.value, step, rounding.ones
            )
            part, part_sums = warpgroup_mma_wait(0, deps=[part, part_sums])
            tile_sums = row_sums(part_sums)
            if rounding.tau is not None:
                sum_with_repairs = sum_with_repairs * by_row(row_scales[0], row_sum) + tile_sums
                if _needs_repair(tile_sums, sum_with_repairs, work, entry, rules, rounding, GROUP):
                    part, tile_sums = gl.zeros_like(part), gl.zeros_like(tile_sums)
            acc = add_in(acc, row_scales[1], part)
            row_sum = row_sum * by_row(row_scales[0], row_sum) + tile_sums
            entry, position = next_entry, position + 1
            more = (position < end) & (entry[0] <= run_end) if DIFFER else position < end
        if not DIFFER:
            position = end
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
    """Partial tiles come first, if rows differ. Then a step holds keys and the values before them."""
    WIDTH: gl.constexpr = CONFIG.width
    DIFFER: gl.constexpr = pipelines.means is not None
    ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS, 8))
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(KEYS, 16), 2)
    gl.static_assert(not (DIFFER and CONFIG.overlap), "that loop would wait for tiles that never come")

    shape, want_offset = rules.shape, results.lse | results.sinks != 0
    turn, step = 0, 0
    while await_work(queries, turn):
        work = read_work(queries, turn)
        entry = list_entry(rules.lists, work, work.begin, GROUP, CONFIG.groups)
        stats = rounding.stats + work.flat_kv_head.to(gl.int64) * (WIDTH + 2 * gl.cdiv(shape.k_len, KEYS))
        q_16bit = matrix(queries.buffers, GROUP).load(OPERAND) if DIFFER else None
        if pipelines.key_16bit is not None:
            sums, step = attend_partial(
                q_16bit, pipelines.key_16bit, work, step, rules, stats + WIDTH, rounding.spoilt, GROUP, CONFIG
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
            queries, rounding, stats, False if DIFFER else want_offset, GROUP, CONFIG.query_in_registers
        )
        block = Block(work, q, row_scale * rules.scale, stats + WIDTH)
        if CONFIG.overlap:
            sums, step = _attend_overlapped(
                block, entry, sums, step, pipelines, rules, rounding, GROUP, CONFIG
            )
        elif not DIFFER or work.begin < work.end:
            sums, step = _attend_in_turn(
                block, q_16bit, entry, sums, step, pipelines, rules, rounding, GROUP, CONFIG
            )

        acc, row_sum, running = sums
        whole_sum = gl.convert_layout(gl.max(row_sum, 1), ROW, assert_trivial=True)
        weight = gl.where(whole_sum == 0, 0.0, running.v_scale / whole_sum)
        lse = running.anchor + offset * rules.scale, gl.log(whole_sum * (1 / TOP_VALUE))
        store_block(acc, weight, lse, read_work(queries, turn), shape, results, GROUP, CONFIG.groups)
        turn += 1
    tma.store_wait(0)
