"""`merge` in one pass over memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.compat.torch_names import current_device
from attention_dispatch.kernels.problem import Part
from attention_dispatch.kernels.runtime import compiler
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.program import Program, draw_up, layouts_of
from attention_dispatch.kernels.runtime.signature import Int64
from attention_dispatch.kernels.runtime.sizes import fixed

_TILE_ELEMENTS = 2048  # 16 a thread: enough loads in flight to fill the memory bus.


class _Described(NamedTuple):
    out: Any
    lse: Any
    start: Int64
    length: Int64
    strides: Any


def merge_fused(parts: Sequence[Part], out: torch.Tensor) -> torch.Tensor:
    batch, heads, q_len, value_dim = out.shape
    lse = out.new_empty((batch, heads, q_len), dtype=torch.float32)
    width = triton.next_power_of_2(fixed(value_dim))
    rows = max(1, _TILE_ELEMENTS // width)
    with torch.cuda.device(out.get_device()):
        launch(
            _merge,
            (batch * heads * -(-q_len // rows),),
            _described(Part(out, lse)),
            tuple(map(_described, parts)),
            heads,
            q_len,
            DIM=value_dim,
            ROWS=rows,
            WIDTH=width,
        )
    return lse


def merge_planned(parts: Sequence[Part], out: torch.Tensor) -> torch.Tensor:
    """`merge_fused` for real tensors, whose host code runs once for their layouts."""
    if out.is_cuda and out.get_device() != current_device():
        with torch.cuda.device_of(out):
            return merge_planned(parts, out)
    tensors, starts = [out], []
    for part_out, lse, start in parts:
        tensors += part_out, lse if lse.dtype is torch.float32 else lse.float()
        starts.append(start)
    return _program(layouts_of(tensors), tuple(starts), out.device)(*tensors)[0]


@lru_cache(256)
def _program(layouts: tuple[Any, ...], starts: tuple[int, ...], device: torch.device) -> Program:
    def host_code(out: Any, *tensors: Any) -> list[torch.Tensor]:
        return [merge_fused([*map(Part, tensors[::2], tensors[1::2], starts)], out)]

    program = Program(*draw_up(host_code, layouts, device))
    compiler.require(program.binaries)
    return program


def _described(part: Part) -> _Described:
    out = part.out if part.out.stride(3) == 1 else part.out.contiguous()
    lse = part.lse if part.lse.dtype == torch.float32 else part.lse.float()
    return _Described(out, lse.contiguous(), part.start, out.shape[2], out.stride()[:3])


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
