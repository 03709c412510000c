"""A warpgroup's share of the 8-bit forward. `kernels/emulated.py` has the same arithmetic in PyTorch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.kernels.hopper.partial_tiles import (
    attend_partial,
    tile_offset,
    update_offsets,
)
from attention_dispatch.kernels.hopper.pipeline import (
    Ring,
    release,
    sync_warps,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.producer import Tiles
from attention_dispatch.kernels.hopper.results import Results, store_block
from attention_dispatch.kernels.hopper.rounding import Rounding, round_query
from attention_dispatch.kernels.hopper.schedule import (
    EMPTY,
    KEYS,
    ROWS,
    Queries,
    Work,
    await_work,
    list_entry,
    read_work,
)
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
from attention_dispatch.kernels.online_softmax import FLOAT32_MIN


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, keys: Ring, step: gl.tensor) -> gl.tensor:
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


@gluon.jit
def _attend_overlapped(
    query: gl.tuple,
    rings: Tiles,
    work: Work,
    entry: gl.tuple,
    sums: Sums,
    step: gl.tensor,
    rules: Rules,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Each round starts the next tile's scores and this tile's output. All else waits until they run."""
    q, row_scale, scales, q_16bit = query
    acc, total, running = sums
    keys, values = rings.key, rings.value
    INT8: gl.constexpr = keys.buffers.dtype == gl.int8
    DIFFER: gl.constexpr = rings.means is not None
    PRODUCTS: gl.constexpr = rules.bias.start is None and rules.softcap is None
    wait_ready(keys, step)
    update_offsets(rounding.offsets, q_16bit, rings.means, step, entry[0], -1, GROUP)
    products = _start_scores(q, keys, step)
    scale, v_scale = tile_scales(scales, entry, row_scale, running, INT8, DIFFER)
    next_entry = list_entry(rules.lists, work, work.begin + 1, GROUP, CONFIG.groups)
    sync_warps()
    products = warpgroup_mma_wait(0, deps=[products])
    release(keys, step)
    scored = finish_scores(products, scale, work, entry, rules, GROUP, False, DIFFER)
    offset = tile_offset(rounding.offsets, entry[0], rules, GROUP) if DIFFER else None
    codes, shrinks, running = softmax_step(scored, offset, v_scale, running, PRODUCTS)
    total *= by_row(shrinks[0], total)
    p = pack_codes(codes, CONFIG.width)
    step += 1
    wait_ready(keys, step)
    sync_warps()
    for position in range(work.begin + 1, work.end):
        update_offsets(rounding.offsets, q_16bit, rings.means, step, next_entry[0], entry[0], GROUP)
        entry, acc_shrink = next_entry, shrinks[1]
        products = _start_scores(q, keys, step)
        part, part_sums = start_output(p, values, step, rounding.ones)
        scale, v_scale = tile_scales(scales, entry, row_scale, running, INT8, DIFFER)
        next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
        wait_ready(keys, step + 1)
        sync_warps()  # Triton wants one in each round; here it costs nothing.
        products, part, part_sums = warpgroup_mma_wait(0, deps=[products, part, part_sums])
        release(keys, step)
        scored = finish_scores(products, scale, work, entry, rules, GROUP, False, DIFFER)
        acc = add_in(acc, acc_shrink, part)
        own_offset = tile_offset(rounding.offsets, entry[0], rules, GROUP) if DIFFER else None
        codes, shrinks, running = softmax_step(scored, own_offset, v_scale, running, PRODUCTS)
        total = (total + row_sums(part_sums)) * by_row(shrinks[0], total)
        p = pack_codes(codes, CONFIG.width)
        step += 1
    part, part_sums = start_output(p, values, step, rounding.ones)
    part, part_sums = warpgroup_mma_wait(0, deps=[part, part_sums])
    acc = add_in(acc, shrinks[1], part)
    release(values, step)
    return Sums(acc, total + row_sums(part_sums), running), step + 1


@gluon.jit
def _attend_in_turn(
    query: gl.tuple,
    rings: Tiles,
    work: Work,
    entry: gl.tuple,
    sums: Sums,
    step: gl.tensor,
    rules: Rules,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    q, row_scale, scales, q_16bit = query
    acc, total, running = sums
    keys, values = rings.key, rings.value
    INT8: gl.constexpr = keys.buffers.dtype == gl.int8
    DIFFER: gl.constexpr = rings.means is not None
    PRODUCTS: gl.constexpr = rules.bias.start is None and rules.softcap is None
    last_tile, all_total = -1, total
    wait_ready(keys, step)
    sync_warps()
    for position in range(work.begin, gl.maximum(work.end, work.begin + 1)):
        update_offsets(rounding.offsets, q_16bit, rings.means, step, entry[0], last_tile, GROUP)
        products = _start_scores(q, keys, step)
        scale, v_scale = tile_scales(scales, entry, row_scale, running, INT8, DIFFER)
        next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
        wait_ready(values, step + 1)
        sync_warps()
        products = warpgroup_mma_wait(0, deps=[products])
        release(keys, step)
        step += 1
        scored = finish_scores(products, scale, work, entry, rules, GROUP, False, DIFFER)
        offset = tile_offset(rounding.offsets, entry[0], rules, GROUP) if DIFFER else None
        codes, shrinks, running = softmax_step(scored, offset, v_scale, running, PRODUCTS)
        part, part_sums = start_output(pack_codes(codes, CONFIG.width), values, step, rounding.ones)
        part, part_sums = warpgroup_mma_wait(0, deps=[part, part_sums])
        tile_sums = row_sums(part_sums)
        if rounding.tau is not None:
            all_total = all_total * by_row(shrinks[0], total) + tile_sums
            if _needs_repair(tile_sums, all_total, work, entry, rules, rounding, GROUP):
                part, tile_sums = gl.zeros_like(part), gl.zeros_like(tile_sums)
        acc = add_in(acc, shrinks[1], part)
        total = total * by_row(shrinks[0], total) + tile_sums
        last_tile, entry = entry[0], next_entry
    release(values, step)
    return Sums(acc, total, running), step + 1


@gluon.jit
def consume_8bit(
    queries: Queries,
    rings: Tiles,
    rules: Rules,
    results: Results,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    """Partial tiles come first, if rows differ. Then a step holds a tile's keys and the values before them."""
    WIDTH: gl.constexpr = CONFIG.width
    DIFFER: gl.constexpr = rings.means is not None
    ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS, 8))

    shape, want_offset = rules.shape, results.lse | results.sinks != 0
    turn, step = 0, 0
    while await_work(queries, turn):
        work = read_work(queries, turn)
        entry = list_entry(rules.lists, work, work.begin, GROUP, CONFIG.groups)
        stats = rounding.stats + work.flat_kv_head.to(gl.int64) * (WIDTH + 2 * gl.cdiv(shape.k_len, KEYS))
        if rings.key_16bit is not None:
            sums, step = attend_partial(
                queries.buffers,
                rings.key_16bit,
                work,
                step,
                rules,
                stats + WIDTH,
                rounding.spoilt,
                GROUP,
                CONFIG,
            )
        else:
            lowest = gl.full([ROWS], FLOAT32_MIN, gl.float32, ROW)
            zeros = gl.zeros([ROWS, WIDTH], gl.float32, accumulator_layout(WIDTH, 8))
            sums = Sums(
                zeros,
                gl.zeros([ROWS, 4], gl.float32, quad_layout()),
                Running(lowest, lowest, gl.to_tensor(1.0)),
            )
            if DIFFER:  # The exact pass takes them, so that no row's keys have a vote on another row's tiles.
                for position in range(work.begin):
                    partial = list_entry(rules.lists, work, position, GROUP, CONFIG.groups)
                    _leave_for_repair(work, partial, rules, rounding, GROUP)
        keep_in = results.staging if DIFFER else None
        q, row_scale, offset = round_query(
            queries, rounding, stats, want_offset, keep_in, GROUP, CONFIG.query_in_registers
        )
        query = q, row_scale * rules.scale, stats + WIDTH, results.staging
        if not DIFFER or work.begin < work.end:
            if CONFIG.overlap:
                sums, step = _attend_overlapped(
                    query, rings, work, entry, sums, step, rules, rounding, GROUP, CONFIG
                )
            else:
                sums, step = _attend_in_turn(
                    query, rings, work, entry, sums, step, rules, rounding, GROUP, CONFIG
                )

        acc, total, running = sums
        row_total = gl.convert_layout(gl.max(total, 1), ROW, assert_trivial=True)
        weight = gl.where(row_total == 0, 0.0, running.v_scale / row_total)
        lse = running.anchor + offset * rules.scale, gl.log(row_total * (1 / TOP_VALUE))
        store_block(acc, weight, lse, read_work(queries, turn), shape, results, GROUP)
        turn += 1
    tma.store_wait(0)
