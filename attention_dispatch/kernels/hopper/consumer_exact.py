"""A warpgroup's share of the exact forward: 64 query rows against each tile of keys in its list."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from attention_dispatch.compat.gluon_names import sync_warps
from attention_dispatch.kernels.hopper.epilogue import Results, store_block
from attention_dispatch.kernels.hopper.pipeline import (
    Pipeline,
    hidden_zero,
    matrix,
    part_of,
    release,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.scores import (
    Rules,
    accumulator_layout,
    finish_scores,
    quad_layout,
    unit_of,
)
from attention_dispatch.kernels.hopper.tile_scheduler import (
    KEYS,
    ROWS,
    Queries,
    await_work,
    list_entry,
    read_work,
)
from attention_dispatch.kernels.online_softmax import log_row_sum, lowest_score, raise_level, weights_at


@gluon.jit
def start_scores(q: gl.tensor, keys: Pipeline, step: gl.tensor) -> gl.tensor:
    zeros = gl.zeros([ROWS, KEYS], gl.float32, accumulator_layout(KEYS, 16))
    PART: gl.constexpr = keys.buffers.shape[4]
    if q.shape[1] == PART:
        return warpgroup_mma(q, tile_of(keys, step).permute([1, 0]), zeros, use_acc=False, is_async=True)
    else:
        products = zeros
        for part in gl.static_range(keys.buffers.shape[0] // keys.ready.shape[0]):
            k = tile_of(part_of(keys, part), step).permute([1, 0])
            q_part = q.slice(part * PART, PART, 1)
            products = warpgroup_mma(q_part, k, products, use_acc=part > 0, is_async=True)
        return products


@gluon.jit
def _add_in_order(total: gl.tensor | None, terms: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Adds (ROWS, 8, COUNT) `terms` one after another.

    Triton 3.8 sums in a tree. ptxas then leaves additions until the exponentials are done, with nothing
    to hide them.
    """
    if COUNT == 1:
        term = gl.convert_layout(terms.reshape([ROWS, 8]), accumulator_layout(8, 16), assert_trivial=True)
        return term if total is None else total + term
    else:
        first, second = gl.split(terms.reshape([ROWS, 8, 2, COUNT // 2]).permute([0, 1, 3, 2]))
        return _add_in_order(_add_in_order(total, first, COUNT // 2), second, COUNT // 2)


@gluon.jit
def _thread_sums(weights: gl.tensor) -> gl.tensor:
    """Each thread's part of its rows' sums. The four parts of a row are added once, after the last tile."""
    pairs = _add_in_order(None, weights.reshape([ROWS, KEYS // 8, 8]).permute([0, 2, 1]), KEYS // 8)
    sums = gl.sum(pairs.reshape([ROWS, 4, 2]), 2)
    return gl.convert_layout(sums, quad_layout(), assert_trivial=True)


@gluon.jit
def begin_softmax(rules: Rules) -> gl.tuple:
    """Each row's maximum and excess, and each thread's part of its sum, before any key."""
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS, 16)))
    return zeros + lowest_score(unit_of(rules)), zeros, gl.zeros([ROWS, 4], gl.float32, quad_layout())


@gluon.jit
def softmax_step(scored: gl.tuple, running: gl.tuple, rules: Rules) -> gl.tuple:
    """The tile's weights, the factor by which the output so far shrinks, and what was `running`, updated."""
    scores, scale, tile_max = scored
    row_max, excess, sums = running
    BIAS: gl.constexpr = rules.bias.start is not None
    level, row_scale = raise_level(row_max, excess, tile_max * scale if BIAS else tile_max, unit_of(rules))
    weights = weights_at(scores, level.slope * scale if BIAS else level.slope, level.height)
    sums = (
        sums * gl.convert_layout(row_scale, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    )
    return weights, row_scale, (level.row_max, level.excess, sums + _thread_sums(weights))


@gluon.jit
def rescale(acc: gl.tensor, row_scale: gl.tensor) -> gl.tensor:
    row_scale = gl.convert_layout(row_scale, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)[:, None]
    # Marked impure, so that it stays where it is written.
    return gl.inline_asm_elementwise("mul.f32 $0, $1, $2;", "=f,f,f", (acc, row_scale), gl.float32, False, 1)


@gluon.jit
def end_block(
    acc: gl.tensor,
    running: gl.tuple,
    queries: Queries,
    turn: gl.tensor,
    rules: Rules,
    results: Results,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    row_max, excess, sums = running
    row_sum = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout, assert_trivial=True)
    weight = gl.where(row_sum == 0, 0.0, 1 / row_sum)
    lse = row_max * unit_of(rules), log_row_sum(row_sum, excess)
    store_block(acc, weight, lse, read_work(queries, turn), rules.shape, results, GROUP, CONFIG.groups)
    if CONFIG.stages_in_query:
        tma.store_wait(0)
        mbarrier.arrive(queries.free.index(0))


@gluon.jit
def consume_exact(
    queries: Queries,
    keys: Pipeline,
    values: Pipeline,
    rules: Rules,
    results: Results,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = CONFIG.groups
    WIDTH: gl.constexpr = CONFIG.width
    DTYPE: gl.constexpr = queries.buffers.dtype
    SCORES: gl.constexpr = accumulator_layout(KEYS, 16)
    OUT: gl.constexpr = accumulator_layout(WIDTH, 16)
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    ROW: gl.constexpr = gl.SliceLayout(1, SCORES)

    scale = gl.zeros([ROWS], gl.float32, ROW) + rules.scale
    turn, step = 0, 0
    while await_work(queries, turn):
        work = read_work(queries, turn)
        entry = list_entry(rules.lists, work, work.begin, GROUP, GROUPS)
        end = gl.maximum(work.end, work.begin + 1)
        if CONFIG.query_in_registers:
            q = matrix(queries.buffers, GROUP).load(gl.DotOperandLayout(0, SCORES, 2))
            mbarrier.arrive(queries.free.index(0))
        else:
            q = matrix(queries.buffers, GROUP)
        running = begin_softmax(rules)
        acc = gl.zeros([ROWS, WIDTH], gl.float32, OUT)

        wait_ready(keys, step)
        if CONFIG.overlap:
            products = start_scores(q, keys, step)
            next_entry = list_entry(rules.lists, work, work.begin + 1, GROUP, GROUPS)
            wait_ready(keys, step + 1, work.begin + 1 < end)
            sync_warps()
            products = warpgroup_mma_wait(0, deps=[products])
            release(keys, step)
            scored = finish_scores(products, scale, work, entry, rules, GROUP)
            weights, row_scale, running = softmax_step(scored, running, rules)
            p = gl.convert_layout(weights.to(DTYPE), WEIGHTS, assert_trivial=True)
            # Each round starts the next tile's scores and this tile's output. Barriers are read under them.
            for position in range(work.begin + 1, end):
                entry = next_entry
                if CONFIG.part_width:
                    q = matrix(queries.buffers, GROUP + hidden_zero(step))
                products = start_scores(q, keys, step + 1)
                acc = rescale(acc, row_scale)
                wait_ready(values, step)
                acc = warpgroup_mma(p, tile_of(values, step), acc, is_async=True)
                next_entry = list_entry(rules.lists, work, position + 1, GROUP, GROUPS)
                wait_ready(keys, step + 2, position + 1 < end)
                sync_warps()  # Triton wants one in each round; here it costs nothing.
                products = warpgroup_mma_wait(1, deps=[products])
                release(keys, step + 1)
                scored = finish_scores(products, scale, work, entry, rules, GROUP)
                # Waiting here lets the packing fill the gaps between the exponentials.
                acc = warpgroup_mma_wait(0, deps=[acc])
                release(values, step)
                weights, row_scale, running = softmax_step(scored, running, rules)
                p = gl.convert_layout(weights.to(DTYPE), WEIGHTS, assert_trivial=True)
                step += 1
            if not CONFIG.query_in_registers and not CONFIG.stages_in_query:
                mbarrier.arrive(queries.free.index(0))
            acc = rescale(acc, row_scale)
            wait_ready(values, step)
            acc = warpgroup_mma(p, tile_of(values, step), acc)
            release(values, step)
            step += 1
        else:
            for position in range(work.begin, end):
                if not CONFIG.query_in_registers:
                    q = matrix(queries.buffers, GROUP + hidden_zero(step))
                products = start_scores(q, keys, step)
                next_entry = list_entry(rules.lists, work, position + 1, GROUP, GROUPS)
                if CONFIG.value_stages > 1:
                    wait_ready(values, step)
                sync_warps()
                products = warpgroup_mma_wait(0, deps=[products])
                release(keys, step)
                scored = finish_scores(products, scale, work, entry, rules, GROUP)
                weights, row_scale, running = softmax_step(scored, running, rules)
                p = gl.convert_layout(weights.to(DTYPE), WEIGHTS, assert_trivial=True)
                acc = rescale(acc, row_scale)
                if CONFIG.value_stages == 1:
                    wait_ready(values, step)
                acc = warpgroup_mma(p, tile_of(values, step), acc, is_async=True)
                wait_ready(keys, step + 1, position + 1 < end)
                acc = warpgroup_mma_wait(0, deps=[acc])
                release(values, step)
                entry = next_entry
                step += 1
            if not CONFIG.query_in_registers and not CONFIG.stages_in_query:
                mbarrier.arrive(queries.free.index(0))

        end_block(acc, running, queries, turn, rules, results, GROUP, CONFIG)
        turn += 1
    tma.store_wait(0)
