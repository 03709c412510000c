"""The running softmax in 8 bits: scores become e4m3 codes with no exponential, and are summed by tile."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
)

from attention_dispatch.kernels.fp8 import constants
from attention_dispatch.kernels.hopper.pipeline import (
    Pipeline,
    tile_of,
)
from attention_dispatch.kernels.hopper.scores import (
    Rules,
    accumulator_layout,
    quad_layout,
)
from attention_dispatch.kernels.hopper.tile_scheduler import EMPTY, KEYS, ROWS
from attention_dispatch.kernels.online_softmax import FLOAT32_MIN, LOG2_E

TOP_NATS = gl.constexpr(constants.TOP_CODE / constants.CODES_PER_NAT)
TOP_VALUE = gl.constexpr(constants.TOP_VALUE)
ANCHOR_SLACK = gl.constexpr(constants.ANCHOR_SLACK)
# Times the least subnormal half: the bits of such a half are the code itself.
CODE_UNIT = gl.constexpr(constants.CODES_PER_NAT * 2.0**-24)
_TINY = gl.constexpr(constants.TINY)
# At this scale or more a hidden integer is 15 octaves under any product, where a probability's code is zero.
# Under it no product reaches 1/64.
_LEAST_INTEGER_SCALE = gl.constexpr(2.0**-27)
# One multiply-add takes a row's maximum off and puts the top code on. Past this, it rounds the code away.
_FINE_LOGITS = gl.constexpr(2.0**20)
_FINE_PRODUCT_SCALE = gl.constexpr(2.0**-4)  # Keeps every product of 8-bit rows near that, or under it.
_KEEP_NAN = gl.constexpr(tl.PropagateNan.ALL)


class Running(NamedTuple):
    """Sums are kept relative to `anchor`, the last tile's maximum, in units of that tile's value scale."""

    row_max: gl.tensor
    anchor: gl.tensor
    v_scale: gl.tensor


class Sums(NamedTuple):
    """Each row's weighted values, and its weights, in each of the four threads that share the row."""

    acc: gl.tensor
    row_sum: gl.tensor
    running: Running


@gluon.jit
def prefetch_scales(scales: gl.tensor, k_len: gl.tensor) -> None:
    """Those of a head's first 512 tiles. The loop has too little to do between reading one and using it."""
    sectors = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    at = scales + gl.minimum(8 * sectors, 2 * gl.cdiv(k_len, KEYS) - 1)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [at], gl.int32, False, 1)


@gluon.jit
def tile_scales(
    scales: gl.tensor,
    entry: gl.tuple,
    row_scale: gl.tensor,
    running: Running,
    DTYPE: gl.constexpr,
    ROWS_DIFFER: gl.constexpr,
) -> gl.tuple:
    tile, state = entry
    k_scale, v_scale = gl.load(scales + 2 * tile), gl.load(scales + 2 * tile + 1)
    if ROWS_DIFFER:  # The tile may be here for another group's sake, and hold anything.
        k_scale, v_scale = (
            gl.where(state == EMPTY, 1.0, k_scale),
            gl.where(state == EMPTY, running.v_scale, v_scale),
        )
    # Never zero, or a hidden score of -inf would become NaN.
    return gl.maximum(
        row_scale * k_scale, _LEAST_INTEGER_SCALE if gl.int8 == DTYPE else _TINY, _KEEP_NAN
    ), v_scale


@gluon.jit
def softmax_step(
    scored: gl.tuple, offset: gl.tensor, v_scale: gl.tensor, running: Running, rules: Rules
) -> gl.tuple:
    """Returns the tile's codes, the factors for the sums and for the output so far, and the new state.

    `offset`, if any, is added to all of a row's logits.
    """
    PRODUCTS: gl.constexpr = rules.bias.start is None and rules.softcap is None
    scores, unit, maxima = scored
    # An explicit multiply-add, so that the compiler fuses its product with nothing else and ties stay ties.
    tile_max = gl.fma(maxima, unit, gl.zeros_like(unit) if offset is None else offset)
    anchor = gl.maximum(tile_max, running.row_max - ANCHOR_SLACK, _KEEP_NAN)
    maxima = gl.maximum(maxima, FLOAT32_MIN)
    # Huge logits are flattened, but only so far that 8 bits could not have told them apart.
    slope = gl.minimum(unit, _FINE_PRODUCT_SCALE if PRODUCTS else _FINE_LOGITS / gl.abs(maxima)) * CODE_UNIT
    start = (tile_max - anchor) * CODE_UNIT + (-maxima * slope + TOP_NATS * CODE_UNIT)
    codes = scores * slope[:, None] + start[:, None]
    row_max = gl.maximum(running.row_max, tile_max)
    row_scale = gl.exp2((running.anchor - anchor) * LOG2_E)
    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [v_scale], gl.float32, True, 1)
    return codes, (row_scale, row_scale * (running.v_scale * inverse)), Running(row_max, anchor, v_scale)


@gluon.jit
def pack_codes(codes: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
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
def start_output(
    p: gl.tensor, values: Pipeline, step: gl.tensor, ones: gl.shared_memory_descriptor
) -> gl.tuple:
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
def row_sums(sums: gl.tensor) -> gl.tensor:
    # Every column is the same, so each thread takes its own first one and nothing crosses lanes.
    return gl.convert_layout(gl.split(sums.reshape([ROWS, 4, 2]))[0], quad_layout(), assert_trivial=True)


@gluon.jit
def by_row(factor: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(factor, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def add_in(acc: gl.tensor, row_scale: gl.tensor, part: gl.tensor) -> gl.tensor:
    # Marked impure, or LLVM delays it until `part` is being written again, and both copies need registers.
    operands = (acc, by_row(row_scale, acc), part)
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)
