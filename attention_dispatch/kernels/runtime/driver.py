"""The few calls of the CUDA driver's public API that loading and launching need.

They go through ctypes, since only some builds of torch bring `cuda-bindings`.
"""

import ctypes
import functools
import struct
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import torch

# From cuda.h.
_DEVICE_MOST_SHARED_MEMORY = 97
_FUNCTION_MOST_THREADS, _FUNCTION_STATIC_SHARED, _FUNCTION_MOST_DYNAMIC_SHARED = 0, 1, 8
_PREFER_SHARED = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DEFAULT_SHARED_MEMORY = 48 * 1024

# A `CUlaunchAttribute` that lets a kernel start before the one ahead of it has ended.
DEPENDENT_LAUNCH = ctypes.create_string_buffer(struct.pack("i4xi", _PROGRAMMATIC_STREAM_SERIALIZATION, 1), 72)


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def version() -> int:
    return _ask(library().cuDriverGetVersion)


def _ask(function: Any, *arguments: Any) -> int:
    answer = c_int()
    check(function(byref(answer), *arguments))
    return answer.value


def ensure_context(device: int) -> None:
    """A new thread, such as autograd's, has none until it calls the CUDA runtime."""
    cuda, context = library(), c_void_p()
    check(cuda.cuCtxGetCurrent(byref(context)))
    if not context:
        check(cuda.cuDevicePrimaryCtxRetain(byref(context), _ask(cuda.cuDeviceGet, device)))
        check(cuda.cuCtxSetCurrent(context))


def load(cubin: bytes, name: str, device: int, threads: int, shared_bytes: int) -> c_void_p:
    """The kernel, on `device`, which is the current one. It stays loaded: a CUDA graph may hold it."""
    ensure_context(device)
    cuda, module, function = library(), c_void_p(), c_void_p()
    room = _ask(cuda.cuDeviceGetAttribute, _DEVICE_MOST_SHARED_MEMORY, _ask(cuda.cuDeviceGet, device))
    if shared_bytes > room:
        raise RuntimeError(f"it needs {shared_bytes:,} bytes of shared memory, and this GPU has {room:,}")
    check(cuda.cuModuleLoadData(byref(module), cubin))
    check(cuda.cuModuleGetFunction(byref(function), module, name.encode()))
    if threads > _ask(cuda.cuFuncGetAttribute, _FUNCTION_MOST_THREADS, function):
        raise RuntimeError(f"this GPU has too few registers for its {threads} threads")
    if shared_bytes > _DEFAULT_SHARED_MEMORY:
        room -= _ask(cuda.cuFuncGetAttribute, _FUNCTION_STATIC_SHARED, function)
        check(cuda.cuFuncSetCacheConfig(function, _PREFER_SHARED))
        check(cuda.cuFuncSetAttribute(function, _FUNCTION_MOST_DYNAMIC_SHARED, room))
    return function


def parameter_sizes(function: c_void_p) -> list[int] | None:
    """In bytes. Drivers before 12.4 don't tell."""
    if not hasattr(library(), "cuFuncGetParamInfo"):
        return None
    sizes: list[int] = []
    offset, size = c_size_t(), c_size_t()
    while library().cuFuncGetParamInfo(function, c_size_t(len(sizes)), byref(offset), byref(size)) == 0:
        sizes.append(size.value)
    return sizes


def fill(address: int, byte: int, count: int, stream: int) -> None:
    check(library().cuMemsetD8Async(c_void_p(address), byte, c_size_t(count), c_void_p(stream)))
