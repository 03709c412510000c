"""`merge` in one pass over memory."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.launch import launch
from attention_dispatch.kernels.merge import MOST_PARTS, Part

_TILE_ELEMENTS = 2048  # 16 a thread: enough loads in flight to fill the memory bus.


def merge_fused(parts: Sequence[Part], out: torch.Tensor) -> torch.Tensor:
    batch, heads, q_len, value_dim = out.shape
    lse = out.new_empty((batch, heads, q_len), dtype=torch.float32)
    width = triton.next_power_of_2(value_dim)
    rows = max(1, _TILE_ELEMENTS // width)
    # Arguments are flat, since the quick launcher takes no tuples. Parts past COUNT are never read.
    described = [_described(part) for part in parts]
    described += [described[0]] * (MOST_PARTS - len(parts))
    with torch.cuda.device(out.device if out.is_cuda else -1):
        launch(
            _merge,
            (batch * heads * triton.cdiv(q_len, rows),),
            *_described(Part(out, lse)),
            heads,
            *(argument for part in described for argument in part),
            COUNT=len(parts),
            DIM=value_dim,
            ROWS=rows,
            WIDTH=width,
        )
    return lse


def _described(part: Part) -> tuple[Any, ...]:
    out = part.out if part.out.stride(3) == 1 else part.out.contiguous()
    return out, part.lse.float().contiguous(), part.start, out.shape[2], *out.stride()[:3]


@triton.jit
def _place(part: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """Pointers to a part's share of the tile's outputs and LSE, and which of the tile's rows it has."""
    out, lse, start, length, batch_stride, head_stride, row_stride = part
    batch, head, heads, rows, columns = tile
    own = rows - start
    out += batch * batch_stride + head * head_stride + own[:, None] * row_stride + columns[None, :]
    return out, lse + (batch * heads + head) * length + own, (own >= 0) & (own < length)


@triton.jit(do_not_specialize=["start", "q_len", "heads", *(f"{x}{n}" for x in "sn" for n in range(5))])
def _merge(
    out: tl.tensor, lse: tl.tensor, start: int, q_len: int, b: int, h: int, r: int, heads: int,
    out0: tl.tensor, lse0: tl.tensor, s0: int, n0: int, b0: int, h0: int, r0: int,
    out1: tl.tensor, lse1: tl.tensor, s1: int, n1: int, b1: int, h1: int, r1: int,
    out2: tl.tensor, lse2: tl.tensor, s2: int, n2: int, b2: int, h2: int, r2: int,
    out3: tl.tensor, lse3: tl.tensor, s3: int, n3: int, b3: int, h3: int, r3: int,
    out4: tl.tensor, lse4: tl.tensor, s4: int, n4: int, b4: int, h4: int, r4: int,
    COUNT: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each line of arguments is one tensor pair: first row, row count, and batch, head and row strides."""
    parts = (
        (out0, lse0, s0, n0, b0, h0, r0),
        (out1, lse1, s1, n1, b1, h1, r1),
        (out2, lse2, s2, n2, b2, h2, r2),
        (out3, lse3, s3, n3, b3, h3, r3),
        (out4, lse4, s4, n4, b4, h4, r4),
    )
    row_tiles = tl.cdiv(q_len, ROWS)
    pair = tl.program_id(0) // row_tiles
    # int64: offsets pass 2**31 on long slices.
    rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    tile = ((pair // heads).to(tl.int64), (pair % heads).to(tl.int64), heads, rows, columns)
    inside = columns[None, :] < DIM

    top = tl.full((ROWS,), -float("inf"), tl.float32)
    for index in tl.static_range(COUNT):
        _, lse_at, has_row = _place(parts[index], tile)
        top = tl.maximum(top, tl.load(lse_at, has_row, -float("inf")))
    empty = top == -float("inf")
    top = tl.where(empty, 0.0, top)

    weights = tl.zeros((ROWS,), tl.float32)
    total = tl.zeros((ROWS, WIDTH), tl.float32)
    for index in tl.static_range(COUNT):
        out_at, lse_at, has_row = _place(parts[index], tile)
        weight = tl.exp(tl.load(lse_at, has_row, -float("inf")) - top)
        weights += weight
        total += weight[:, None] * tl.load(out_at, has_row[:, None] & inside, 0.0).to(tl.float32)

    weights = tl.where(empty, 1.0, weights)
    out_at, lse_at, has_row = _place((out, lse, start, q_len, b, h, r), tile)
    tl.store(out_at, (total * (1 / weights)[:, None]).to(out.dtype.element_ty), has_row[:, None] & inside)
    tl.store(lse_at, tl.where(empty, -float("inf"), top + tl.log(weights)), has_row)
