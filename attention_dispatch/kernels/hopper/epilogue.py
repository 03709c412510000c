"""Writes a block's output and log-sum-exp, and combines the blocks of a split-KV wave."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attention_dispatch.compat.gluon_names import sync_warps, tma_store
from attention_dispatch.kernels.hopper.pipeline import matrix
from attention_dispatch.kernels.hopper.scores import HIDDEN
from attention_dispatch.kernels.hopper.tile_scheduler import KEYS, ROWS, Shape, Work
from attention_dispatch.kernels.online_softmax import FLOAT32_MIN, add_sink
from attention_dispatch.kernels.views import Rows


class Results(NamedTuple):
    """`lse` and `sinks` are addresses, 0 when absent, which spares a compiled variant for each."""

    out: tma.tensor_descriptor
    split_out: tma.tensor_descriptor
    staging: gl.shared_memory_descriptor
    lse: gl.tensor
    split_lse: gl.tensor
    sinks: gl.tensor


@gluon.jit
def store_block(
    acc: gl.tensor,
    weight: gl.tensor,
    lse: gl.tuple,
    work: Work,
    shape: Shape,
    results: Results,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> None:
    """Stores `acc * weight`. In a row with no key, `weight` is 0 and the log-sum-exp is -inf.

    That comes in two parts, the row's maximum and the rest, since a huge one would swallow a split's weight.
    """
    FLOATS: gl.constexpr = gl.pointer_type(gl.float32)
    OWN: gl.constexpr = results.staging.shape[0] // GROUPS * GROUP
    row_max, log_sum = lse
    if (results.sinks != 0) & (work.slot < 0):
        share, row_max, log_sum = add_sink(row_max, log_sum, gl.load(results.sinks.to(FLOATS) + work.head))
        weight *= share
    weight = gl.convert_layout(weight, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)
    out = (acc * weight[:, None]).to(results.out.dtype)
    tma.store_wait(0)
    sync_warps()
    matrix(results.staging, OWN).store(out)
    fence_async_shared()
    sync_warps()
    rows = GROUP * ROWS + gl.arange(0, ROWS, row_max.type.layout)
    if work.slot < 0:
        at = (work.batch, work.head, work.row + GROUP * ROWS, 0)
        tma_store(results.out, at, results.staging.index(OWN))
        if results.lse != 0:
            first = (work.batch * shape.heads + work.head).to(gl.int64) * shape.q_len + work.row
            gl.store(results.lse.to(FLOATS) + first + rows, row_max + log_sum, work.row + rows < shape.q_len)
    else:
        at = (0, work.slot, GROUP * ROWS, 0)
        tma_store(results.split_out, at, results.staging.index(OWN))
        pairs = results.split_lse.to(FLOATS) + 2 * (work.slot * GROUPS * ROWS + rows)
        gl.store(pairs, row_max)
        gl.store(pairs + 1, log_sum)


@triton.jit
def combine_kernel(
    split_out: tl.tensor,
    out: Rows,
    split_lse: tl.int64,
    lse: tl.int64,
    sinks: tl.int64,
    heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    whole: tl.int32,
    share: tl.int32,
    BLOCK_ROWS: tl.constexpr,
    STRIP: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """One program for each strip of rows of each split item."""
    FLOATS: tl.constexpr = tl.pointer_type(tl.float32)
    tail_item, blocks, k_tiles = tl.program_id(0), tl.cdiv(q_len, BLOCK_ROWS), tl.cdiv(k_len, KEYS)
    flat_head, block = (whole + tail_item) // blocks, blocks - 1 - (whole + tail_item) % blocks
    within, dims = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[:, None], tl.arange(0, WIDTH)[None, :]
    rows = block * BLOCK_ROWS + within
    tl.extra.cuda.gdc_wait()
    sink = tl.load(sinks.to(FLOATS) + flat_head % heads, sinks != 0, HIDDEN)
    row_max = tl.zeros([STRIP, 1], tl.float32) + tl.maximum(sink, FLOAT32_MIN)
    row_sum, acc = tl.exp(sink - row_max), tl.zeros([STRIP, WIDTH], tl.float32)
    first, last = tail_item * k_tiles // share, ((tail_item + 1) * k_tiles - 1) // share
    for program in tl.range(first, last + 1, loop_unroll_factor=4):
        at = (program + tail_item) * BLOCK_ROWS + within
        part_max, log_sum = tl.load(split_lse.to(FLOATS) + 2 * at), tl.load(split_lse.to(FLOATS) + 2 * at + 1)
        part = tl.load(split_out + at * WIDTH + dims)
        new_max = tl.maximum(row_max, part_max)
        row_scale, weight = tl.exp(row_max - new_max), tl.exp(part_max - new_max + log_sum)
        acc, row_sum, row_max = acc * row_scale + part * weight, row_sum * row_scale + weight, new_max
    at = flat_head // heads * out.batch_stride + flat_head % heads * out.head_stride + rows * out.row_stride
    tl.store(
        out.start + at * 8 + dims,
        acc * tl.where(row_sum == 0, 0.0, 1 / row_sum),
        (rows < q_len) & (dims < DIM),
    )
    lse_at = lse.to(FLOATS) + flat_head.to(tl.int64) * q_len + rows
    tl.store(lse_at, row_max + tl.log(row_sum), (rows < q_len) & (lse != 0))
