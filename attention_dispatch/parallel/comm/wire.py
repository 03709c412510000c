"""How a (batch, heads, length, dim) tensor travels: token by token.

Slices that arrive end to end are then a longer sequence, and kernels read them where they lie.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]

_ALIGNMENT = 16  # Bytes.
_WIDEST = torch.complex128


class Bundle(NamedTuple):
    """Tensors that share a buffer. Each has its shape, strides and offset in `places`."""

    places: tuple[tuple[Shape, Shape, int], ...]
    dtype: torch.dtype
    nbytes: int

    def unpack(self, buffer: Tensor) -> list[Tensor]:
        return self.views(buffer.view(self.dtype))

    def views(self, elements: Tensor) -> list[Tensor]:
        start = elements.storage_offset()
        return [elements.as_strided(shape, strides, start + offset) for shape, strides, offset in self.places]


@lru_cache(1024)
def bundle_of(shapes: tuple[Shape, ...], dtype: torch.dtype) -> Bundle:
    places, used = [], 0
    for shape in shapes:
        batch, heads, _, dim = shape
        used += -used % (_ALIGNMENT // dtype.itemsize)
        places.append((tuple(shape), (heads * dim, dim, batch * heads * dim, 1), used))
        used += math.prod(shape)
    return Bundle(tuple(places), dtype, used * dtype.itemsize)


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Their bytes. One tensor that is already in order is not copied."""
    in_order = all([_is_in_order(x.shape, x.stride()) and not x.is_neg() for x in tensors])
    if in_order and not any([x.nbytes % _ALIGNMENT for x in tensors[:-1]]):
        flat = [x.as_strided((x.numel(),), (1,)) for x in tensors]
        return (flat[0] if len(flat) == 1 else torch.cat(flat)).view(torch.uint8)
    wide = [*map(widened, tensors)]
    sources = wide if all([x.dtype == _WIDEST for x in wide]) else tensors
    bundle = bundle_of(tuple([x.shape for x in sources]), sources[0].dtype)
    buffer = tensors[0].new_empty(bundle.nbytes, dtype=torch.uint8)
    for place, source in zip(bundle.unpack(buffer), sources, strict=True):
        place.copy_(source)
    return buffer


@lru_cache(1024)
def _is_in_order(shape: Shape, strides: Shape) -> bool:
    ((_, wanted, _),) = bundle_of((shape,), torch.uint8).places
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, wanted, strict=True))


def widened(tensor: Tensor) -> Tensor:
    """In elements of 16 bytes, if it has that form. torch's strided copy takes its time for each element."""
    batch, head, row, element = tensor.stride()
    steps = batch | head | row | tensor.shape[3] | int(tensor.storage_offset())
    if element != 1 or (steps * tensor.itemsize | tensor.data_ptr()) % _ALIGNMENT:
        return tensor
    return tensor if tensor.is_neg() or tensor.is_conj() or not tensor.numel() else tensor.view(_WIDEST)
