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
_MOST_RANK = 5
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
    """What the maps of all tensors with one block shape share. Triton names the `box` and `swizzle`."""

    def __init__(self, dtype: torch.dtype, box: tuple[int, ...], swizzle: int) -> None:
        rank, words = len(box), ctypes.c_uint32 * len(box)
        self.itemsize, self.element_type = dtype.itemsize, _ELEMENT_TYPES.get(dtype, 0)
        self.modes = (
            words(*box[::-1]),
            words(*[1] * rank),
            _NO_INTERLEAVE,
            swizzle,
            _PROMOTE_128_BYTES,
            _ZERO_FILL,
        )
        self.encode = driver.library().cuTensorMapEncodeTiled
        self.pack_extents = struct.Struct(f"{rank}Q{8 * (_MOST_RANK - rank)}x{rank - 1}Q").pack_into
        self.pack_parameters = struct.Struct(f"{MAP_BYTES}s{2 * rank}q").pack


class _Encoder(threading.local):
    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(MAP_BYTES + 64)
        encoded = (ctypes.c_char * MAP_BYTES).from_buffer(memory, -ctypes.addressof(memory) % 64)
        extents = (ctypes.c_uint64 * (2 * _MOST_RANK))()
        self.space = encoded, extents, ctypes.byref(extents, 8 * _MOST_RANK)


_encoder = _Encoder()


@functools.lru_cache(8192)
def parameters(format: Any, shape: tuple[int, ...], strides: tuple[int, ...], address: int) -> bytes:
    """The map, then its sizes and its strides in 8 bytes each.

    A map holds no contents, so one that was made for memory since reused is still right.
    """
    encoded, extents, byte_strides = _encoder.space
    size, rank = format.itemsize, len(shape)
    if rank == 2:
        (rows, width), row = shape, strides[0]
        format.pack_extents(extents, 0, width, rows, row * size)
    else:
        (batches, heads, rows, width), (batch, head, row, _) = shape, strides
        # A dimension of size 1 may have any stride in torch, but not in a map.
        batch, head, row = batch if batches > 1 else 16, head if heads > 1 else 16, row if rows > 1 else 16
        format.pack_extents(extents, 0, width, rows, heads, batches, row * size, head * size, batch * size)
        strides = batch, head, row, 1
    if status := format.encode(
        encoded, format.element_type, rank, c_void_p(address), extents, byte_strides, *format.modes
    ):
        driver.check(status)
    found = encoded.raw
    if found[_FAULTY_BYTE] & _FAULTY_BIT and rows * row * size <= 2 * _SMALL_BYTES:
        reach = sum([(count - 1) * step for count, step in zip(shape, strides, strict=True)]) + 1
        if reach * size < _SMALL_BYTES and driver.version() <= _FAULTY_DRIVER:
            encoded[_FAULTY_BYTE] = bytes([found[_FAULTY_BYTE] & ~_FAULTY_BIT])
            found = encoded.raw
    return format.pack_parameters(found, *shape, *strides)
