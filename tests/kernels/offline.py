"""Compiles kernels for a named GPU on a machine that has none."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attention_dispatch.kernels.runtime import launch


class Binary(NamedTuple):
    name: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    sass: str


class Driver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return f"sm_{self.capability}"  # Triton keeps one cache for each device.

    def get_current_stream(self, device):
        return 0


def disassemble(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        dump = subprocess.check_output(command, text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
    sass = "\n".join(re.findall(r"/\*([0-9a-f]{4,}\*/.*?) ?;", dump)).replace("*/", "")
    return Binary(compiled.name, registers, stack, compiled.metadata.shared, sass)


@contextlib.contextmanager
def compiling(capability=90):
    """Inside, `launch` takes CPU tensors, runs nothing, and adds a `Binary` to the yielded list."""
    binaries = []

    def compile_only(kernel, grid, args, options):
        binaries.append(disassemble(kernel.warmup(*launch.args_for_triton(args), grid=grid, **options)))

    with (
        mock.patch.object(triton.runtime.driver, "_active", Driver(capability)),
        mock.patch.object(launch, "_run", compile_only),
        mock.patch.object(launch, "_loaded", {}),
        mock.patch("torch.cuda.get_device_properties", return_value=mock.Mock(multi_processor_count=132)),
    ):
        yield binaries
    launch.multiprocessors.cache_clear()
