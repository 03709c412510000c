"""Rounds a block of queries to 8 bits inside the kernel, and holds what the 8-bit forward adds."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
)

from attention_dispatch.compat.gluon_names import sync_warps
from attention_dispatch.kernels.fp8 import constants
from attention_dispatch.kernels.fp8.quantise import scale_for
from attention_dispatch.kernels.hopper.pipeline import matrix
from attention_dispatch.kernels.hopper.scores import accumulator_layout, row_max
from attention_dispatch.kernels.hopper.tile_scheduler import KEYS, ROWS, Queries

INT8_MAX = gl.constexpr(constants.INT8_MAX)
FP8_MAX = gl.constexpr(constants.FP8_MAX)
ROUNDER = gl.constexpr(constants.ROUNDER)


class Rounding(NamedTuple):
    """What the 8-bit forward needs beyond the exact one. `tau` and `repairs` are None without repair.

    `spoilt` is that of `Quantised`, and `log_counts` that of any `StandIns`.
    """

    stats: gl.tensor
    spoilt: gl.tensor
    queries: gl.shared_memory_descriptor
    ones: gl.shared_memory_descriptor
    tau: gl.tensor
    repairs: gl.tensor
    log_counts: gl.tensor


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
def round_query(
    queries: Queries,
    rounding: Rounding,
    stats: gl.tensor,
    want_offset: gl.tensor,
    GROUP: gl.constexpr,
    IN_REGISTERS: gl.constexpr,
    RELEASE: gl.constexpr,
) -> gl.tuple:
    """This group's rows in 8 bits, their scales, and their products with the key mean."""
    WIDTH: gl.constexpr = rounding.queries.shape[2]
    INT8: gl.constexpr = rounding.queries.dtype == gl.int8
    LAYOUT: gl.constexpr = _query_layout(WIDTH, 4 if IN_REGISTERS else 8)
    SCORES: gl.constexpr = accumulator_layout(KEYS, 8)
    q = matrix(queries.buffers, GROUP).load(LAYOUT).to(gl.float32)
    if RELEASE:
        mbarrier.arrive(queries.free.index(0))
    # As integers, NaN is above every number.
    amax = row_max(q.to(gl.int32, bitcast=True) & 0x7FFFFFFF).to(gl.float32, bitcast=True)
    scale = scale_for(amax, INT8_MAX if INT8 else FP8_MAX)
    if INT8:
        codes = (q * (1 / scale)[:, None] + ROUNDER).to(gl.int32, bitcast=True).to(gl.int8)
    else:
        codes = (q * (1 / scale)[:, None]).to(gl.float8e4nv)
    if IN_REGISTERS:
        operand = gl.convert_layout(codes, gl.DotOperandLayout(0, SCORES, 4), assert_trivial=True)
    else:
        operand = rounding.queries.index(GROUP)
        operand.store(codes)
        fence_async_shared()
        sync_warps()
    scale = gl.convert_layout(scale, gl.SliceLayout(1, SCORES), assert_trivial=True)
    offset = gl.zeros_like(scale)
    if want_offset:
        mean = gl.load(stats + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT)))[None, :]
        offset = gl.convert_layout(gl.sum(q * mean, 1), scale.type.layout, assert_trivial=True)
    return operand, scale, offset
