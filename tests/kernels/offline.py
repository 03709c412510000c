"""Compiles kernels for a named GPU on a machine that has none, and stands in for the CUDA driver."""

import contextlib
import ctypes
import functools
import re
import struct
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton

from attention_dispatch import request
from attention_dispatch.dispatch import plan, signature
from attention_dispatch.kernels.ops import families, programs
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.runtime import driver, launch, tma

# The most that one program may use, in KiB.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class Binary(NamedTuple):
    name: str
    registers: int
    stack_bytes: int
    sass: str
    parameter_sizes: list


class Launched(NamedTuple):
    """`parameters` are bytes, as the driver would copy them."""

    binary: Binary
    grid: tuple
    threads: int
    shared_bytes: int
    stream: int
    dependent: bool
    parameters: list


@functools.cache
def disassemble(cubin, name):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", "-elf", file.name]
        dump = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
    sass = "\n".join(re.findall(r"/\*([0-9a-f]{4,}\*/.*?) ?;", dump)).replace("*/", "")
    sizes = re.findall(r"Ordinal\s*: (\w+)\s+Offset\s*: \w+\s+Size\s*: (\w+)", dump)
    return Binary(
        name, registers, stack, sass, [size for _, size in sorted((int(a, 0), int(b, 0)) for a, b in sizes)]
    )


def _address(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


def _answer(pointer, value):
    pointer._obj.value = value
    return 0


class Driver:
    """It runs nothing. A map is its address, then the other arguments that it was encoded from."""

    def __init__(self, capability):
        self.version = 13020
        self.shared_bytes = SHARED_MEMORY[capability] * 1024
        self.cubins, self.functions, self.launches, self.binaries = [], [], [], []

    def __getattr__(self, name):
        assert name in {"cuCtxGetCurrent", "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent"} | {
            "cuFuncSetCacheConfig",
            "cuFuncSetAttribute",
            "cuGetErrorString",
        }
        return lambda *arguments: 0

    def cuDriverGetVersion(self, answer):
        return _answer(answer, self.version)

    def cuDeviceGetAttribute(self, answer, attribute, device):
        return _answer(answer, self.shared_bytes)

    def cuFuncGetAttribute(self, answer, attribute, function):
        return _answer(answer, 1024 if attribute == 0 else 0)

    def cuModuleLoadData(self, module, cubin):
        self.cubins.append(cubin)
        return _answer(module, len(self.cubins))

    def cuModuleGetFunction(self, function, module, name):
        self.functions.append(disassemble(self.cubins[module.value - 1], name.decode()))
        return _answer(function, len(self.functions))

    def cuFuncGetParamInfo(self, function, index, offset, size):
        sizes = self.functions[function.value - 1].parameter_sizes
        return _answer(size, sizes[index.value]) if index.value < len(sizes) else 1

    def cuTensorMapEncodeTiled(self, encoded, kind, rank, address, sizes, strides, box, steps, *modes):
        assert _address(encoded) % 64 == 0
        strides = (ctypes.c_uint64 * (rank - 1)).from_address(_address(strides))
        assert address.value % 16 == 0 and all(stride and stride % 16 == 0 for stride in strides)
        facts = [*struct.unpack_from(f"{rank}Q", sizes), *strides, *box]
        encoded[:] = struct.pack(f"Q8x5B{len(facts)}Q", address.value, kind, *modes, *facts).ljust(128, b"\0")
        return 0

    def cuLaunchKernelEx(self, config, function, places, extra):
        binary = self.functions[function.value - 1]
        *grid, threads, _, _, shared, stream, _, count = struct.unpack("7I2QI", ctypes.string_at(config, 52))
        parameters = [ctypes.string_at(*pair) for pair in zip(places, binary.parameter_sizes, strict=True)]
        self.launches.append(Launched(binary, tuple(grid), threads, shared, stream, bool(count), parameters))
        self.binaries.append(binary)
        return 0


@contextlib.contextmanager
def gpu(capability=90):
    """Inside, CPU tensors count as this GPU's. Yields the `Driver`. Starting Triton's own is an error."""
    stand_in = Driver(capability)

    def on_hopper(index):
        return capability == 90

    with (
        mock.patch.object(type(triton.runtime.driver), "active", property(lambda self: 1 / 0)),
        mock.patch.object(driver, "library", lambda: stand_in),
        mock.patch.object(launch, "raw_stream", lambda device: 0),
        mock.patch.object(launch, "_binaries", {}),
        mock.patch.multiple(programs, _programs={}, _formulas={}),
        mock.patch.dict(signature._plans, clear=True),
        mock.patch.object(plan, "_row_without_request", lambda *_: None),  # It asks the tensor's device.
        mock.patch.object(tiling, "on_hopper", on_hopper),
        mock.patch.object(families, "on_hopper", on_hopper),
        mock.patch.object(families, "best_for", families.best_for.__wrapped__),
        mock.patch.dict(request._generations, {-1: capability}),
        mock.patch.object(request.Request, "capability", divmod(capability, 10)),
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(multi_processor_count=132)),
    ):
        yield stand_in
    driver.multiprocessors.cache_clear()
    tma.Maps.cache_clear()
    driver.version.cache_clear()
