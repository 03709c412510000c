"""The running softmax in 8 bits: scores become e4m3 codes with no exponential, and are summed by tile."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    warpgroup_mma,
)

from attention_dispatch.kernels import eight_bit
from attention_dispatch.kernels.hopper.pipeline import (
    Ring,
    tile_of,
)
from attention_dispatch.kernels.hopper.rounding import TINY
from attention_dispatch.kernels.hopper.schedule import (
    KEYS,
    ROWS,
)
from attention_dispatch.kernels.hopper.scores import (
    accumulator_layout,
    quad_layout,
)

TOP_OCTAVES = gl.constexpr(eight_bit.TOP_CODE / 8)
TOP_VALUE = gl.constexpr(eight_bit.TOP_VALUE)
ANCHOR_SLACK = gl.constexpr(eight_bit.ANCHOR_SLACK)
# Eight codes to an octave, times the least subnormal half: the bits of such a half are the code itself.
CODE_UNIT = gl.constexpr(8 * 2.0**-24)


class Running(NamedTuple):
    """Sums are kept relative to `anchor`, the last tile's top, and in units of that tile's value scale."""

    top: gl.tensor
    anchor: gl.tensor
    v_scale: gl.tensor


@gluon.jit
def tile_scales(scales: gl.tensor, tile: gl.tensor, row_scale: gl.tensor) -> gl.tuple:
    # Never zero, or a hidden score of -inf would become NaN.
    return gl.maximum(row_scale * gl.load(scales + 2 * tile), TINY), gl.load(scales + 2 * tile + 1)


@gluon.jit
def softmax_step(scored: gl.tuple, v_scale: gl.tensor, running: Running) -> gl.tuple:
    """Returns the tile's codes, the factors for the sums and for the output so far, and the new state."""
    scores, scale, tile_top = scored
    top = gl.maximum(running.top, tile_top)
    anchor = gl.maximum(tile_top, top - ANCHOR_SLACK)
    codes = scores * (scale * CODE_UNIT)[:, None] + ((TOP_OCTAVES - anchor) * CODE_UNIT)[:, None]
    shrink = gl.exp2(running.anchor - anchor)
    inverse = gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [v_scale], gl.float32, True, 1)
    return codes, (shrink, shrink * (running.v_scale * inverse)), Running(top, anchor, v_scale)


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
def start_output(p: gl.tensor, values: Ring, step: gl.tensor, ones: gl.shared_memory_descriptor) -> gl.tuple:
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
def add_in(acc: gl.tensor, shrink: gl.tensor, part: gl.tensor) -> gl.tensor:
    # Marked impure, or LLVM delays it until `part` is being written again, and both copies need registers.
    operands = (acc, by_row(shrink, acc), part)
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", operands, gl.float32, False, 1)
