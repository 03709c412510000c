"""A warpgroup's share of the 8-bit forward. `kernels/emulated.py` has the same arithmetic in PyTorch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.kernels.hopper.pipeline import (
    Ring,
    release,
    sync_warps,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.results import Results, store_block
from attention_dispatch.kernels.hopper.rounding import Rounding, round_query
from attention_dispatch.kernels.hopper.schedule import (
    KEYS,
    ROWS,
    Queries,
    Work,
    await_work,
    list_entry,
    read_work,
)
from attention_dispatch.kernels.hopper.scores import (
    LOWEST,
    Rules,
    accumulator_layout,
    finish_scores,
    quad_layout,
)
from attention_dispatch.kernels.hopper.softmax_8bit import (
    TOP_VALUE,
    Running,
    add_in,
    by_row,
    pack_codes,
    row_sums,
    softmax_step,
    start_output,
    tile_scales,
)


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, keys: Ring, step: gl.tensor) -> gl.tensor:
    DTYPE: gl.constexpr = gl.int32 if q.dtype == gl.int8 else gl.float32
    zeros = gl.zeros([ROWS, KEYS], DTYPE, accumulator_layout(KEYS, 8))
    return warpgroup_mma(q, tile_of(keys, step).permute([1, 0]), zeros, use_acc=False, is_async=True)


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
        flat_head = (work.batch * shape.heads + work.head).to(gl.int64)
        row_tile = flat_head * gl.cdiv(shape.q_len, ROWS) + row // ROWS
        gl.store(rounding.repairs + row_tile * gl.cdiv(shape.k_len, KEYS) + entry[0], entry[1])
    return repair


@gluon.jit
def consume_8bit(
    queries: Queries,
    keys: Ring,
    values: Ring,
    rules: Rules,
    results: Results,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = CONFIG.groups
    WIDTH: gl.constexpr = CONFIG.width
    OUT: gl.constexpr = accumulator_layout(WIDTH, 8)
    ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS, 8))

    shape, want_offset = rules.shape, results.lse | results.sinks != 0
    turn, step = 0, 0
    while await_work(queries, turn):
        work = read_work(queries, turn)
        entry = list_entry(rules.lists, work, work.begin, GROUP, GROUPS)
        end = gl.maximum(work.end, work.begin + 1)
        stats = rounding.stats + work.flat_kv_head.to(gl.int64) * (WIDTH + 2 * gl.cdiv(shape.k_len, KEYS))
        q, row_scale, offset = round_query(
            queries, rounding, stats, want_offset, GROUP, CONFIG.query_in_registers
        )
        row_scale *= rules.log2_scale
        lowest = gl.full([ROWS], LOWEST, gl.float32, ROW)
        running = Running(lowest, lowest, 0.0)
        acc = gl.zeros([ROWS, WIDTH], gl.float32, OUT)
        total = gl.zeros([ROWS, 4], gl.float32, quad_layout())

        # A step of the rings holds one tile's keys and the values of the tile before.
        wait_ready(keys, step)
        if CONFIG.overlap:
            products = _start_scores(q, keys, step)
            scale, v_scale = tile_scales(stats + WIDTH, entry[0], row_scale)
            next_entry = list_entry(rules.lists, work, work.begin + 1, GROUP, GROUPS)
            sync_warps()
            products = warpgroup_mma_wait(0, deps=[products])
            release(keys, step)
            scored = finish_scores(products, scale, work, entry, rules, GROUP)
            codes, shrinks, running = softmax_step(scored, v_scale, running)
            p = pack_codes(codes, WIDTH)
            step += 1
            wait_ready(keys, step)
            sync_warps()
            # Each round starts the next tile's scores and this tile's output. All else waits until they run.
            for position in range(work.begin + 1, end):
                entry, acc_shrink = next_entry, shrinks[1]
                products = _start_scores(q, keys, step)
                part, sums = start_output(p, values, step, rounding.ones)
                scale, v_scale = tile_scales(stats + WIDTH, entry[0], row_scale)
                next_entry = list_entry(rules.lists, work, position + 1, GROUP, GROUPS)
                wait_ready(keys, step + 1)
                sync_warps()  # Triton wants one in each round; here it costs nothing.
                products, part, sums = warpgroup_mma_wait(0, deps=[products, part, sums])
                release(keys, step)
                scored = finish_scores(products, scale, work, entry, rules, GROUP)
                acc = add_in(acc, acc_shrink, part)
                codes, shrinks, running = softmax_step(scored, v_scale, running)
                total = (total + row_sums(sums)) * by_row(shrinks[0], total)
                p = pack_codes(codes, WIDTH)
                step += 1
            part, sums = start_output(p, values, step, rounding.ones)
            part, sums = warpgroup_mma_wait(0, deps=[part, sums])
            acc = add_in(acc, shrinks[1], part)
            total += row_sums(sums)
        else:
            all_total = total
            sync_warps()
            for position in range(work.begin, end):
                products = _start_scores(q, keys, step)
                scale, v_scale = tile_scales(stats + WIDTH, entry[0], row_scale)
                next_entry = list_entry(rules.lists, work, position + 1, GROUP, GROUPS)
                wait_ready(values, step + 1)
                sync_warps()
                products = warpgroup_mma_wait(0, deps=[products])
                release(keys, step)
                step += 1
                scored = finish_scores(products, scale, work, entry, rules, GROUP)
                codes, shrinks, running = softmax_step(scored, v_scale, running)
                part, sums = start_output(pack_codes(codes, WIDTH), values, step, rounding.ones)
                part, sums = warpgroup_mma_wait(0, deps=[part, sums])
                tile_sums = row_sums(sums)
                if rounding.tau is not None:
                    all_total = all_total * by_row(shrinks[0], total) + tile_sums
                    if _needs_repair(tile_sums, all_total, work, entry, rules, rounding, GROUP):
                        part, tile_sums = gl.zeros_like(part), gl.zeros_like(tile_sums)
                acc = add_in(acc, shrinks[1], part)
                total = total * by_row(shrinks[0], total) + tile_sums
                entry = next_entry
        release(values, step)
        step += 1

        row_total = gl.convert_layout(gl.max(total, 1), ROW, assert_trivial=True)
        weight = gl.where(row_total == 0, 0.0, running.v_scale / row_total)
        lse_base2 = running.anchor + gl.log2(row_total * (1 / TOP_VALUE)) + offset * rules.log2_scale
        store_block(acc, weight, lse_base2, read_work(queries, turn), shape, results, GROUP)
        turn += 1
    tma.store_wait(0)
