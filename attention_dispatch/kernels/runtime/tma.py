"""The descriptors through which Hopper's copy engine (TMA) reads and writes tensors."""

import ctypes
import functools
import struct
import threading
from ctypes import c_void_p
from typing import Any, NamedTuple

import torch

from attention_dispatch.kernels.runtime import driver

MAP_BYTES = 128
_ELEMENT_TYPES = {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}  # From cuda.h. Bytes are 0.
_NO_INTERLEAVE, _PROMOTE_128_BYTES, _ZERO_FILL = 0, 2, 0
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_MOST_RANK, _MOST_ADDRESSES = 5, 512
# Drivers to 13.1 set a bit that is wrong for small tensors. CUTLASS and Triton clear it too.
_FAULTY_DRIVER, _SMALL_BYTES, _FAULTY_BYTE, _FAULTY_BIT = 13010, 128 * 1024, 10, 1 << 5


class TmaDescriptor(NamedTuple):
    """A kernel argument that arrives as a TMA descriptor with this block shape. It is 2-D or 4-D."""

    tensor: torch.Tensor
    block: tuple[int, ...]


def type_name(dtype: torch.dtype, block: tuple[int, ...]) -> str:
    """As Triton spells it. In shared memory a block has the widest swizzle that its rows allow."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
    from triton.runtime.jit import mangle_type

    like = torch.empty(block, dtype=dtype, device="meta")
    layout = NVMMASharedLayout(min(128, block[-1] * dtype.itemsize), 8 * dtype.itemsize, rank=len(block))
    return mangle_type(TensorDescriptor(like, list(block), list(like.stride()), list(block), layout))


@functools.cache
class Format:
    """What the maps of all tensors with one block shape share. A copy's `box` is one swizzle wide."""

    def __init__(self, dtype: torch.dtype, block: tuple[int, ...]) -> None:
        self.rank, self.itemsize, self.element_type = len(block), dtype.itemsize, _ELEMENT_TYPES.get(dtype, 0)
        width = min(128, block[-1] * dtype.itemsize)
        self.box, self.swizzle = [*block[:-1], width // dtype.itemsize], _SWIZZLES[width]
        words = ctypes.c_uint32 * self.rank
        self.modes = (
            words(*self.box[::-1]),
            words(*[1] * self.rank),
            _NO_INTERLEAVE,
            self.swizzle,
            _PROMOTE_128_BYTES,
            _ZERO_FILL,
        )
        self.pack_extents = struct.Struct(f"{self.rank}Q{8 * (_MOST_RANK - self.rank)}x{self.rank - 1}Q").pack
        self.pack_sizes = struct.Struct(f"{2 * self.rank}q").pack


class _Encoder(threading.local):
    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(MAP_BYTES + 64)
        encoded = (ctypes.c_uint8 * MAP_BYTES).from_buffer(memory, -ctypes.addressof(memory) % 64)
        extents = ctypes.create_string_buffer(16 * _MOST_RANK)
        self.space = encoded, extents, ctypes.byref(extents, 8 * _MOST_RANK)


_encoder = _Encoder()


@functools.lru_cache(512)
class Maps(dict[int, bytes]):
    """By address, for tensors of one layout: the map, then its sizes and its strides in 8 bytes each.

    A map holds no contents, so one that was made for memory since reused is still right.
    """

    __slots__ = "extents", "format", "is_small", "sizes"

    def __init__(self, format: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> None:
        self.format, size = format, format.itemsize
        if format.rank == 2:
            (rows, width), row, outer = shape, strides[0], 0
            self.extents = format.pack_extents(width, rows, row * size)
        else:
            (batches, heads, rows, width), (batch, head, row, _) = shape, strides
            # A dimension of size 1 may have any stride in torch, but not in a map.
            batch, head, row = (
                batch if batches > 1 else 16,
                head if heads > 1 else 16,
                row if rows > 1 else 16,
            )
            strides, outer = (batch, head, row, 1), (batches - 1) * batch + (heads - 1) * head
            self.extents = format.pack_extents(
                width, rows, heads, batches, row * size, head * size, batch * size
            )
        self.sizes = format.pack_sizes(*shape, *strides)
        self.is_small = (outer + (rows - 1) * row + width) * size < _SMALL_BYTES

    def __missing__(self, address: int) -> bytes:
        format, (encoded, extents, byte_strides) = self.format, _encoder.space
        extents.raw = self.extents
        if status := driver.library().cuTensorMapEncodeTiled(
            encoded, format.element_type, format.rank, c_void_p(address), extents, byte_strides, *format.modes
        ):
            driver.check(status)
        if self.is_small and driver.version() <= _FAULTY_DRIVER:
            encoded[_FAULTY_BYTE] &= ~_FAULTY_BIT
        if len(self) >= _MOST_ADDRESSES:
            self.clear()
        found = self[address] = bytes(encoded) + self.sizes
        return found
