"""A warpgroup's share of the 8-bit forward. `kernels/emulated.py` has the same arithmetic in PyTorch."""

import math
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

from attention_dispatch.kernels import eight_bit
from attention_dispatch.kernels.hopper.pipeline import (
    Ring,
    matrix,
    release,
    sync_warps,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.results import Results, store_block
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
    row_max,
)

INT8_MAX = gl.constexpr(eight_bit.INT8_MAX)
FP8_MAX = gl.constexpr(eight_bit.FP8_MAX)
TINY = gl.constexpr(eight_bit.TINY)
ROUNDER = gl.constexpr(eight_bit.ROUNDER)
TOP_OCTAVES = gl.constexpr(eight_bit.TOP_CODE / 8)
TOP_VALUE = gl.constexpr(eight_bit.TOP_VALUE)
ANCHOR_SLACK = gl.constexpr(eight_bit.ANCHOR_SLACK)
# Eight codes to an octave, times the least subnormal half: the bits of such a half are the code itself.
CODE_UNIT = gl.constexpr(8 * 2.0**-24)


class Rounding(NamedTuple):
    """What the 8-bit forward needs beyond the exact one. `tau` and `repairs` are None without repair."""

    stats: gl.tensor
    queries: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor
    tau: gl.tensor
    repairs: gl.tensor


class Running(NamedTuple):
    """Sums are kept relative to `anchor`, the last tile's top, and in units of that tile's value scale."""

    top: gl.tensor
    anchor: gl.tensor
    v_scale: gl.tensor


@gluon.jit
def rounding_buffers(k_desc: tma.tensor_descriptor, GROUPS: gl.constexpr) -> gl.tuple:
    WIDTH: gl.constexpr = k_desc.block_shape[3]
    queries = gl.allocate_shared_memory(k_desc.dtype, [GROUPS, ROWS, WIDTH], gl.NVMMASharedLayout(WIDTH, 8))
    # 0x38 is 1.0 in e4m3. Written as bits: converting the constant 1.0 gave half the right sum.
    bits = gl.full([8, KEYS], 0x38, gl.uint8, gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
    ones = bits.to(gl.float8e4nv, bitcast=True)
    ones = gl.allocate_shared_memory(gl.float8e4nv, [8, KEYS], gl.NVMMASharedLayout(128, 8), ones)
    return queries, ones


@gluon.constexpr_function
def _query_layout(width: int, neighbours: int) -> gl.DistributedLinearLayout:
    """The accumulator's rows, so that row scales need no exchange. An 8-bit operand has 4 `neighbours`."""
    columns, near = [[0, 2**bit] for bit in range(int(math.log2(width)))], int(math.log2(neighbours))
    registers = [*columns[:near], [8, 0], *columns[near + 2 :]]
    lanes = [*columns[near : near + 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def _round_query(
    queries: Queries,
    rounding: Rounding,
    stats: gl.tensor,
    want_offset: gl.tensor,
    GROUP: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
) -> gl.tuple:
    """This group's rows in 8 bits, their scales, and their products with the key mean."""
    WIDTH: gl.constexpr = rounding.queries.shape[2]
    INT8: gl.constexpr = rounding.queries.dtype == gl.int8
    LAYOUT: gl.constexpr = _query_layout(WIDTH, 4 if IN_REGISTERS else 8)
    SCORES: gl.constexpr = accumulator_layout(KEYS, 8)
    q = matrix(queries.buffers, GROUP).load(LAYOUT).to(gl.float32)
    mbarrier.arrive(queries.free.index(0))
    top = row_max(gl.abs(q))
    scale = gl.where(top == 0, 1.0, gl.maximum(top, TINY)) * (1 / (INT8_MAX if INT8 else FP8_MAX))
    if INT8:
        shifted = q * (1 / scale)[:, None] + ROUNDER
        codes, rounded = shifted.to(gl.int32, bitcast=True).to(gl.int8), shifted - ROUNDER
    else:
        codes = (q * (1 / scale)[:, None]).to(gl.float8e4nv)
        rounded = codes.to(gl.float32)
    if IN_REGISTERS:
        operand = gl.convert_layout(codes, gl.DotOperandLayout(0, SCORES, 4), assert_trivial=True)
    else:
        operand = rounding.queries.index(GROUP)
        operand.store(codes)
        fence_async_shared()
        sync_warps()
    offset = gl.zeros_like(scale)
    if want_offset:
        mean = gl.load(stats + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT)))[None, :]
        # The backward sees the rounded query, but repaired tiles are merged with exact ones.
        offset = gl.sum(rounded * mean, 1) * scale if rounding.tau is None else gl.sum(q * mean, 1)
    scale = gl.convert_layout(scale, gl.SliceLayout(1, SCORES), assert_trivial=True)
    return operand, scale, gl.convert_layout(offset, gl.SliceLayout(1, SCORES), assert_trivial=True)


@gluon.jit
def _start_scores(q: gl.shared_memory_descriptor, keys: Ring, step: gl.tensor) -> gl.tensor:
    zeros = gl.zeros(
        [ROWS, KEYS], gl.int32 if q.dtype == gl.int8 else gl.float32, accumulator_layout(KEYS, 8)
    )
    return warpgroup_mma(q, tile_of(keys, step).permute([1, 0]), zeros, use_acc=False, is_async=True)


@gluon.jit
def _tile_scales(scales: gl.tensor, tile: gl.tensor, row_scale: gl.tensor) -> gl.tuple:
    # Never zero, or a hidden score of -inf would become NaN.
    return gl.maximum(row_scale * gl.load(scales + 2 * tile), TINY), gl.load(scales + 2 * tile + 1)


@gluon.jit
def _softmax_step(scored: gl.tuple, v_scale: gl.tensor, running: Running) -> gl.tuple:
    """Returns the tile's codes, the factors for the sums and for the output so far, and the new state."""
    scores, scale, tile_top = scored
    top = gl.maximum(running.top, tile_top)
    anchor = gl.maximum(tile_top, top - ANCHOR_SLACK)
    codes = scores * (scale * CODE_UNIT)[:, None] + ((TOP_OCTAVES - anchor) * CODE_UNIT)[:, None]
    shrink = gl.exp2(running.anchor - anchor)
    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [v_scale], gl.float32, True, 1)
    return codes, (shrink, shrink * (running.v_scale * inverse)), Running(top, anchor, v_scale)


@gluon.jit
def _pack(codes: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """Rounds, clamps at zero, and packs each four codes into the first's word; ptxas drops the other three.

    They stay words until used, since an 8-bit tensor carried round a loop is taken apart byte by byte. No
    value changes thread, as the quantiser reordered the keys.
    """
    codes = codes.reshape([ROWS, KEYS // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([ROWS, KEYS])
    codes = gl.convert_layout(
        codes, gl.DotOperandLayout(0, accumulator_layout(WIDTH, 8), 4), assert_trivial=True
    )
    return gl.inline_asm_elementwise(
        "{.reg .b32 a, b; cvt.rn.relu.f16x2.f32 a, $5, $4; cvt.rn.relu.f16x2.f32 b, $7, $6;"
        " prmt.b32 $0, a, b, 0x6420; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;}",
        "=r,=r,=r,=r,r,r,r,r",
        [codes],
        dtype=gl.int32,
        is_pure=True,
        pack=4,
    )


@gluon.jit
def _start_output(p: gl.tensor, values: Ring, step: gl.tensor, ones: gl.shared_memory_descriptor) -> gl.tuple:
    """One tile's weighted values and, from a product with ones, the sums of its rounded weights.

    8-bit tensor cores truncate as they add, so they only ever sum one tile.
    """
    THIN: gl.constexpr = accumulator_layout(8, 8)
    p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [p], gl.uint8, True, 4)
    p = p.to(gl.float8e4nv, bitcast=True)
    WIDTH: gl.constexpr = values.buffers.shape[3]
    part = gl.zeros([ROWS, WIDTH], gl.float32, accumulator_layout(WIDTH, 8))
    part = warpgroup_mma(p, tile_of(values, step).permute([1, 0]), part, use_acc=False, is_async=True)
    p = gl.convert_layout(p, gl.DotOperandLayout(0, THIN, 4), assert_trivial=True)
    sums = gl.zeros([ROWS, 8], gl.float32, THIN)
    return part, warpgroup_mma(p, ones.permute([1, 0]), sums, use_acc=False, is_async=True)


@gluon.jit
def _row_sums(sums: gl.tensor) -> gl.tensor:
    # Every column is the same, so each thread takes its own first one and nothing crosses lanes.
    return gl.convert_layout(gl.split(sums.reshape([ROWS, 4, 2]))[0], quad_layout(), assert_trivial=True)


@gluon.jit
def _by_row(factor: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factor, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _add_in(acc: gl.tensor, shrink: gl.tensor, part: gl.tensor) -> gl.tensor:
    # Marked impure, or LLVM delays it until `part` is being written again, and both copies need registers.
    operands = (acc, _by_row(shrink, acc), part)
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)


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
        row_tile = (work.batch * shape.heads + work.head).to(gl.int64) * gl.cdiv(
            shape.q_len, ROWS
        ) + row // ROWS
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
        q, row_scale, offset = _round_query(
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
            scale, v_scale = _tile_scales(stats + WIDTH, entry[0], row_scale)
            next_entry = list_entry(rules.lists, work, work.begin + 1, GROUP, GROUPS)
            sync_warps()
            products = warpgroup_mma_wait(0, deps=[products])
            release(keys, step)
            scored = finish_scores(products, scale, work, entry, rules, GROUP)
            codes, shrinks, running = _softmax_step(scored, v_scale, running)
            p = _pack(codes, WIDTH)
            step += 1
            wait_ready(keys, step)
            sync_warps()
            # Each round starts the next tile's scores and this tile's output. All else waits until they run.
            for position in range(work.begin + 1, end):
                entry, acc_shrink = next_entry, shrinks[1]
                products = _start_scores(q, keys, step)
                part, sums = _start_output(p, values, step, rounding.ones)
                scale, v_scale = _tile_scales(stats + WIDTH, entry[0], row_scale)
                next_entry = list_entry(rules.lists, work, position + 1, GROUP, GROUPS)
                wait_ready(keys, step + 1)
                sync_warps()  # Triton wants one in each round; here it costs nothing.
                products, part, sums = warpgroup_mma_wait(0, deps=[products, part, sums])
                release(keys, step)
                scored = finish_scores(products, scale, work, entry, rules, GROUP)
                acc = _add_in(acc, acc_shrink, part)
                codes, shrinks, running = _softmax_step(scored, v_scale, running)
                total = (total + _row_sums(sums)) * _by_row(shrinks[0], total)
                p = _pack(codes, WIDTH)
                step += 1
            part, sums = _start_output(p, values, step, rounding.ones)
            part, sums = warpgroup_mma_wait(0, deps=[part, sums])
            acc = _add_in(acc, shrinks[1], part)
            total += _row_sums(sums)
        else:
            all_total = total
            sync_warps()
            for position in range(work.begin, end):
                products = _start_scores(q, keys, step)
                scale, v_scale = _tile_scales(stats + WIDTH, entry[0], row_scale)
                next_entry = list_entry(rules.lists, work, position + 1, GROUP, GROUPS)
                wait_ready(values, step + 1)
                sync_warps()
                products = warpgroup_mma_wait(0, deps=[products])
                release(keys, step)
                step += 1
                scored = finish_scores(products, scale, work, entry, rules, GROUP)
                codes, shrinks, running = _softmax_step(scored, v_scale, running)
                part, sums = _start_output(_pack(codes, WIDTH), values, step, rounding.ones)
                part, sums = warpgroup_mma_wait(0, deps=[part, sums])
                tile_sums = _row_sums(sums)
                if rounding.tau is not None:
                    all_total = all_total * _by_row(shrinks[0], total) + tile_sums
                    if _needs_repair(tile_sums, all_total, work, entry, rules, rounding, GROUP):
                        part, tile_sums = gl.zeros_like(part), gl.zeros_like(tile_sums)
                acc = _add_in(acc, shrinks[1], part)
                total = total * _by_row(shrinks[0], total) + tile_sums
                entry = next_entry
        release(values, step)
        step += 1

        row_total = gl.convert_layout(gl.max(total, 1), ROW, assert_trivial=True)
        weight = gl.where(row_total == 0, 0.0, running.v_scale / row_total)
        lse_base2 = running.anchor + gl.log2(row_total * (1 / TOP_VALUE)) + offset * rules.log2_scale
        store_block(acc, weight, lse_base2, read_work(queries, turn), shape, results, GROUP)
        turn += 1
    tma.store_wait(0)
