"""Copies, casts and sums a bias or its gradient in one launch, in less host time than torch takes."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.portable.tiling import blocks_in
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, locate, view


def fold(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """Fills `target`, whose keys are adjacent, with the sum of the blocks of its shape that tile `source`.

    Both are 4-D, and differ in shape only by batch and heads. The order of the sum is fixed.
    """
    batch, heads, rows, keys = target.shape
    head_parts = source.shape[1] // heads
    parts = source.shape[0] // batch * head_parts
    at_once, size = (1, 1024) if parts == 1 else (16, 128) if parts < 128 else (256, 16)
    launch(
        _fold,
        (batch * heads * blocks_in(rows * keys, size),),
        *(view(source), view(target), source.stride(3), batch, heads, rows, keys, parts, head_parts),
        PARTS=at_once,
        SIZE=size,
    )
    return target


@triton.jit
def _fold(
    source: View,
    target: View,
    key_stride: tl.int64,
    batch: tl.int64,
    heads: tl.int64,
    rows: tl.int64,
    keys: tl.int64,
    parts: tl.int32,
    head_parts: tl.int32,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    blocks = tl.cdiv(rows * keys, SIZE)
    plane, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * SIZE
    # Only the block's start is divided in 64 bits, which is slow.
    within = (first % keys).to(tl.int32) + tl.arange(0, SIZE)
    row, key = first // keys + within // keys.to(tl.int32), within % keys.to(tl.int32)
    own_batch, own_head, inside = plane // heads, plane % heads, row < rows

    acc = tl.zeros((PARTS, SIZE), tl.float32)
    for first_part in range(0, parts, PARTS):
        part = first_part + tl.arange(0, PARTS)[:, None]
        at = locate(source, own_batch + part // head_parts * batch, own_head + part % head_parts * heads, row)
        acc += tl.load(at + key * key_stride, (part < parts) & inside, 0.0).to(tl.float32)
    summed = tl.sum(acc, 0).to(target.start.dtype.element_ty)
    tl.store(locate(target, own_batch, own_head, row) + key, summed, inside)
