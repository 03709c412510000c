"""How tensors reach the kernels, and how blocks of rows are read and written."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.runtime.signature import Int64


class View(NamedTuple):
    """Whatever follows the tensor's third dimension is contiguous."""

    start: Any
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


def view(tensor: torch.Tensor) -> View:
    return View(tensor, *broadcast_strides(tensor)[:3])


def broadcast_strides(tensor: torch.Tensor) -> list[int]:
    """0 for a dimension of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def is_aligned_matrix(mask: torch.Tensor) -> bool:
    """Whether a mask varies by row, and its rows load 16 bytes at a time."""
    rows, keys = mask.shape[2:]
    if rows == 1 or mask.stride(3) != 1 or mask.data_ptr() % 16:
        return False
    return not any([size % max(16 // mask.itemsize, 8) for size in (keys, *broadcast_strides(mask)[:3])])


@triton.jit
def locate(tensor: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The address of a row, or of each in a block. Strides are int64, so nothing overflows."""
    offset = batch * tensor.batch_stride + head * tensor.head_stride
    return tensor.start + offset + row * tensor.row_stride


class Rows(NamedTuple):
    """A (batch, heads, length, width) tensor. Strides count 8 elements, to show their alignment."""

    start: Any
    batch_stride: Int64
    head_stride: Int64
    row_stride: Int64


def rows_of(tensor: torch.Tensor) -> Rows:
    batch, head, row, _ = tensor.stride()
    return Rows(tensor, batch // 8, head // 8, row // 8)


class Matrix(NamedTuple):
    """One head of a `View` whose rows all start on 16-byte boundaries."""

    start: Any
    row_stride: Any
    length: Any


@triton.jit
def matrix(tensor: View, batch: tl.tensor, head: tl.tensor, length: tl.tensor) -> Matrix:
    offset = batch * tensor.batch_stride + head * tensor.head_stride
    return Matrix(tensor.start + _aligned(offset, tensor), _aligned(tensor.row_stride, tensor), length)


@triton.jit
def gathered(tensor: View, batch: tl.tensor, heads: tl.tensor, rows: tl.tensor, count: tl.tensor) -> Matrix:
    """One block, of which the first `count` rows are these rows of these heads."""
    offsets = batch * tensor.batch_stride + heads * tensor.head_stride + rows * tensor.row_stride
    return Matrix(tensor.start + _aligned(offsets, tensor)[:, None], tl.zeros_like(count), count)


@triton.jit
def _aligned(offset: tl.tensor, tensor: View) -> tl.tensor:
    """The same number. Rounding proves its alignment, so that loads are 16 bytes wide."""
    WIDTH: tl.constexpr = 128 // max(tensor.start.dtype.element_ty.primitive_bitwidth, 8)
    return offset // WIDTH * WIDTH


@triton.jit
def _block(
    source: Matrix, first: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED_DIM)[None, :]
    inside = rows < source.length - first
    if DIM < PADDED_DIM:
        inside = inside & (columns < DIM)
    return source.start + first * source.row_stride + (rows * source.row_stride + columns), inside


@triton.jit
def load_rows(
    source: Matrix, first: tl.tensor, ROWS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """Rows from `first` on, as (ROWS, PADDED_DIM), with zeros beyond the matrix."""
    addresses, inside = _block(source, first, ROWS, DIM, PADDED_DIM)
    return tl.load(addresses, inside, other=0.0)


@triton.jit
def zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """An accumulator. Triton takes a `Config` field as an argument, but not as part of a shape."""
    return tl.zeros((ROWS, COLUMNS), tl.float32)


@triton.jit
def store_rows(target: Matrix, first: tl.tensor, block: tl.tensor, DIM: tl.constexpr) -> None:
    addresses, inside = _block(target, first, block.shape[0], DIM, block.shape[1])
    tl.store(addresses, block.to(target.start.dtype.element_ty), inside)
