"""`merge` in one pass over memory."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.problem import Part
from attention_dispatch.kernels.runtime import compiler
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.program import Program, draw_up, layouts_of
from attention_dispatch.kernels.runtime.signature import Int64

_TILE_ELEMENTS = 2048  # 16 a thread: enough loads in flight to fill the memory bus.


class _Described(NamedTuple):
    out: Any
    lse: Any
    start: Int64
    length: Int64
    strides: Any


def merge_fused(parts: Sequence[Part], out: torch.Tensor) -> torch.Tensor:
    tensors = [out, *[x for part in parts for x in (part.out, part.lse.float())]]
    with torch.cuda.device(out.get_device()):
        program = _program(layouts_of(tensors), tuple([part.start for part in parts]), out.device)
        return program(*tensors)[0]


@lru_cache(256)
def _program(layouts: tuple[Any, ...], starts: tuple[int, ...], device: torch.device) -> Program:
    program = Program(*draw_up(partial(_launch, starts), layouts, device))
    compiler.require(program.binaries)
    return program


def _launch(starts: Sequence[int], out: torch.Tensor, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """`tensors` are each part's output and float32 LSE. Returns the whole's LSE."""
    batch, heads, q_len, value_dim = out.shape
    lse = out.new_empty((batch, heads, q_len), dtype=torch.float32)
    width = triton.next_power_of_2(value_dim)
    rows = max(1, _TILE_ELEMENTS // width)
    launch(
        _merge,
        (batch * heads * -(-q_len // rows),),
        _described(out, lse, 0),
        tuple(map(_described, tensors[::2], tensors[1::2], starts)),
        heads,
        q_len,
        DIM=value_dim,
        ROWS=rows,
        WIDTH=width,
    )
    return [lse]


def _described(out: torch.Tensor, lse: torch.Tensor, start: int) -> _Described:
    out = out if out.stride(3) == 1 else out.contiguous()
    return _Described(out, lse.contiguous(), start, out.shape[2], out.stride()[:3])


@triton.jit
def _place(part: tl.tuple, tile: tl.tuple) -> tl.tuple:
    """Pointers to a part's share of the tile's outputs and LSE, and which of the tile's rows it has."""
    out, lse, start, length, strides = part
    batch, head, heads, rows, columns = tile
    own = rows - start
    out += batch * strides[0] + head * strides[1] + own[:, None] * strides[2] + columns[None, :]
    return out, lse + (batch * heads + head) * length + own, (own >= 0) & (own < length)


@triton.jit
def _merge(
    whole: tl.tuple,
    parts: tl.tuple,
    heads: tl.int32,
    q_len: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row_tiles = tl.cdiv(q_len, ROWS)
    pair = tl.program_id(0) // row_tiles
    # int64: offsets pass 2**31 on long slices.
    rows = (tl.program_id(0) % row_tiles * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.arange(0, WIDTH)
    tile = ((pair // heads).to(tl.int64), (pair % heads).to(tl.int64), heads, rows, columns)
    inside = columns[None, :] < DIM

    max_lse = tl.full((ROWS,), -float("inf"), tl.float32)
    for index in tl.static_range(len(parts)):
        _, lse_at, has_row = _place(parts[index], tile)
        max_lse = tl.maximum(max_lse, tl.load(lse_at, has_row, -float("inf")))
    empty = max_lse == -float("inf")
    max_lse = tl.where(empty, 0.0, max_lse)

    weights = tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    for index in tl.static_range(len(parts)):
        out_at, lse_at, has_row = _place(parts[index], tile)
        weight = tl.exp(tl.load(lse_at, has_row, -float("inf")) - max_lse)
        weights += weight
        acc += weight[:, None] * tl.load(out_at, has_row[:, None] & inside, 0.0).to(tl.float32)

    weights = tl.where(empty, 1.0, weights)
    out_at, lse_at, has_row = _place(whole, tile)
    tl.store(out_at, (acc * (1 / weights)[:, None]).to(out_at.dtype.element_ty), has_row[:, None] & inside)
    tl.store(lse_at, tl.where(empty, -float("inf"), max_lse + tl.log(weights)), has_row)
