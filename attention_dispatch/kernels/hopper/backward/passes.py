"""The passes before and after the backward kernel. Each program has one tile of the float32 sums.

The first `places` tiles sum dQ, by batch, head and row tile. The rest sum dK and dV of the shared items.
"""

import math

import triton
import triton.language as tl

from attention_dispatch.kernels.hopper.backward.layout import HALF, KEYS, ROWS, SPILL_TILES, Order, locate
from attention_dispatch.kernels.online_softmax import replay_start
from attention_dispatch.kernels.runtime.signature import Unaligned
from attention_dispatch.kernels.views import Rows

_HIDDEN = tl.constexpr(-math.inf)


@triton.jit
def follow_previous_kernel() -> None:
    """For a launch with `launch_pdl`: waits for the kernel before, and lets the next one be set up."""
    tl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )


@triton.jit
def _tile_of(
    tensor: Rows,
    lane: tl.tensor,
    heads: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    rows, dims = start + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    at = lane // heads * tensor.batch_stride + lane % heads * tensor.head_stride + rows * tensor.row_stride
    return tensor.start + at * 8 + dims, (rows < length) & (dims < DIM)


@triton.jit
def prepare(
    lse: "Unaligned",
    grad_lse: "Unaligned",
    delta: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    tickets: tl.tensor,
    unit: tl.tensor,
    biased: tl.tensor,
    heads: tl.int32,
    q_len: tl.int32,
    places: tl.int32,
    outs: Rows,
    grads: Rows,
    WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    follow_previous_kernel()
    place = tl.program_id(0)
    if place < places:
        lane, start = place // tl.cdiv(q_len, ROWS), place % tl.cdiv(q_len, ROWS) * ROWS
        at_out, inside = _tile_of(outs, lane, heads, start, q_len, WIDTH, VALUE_DIM)
        at_grad, _ = _tile_of(grads, lane, heads, start, q_len, WIDTH, VALUE_DIM)
        rows = tl.arange(0, ROWS)
        at, real = lane.to(tl.int64) * q_len + start + rows, start + rows < q_len
        row_starts = replay_start(tl.load(lse + at, real, _HIDDEN), biased, unit)
        row_delta = tl.sum(
            tl.load(at_out, inside, 0.0).to(tl.float32) * tl.load(at_grad, inside, 0.0).to(tl.float32), 1
        )
        alive = ~(row_starts == _HIDDEN)
        if grad_lse is not None:
            row_delta -= tl.where(alive, tl.load(grad_lse + at, real), 0.0)
        tl.store(delta + at, row_delta, real)
        at_starts = starts + place.to(tl.int64) * 2 * ROWS + rows
        tl.store(at_starts, row_starts)
        tl.store(at_starts + ROWS, tl.where(alive, -row_delta, 0.0))
    if sums is not None:
        tl.store(sums + place.to(tl.int64) * ROWS * WIDTH + tl.arange(0, ROWS * WIDTH), 0.0)
        if place == 0:
            tl.store(tickets, 0)


@triton.jit
def _store(
    tile: tl.tensor,
    result: Rows,
    lane: tl.tensor,
    heads: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    at, inside = _tile_of(result, lane, heads, start, length, tile.shape[1], DIM)
    tl.store(at, tile.to(result.start.dtype.element_ty), inside)


@triton.jit
def finish(
    sums: tl.tensor,
    scale: tl.tensor,
    heads: tl.int32,
    kv_heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    places: tl.int32,
    order: Order,
    dq: Rows,
    dk: Rows,
    dv: Rows,
    WIDTH: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    follow_previous_kernel()
    place = tl.num_programs(0) - 1 - tl.program_id(0)  # The last sums are still in L2.
    tile = tl.load(sums + place.to(tl.int64) * ROWS * WIDTH + tl.arange(0, ROWS * WIDTH))
    tile = tile.reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, WIDTH)
    if place < places:
        lane, start = place // tl.cdiv(q_len, ROWS), place % tl.cdiv(q_len, ROWS) * ROWS
        _store(tile * scale, dq, lane, heads, start, q_len, HEAD_DIM)
    else:
        item, part = order.whole + (place - places) // SPILL_TILES, (place - places) % SPILL_TILES
        lane, key_tile, _ = locate(item, tl.cdiv(k_len, KEYS), order.lanes, order.section)
        start = key_tile * KEYS + part % 2 * HALF
        if part < 2:
            _store(tile * scale, dk, lane, kv_heads, start, k_len, HEAD_DIM)
        else:
            _store(tile, dv, lane, kv_heads, start, k_len, VALUE_DIM)
