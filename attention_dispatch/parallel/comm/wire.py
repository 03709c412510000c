"""How a (batch, heads, length, dim) tensor travels: token by token.

Slices that arrive end to end are then a longer sequence, and kernels read them where they lie.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Shape = Sequence[int]

_ALIGNMENT = 16  # Bytes.
_WIDEST = torch.complex128


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Their bytes. One tensor that is already in order is not copied."""
    first = tensors[0]
    if len(tensors) == 1 and first.permute(2, 0, 1, 3).is_contiguous() and not first.is_neg():
        return first.as_strided((first.numel(),), (1,)).view(torch.uint8)
    wide = [*map(widened, tensors)]
    sources = wide if all([x.dtype == _WIDEST for x in wide]) else tensors
    shapes, dtype = [x.shape for x in sources], sources[0].dtype
    buffer = first.new_empty(room_for(shapes, dtype), dtype=torch.uint8)
    for place, source in zip(unpack(buffer, shapes, dtype), sources, strict=True):
        place.copy_(source)
    return buffer


def room_for(shapes: Sequence[Shape], dtype: torch.dtype) -> int:
    size = 0
    for shape in shapes:
        size += -size % _ALIGNMENT + math.prod(shape) * dtype.itemsize
    return size


def unpack(buffer: Tensor, shapes: Sequence[Shape], dtype: torch.dtype) -> list[Tensor]:
    typed, tensors, used = buffer.view(dtype), [], 0
    start, step = typed.storage_offset(), _ALIGNMENT // dtype.itemsize
    for shape in shapes:
        batch, heads, length, dim = shape
        used += -used % step
        tensors.append(typed.as_strided(shape, (heads * dim, dim, batch * heads * dim, 1), start + used))
        used += batch * heads * length * dim
    return tensors


def widened(tensor: Tensor) -> Tensor:
    """In elements of 16 bytes, if it has that form. torch's strided copy takes its time for each element."""
    batch, head, row, element = tensor.stride()
    steps = batch | head | row | tensor.shape[3] | int(tensor.storage_offset())
    if element != 1 or (steps * tensor.itemsize | tensor.data_ptr()) % _ALIGNMENT:
        return tensor
    return tensor if tensor.is_neg() or tensor.is_conj() or not tensor.numel() else tensor.view(_WIDEST)
