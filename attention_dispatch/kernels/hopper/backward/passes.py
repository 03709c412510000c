"""The passes before and after the backward kernel. Each program has one tile of the float32 sums.

The first `places` tiles sum dQ, by batch, head and row tile. The rest sum dK and dV of the shared items.
"""

import math

import triton
import triton.language as tl

from attention_dispatch.kernels.hopper.backward.layout import HALF, KEYS, ROWS, SPILL_TILES, Rows, locate
from attention_dispatch.kernels.online_softmax import replay_start

_HIDDEN = tl.constexpr(-math.inf)


def _strides(*names: str) -> list[str]:
    return [f"{name}_{axis}" for name in names for axis in ("batch", "head", "row")]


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


@triton.jit(
    do_not_specialize=["heads", "q_len", "places", *_strides("out", "grad")],
    do_not_specialize_on_alignment=["lse", "grad_lse"],
)
def prepare(
    lse: tl.tensor,
    grad_lse: tl.tensor,
    delta: tl.tensor,
    starts: tl.tensor,
    sums: tl.tensor,
    tickets: tl.tensor,
    unit: tl.tensor,
    biased: tl.tensor,
    heads: tl.int32,
    q_len: tl.int32,
    places: tl.int32,
    out: tl.tensor,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_row: tl.int64,
    grad: tl.tensor,
    grad_batch: tl.int64,
    grad_head: tl.int64,
    grad_row: tl.int64,
    WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    follow_previous_kernel()
    place = tl.program_id(0)
    if place < places:
        lane, start = place // tl.cdiv(q_len, ROWS), place % tl.cdiv(q_len, ROWS) * ROWS
        outs, grads = Rows(out, out_batch, out_head, out_row), Rows(grad, grad_batch, grad_head, grad_row)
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


_SIZES = ["heads", "kv_heads", "q_len", "k_len", "places", "lanes", "section", "whole"]


@triton.jit(do_not_specialize=_SIZES + _strides("dq", "dk", "dv"))
def finish(
    sums: tl.tensor,
    scale: tl.tensor,
    heads: tl.int32,
    kv_heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    places: tl.int32,
    lanes: tl.int32,
    section: tl.int32,
    whole: tl.int32,
    dq: tl.tensor,
    dq_batch: tl.int64,
    dq_head: tl.int64,
    dq_row: tl.int64,
    dk: tl.tensor,
    dk_batch: tl.int64,
    dk_head: tl.int64,
    dk_row: tl.int64,
    dv: tl.tensor,
    dv_batch: tl.int64,
    dv_head: tl.int64,
    dv_row: tl.int64,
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
        _store(tile * scale, Rows(dq, dq_batch, dq_head, dq_row), lane, heads, start, q_len, HEAD_DIM)
    else:
        item, part = whole + (place - places) // SPILL_TILES, (place - places) % SPILL_TILES
        lane, key_tile, _ = locate(item, tl.cdiv(k_len, KEYS), lanes, section)
        start = key_tile * KEYS + part % 2 * HALF
        if part < 2:
            _store(tile * scale, Rows(dk, dk_batch, dk_head, dk_row), lane, kv_heads, start, k_len, HEAD_DIM)
        else:
            _store(tile, Rows(dv, dv_batch, dv_head, dv_row), lane, kv_heads, start, k_len, VALUE_DIM)
