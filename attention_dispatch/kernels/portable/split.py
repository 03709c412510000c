"""Writes float32 tensors as sums of three bfloat16 parts, for Hopper's fast 16-bit products.

Triton can split operands itself, but does so anew for every block that meets them, through shared memory.
"""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.portable.tiling import blocks_in, padded
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import Matrix, View, load_rows, matrix, store_rows, view

_ROWS = 32


def split(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Each row becomes three times as wide: its high parts, then its middle and its low ones."""
    results = [x.new_empty((*x.shape[:3], 3 * x.shape[3]), dtype=torch.bfloat16) for x in tensors]
    for tensor, result in zip(tensors, results, strict=True):
        batch, heads, length, dim = tensor.shape
        launch(
            _split,
            (batch * heads * blocks_in(length, _ROWS),),
            *(view(tensor), view(result), heads, length),
            ROWS=_ROWS,
            DIM=dim,
            PADDED=padded(dim),
        )
    return results


@triton.jit
def _leading(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def in_three(x: tl.tensor) -> tl.tuple:
    """Each part takes 8 of the 24 bits, so their sum is exact."""
    high = _leading(x)
    middle = _leading(x - high)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


@triton.jit
def _split(
    tensor: View,
    result: View,
    heads: tl.int32,
    length: tl.int32,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    plane, first = tl.program_id(0) // tl.cdiv(length, ROWS), tl.program_id(0) % tl.cdiv(length, ROWS) * ROWS
    parts = in_three(
        load_rows(matrix(tensor, plane // heads, plane % heads, length), first, ROWS, DIM, PADDED)
    )
    target = matrix(result, plane // heads, plane % heads, length)
    for index in tl.static_range(3):
        store_rows(Matrix(target.start + index * DIM, target.row_stride, length), first, parts[index], DIM)
