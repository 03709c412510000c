"""How tensors and integers reach the kernels, and how blocks of rows are read and written."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

_INT64_TAG = 1 << 40
INT64_TAG = tl.constexpr(_INT64_TAG)


def pack(number: int) -> int:
    """`number` in a form that never causes a recompile; kernels read it with `unpack`.

    Triton compiles anew when an integer becomes 1, a multiple of 16 or wider than 32 bits, and
    `do_not_specialize` does not reach into tuples. A packed number is always a 64-bit multiple of 16.
    """
    return (number << 4) + _INT64_TAG


@triton.jit
def unpack(packed: tl.tensor) -> tl.tensor:
    return (packed - INT64_TAG) >> 4


class View(NamedTuple):
    """A tensor with packed strides. Whatever follows its third dimension is contiguous."""

    start: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


def view(tensor: torch.Tensor) -> View:
    """Dimensions of size 1 broadcast."""
    shape, strides = tensor.shape, tensor.stride()
    return View(tensor, *[pack(strides[dim] if shape[dim] > 1 else 0) for dim in range(3)])


@triton.jit
def locate(tensor: View, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The address of a row, or of each in a block. Unpacked strides are int64, so nothing overflows."""
    offset = batch * unpack(tensor.batch_stride) + head * unpack(tensor.head_stride)
    return tensor.start + offset + row * unpack(tensor.row_stride)


class Matrix(NamedTuple):
    """One head of a `View` whose rows all start on 16-byte boundaries."""

    start: Any
    row_stride: Any
    length: Any


@triton.jit
def matrix(tensor: View, batch: tl.tensor, head: tl.tensor, length: tl.tensor) -> Matrix:
    offset = batch * unpack(tensor.batch_stride) + head * unpack(tensor.head_stride)
    # Rounding changes neither number. It proves their alignment, so that loads are 16 bytes wide.
    WIDTH: tl.constexpr = 128 // tensor.start.dtype.element_ty.primitive_bitwidth
    return Matrix(tensor.start + offset // WIDTH * WIDTH, unpack(tensor.row_stride) // WIDTH * WIDTH, length)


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
