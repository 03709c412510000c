"""One variant of a kernel, on one device: compiled, loaded, and given memory for its parameters."""

import ctypes
import struct
import threading
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from attention_dispatch.kernels.runtime import driver
from attention_dispatch.kernels.runtime.signature import Form, Signature
from attention_dispatch.request import capability_of
from attention_dispatch.utils.log import logger
from attention_dispatch.utils.text import cause_of

_SCRATCH_POINTERS = 2  # Triton's last parameters, which our kernels don't use.
_TENSOR_MEMORY_COLUMNS = 512
# Triton 3.9 warns that its default for fusing is about to change. Checks of overflow only lengthen a compile.
_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}
_NOTHING = ctypes.c_uint64(0)
# A `CUlaunchConfig`: the grid; the block and its shared memory; the stream; the attributes and their count.
_GRID, _BLOCK, _STREAM, _ATTRIBUTES = "3I", struct.Struct("4I4x"), "Q", struct.Struct("QI4x")


class Binary:
    """It can be launched once it `is_ready`. If it never can be, `failure` says why.

    A launch writes its pointers, maps, numbers, grid, `block` and stream to `staging`, in that order.
    """

    def __init__(self, kernel: Any, device: int, forms: tuple[Form, ...], options: dict[str, Any]) -> None:
        self.kernel, self.device, self.options = kernel, device, options
        self.name: str = kernel.fn.__name__
        self.is_ready = False
        self.failure: str | None = None
        self.pack_numbers: Any = lambda *numbers: b""
        try:
            self.signature = Signature(kernel.fn, forms, options)
            self.pack_numbers = struct.Struct(self.signature.formats["numbers"] + _GRID).pack
        except Exception as error:  # It rests on how Triton spells types.
            self.fail("compiled", error)

    def fail(self, stage: str, error: BaseException) -> None:
        self.failure = f"a kernel can't be {stage} ({cause_of(error)})"
        logger.debug("%s can't be %s", self.name, stage, exc_info=error)

    def compile(self, parsing: Callable[[Any], Any]) -> Any:
        """With a target of our own, Triton never starts its driver, which would build a C extension.

        `parsing` decorates the first stage, which a binary in Triton's cache skips.
        """
        kind, signature = ASTSource, self.signature
        if self.kernel.is_gluon():
            from attention_dispatch.compat.gluon_names import GluonASTSource as kind
        source = kind(self.kernel, signature.types, signature.constexprs, signature.attributes)
        source.make_ir = parsing(source.make_ir)
        options = {name: value for name, value in self.options.items() if name not in signature.types}
        major, minor = capability_of(self.device)
        return triton.compile(source, GPUTarget("cuda", 10 * major + minor, 32), _OPTIONS | options)

    def load(self, compiled: Any) -> None:
        facts, signature = compiled.metadata, self.signature
        if facts.global_scratch_size or facts.profile_scratch_size:
            raise RuntimeError("Triton gave it scratch memory, as it does under a profiler of its own")
        if (getattr(facts, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
            raise RuntimeError("this GPU has too little tensor memory for it")
        threads = 32 * facts.num_warps
        function = driver.load(compiled.asm["cubin"], facts.name, self.device, threads, facts.shared)
        sizes = [size for _, _, size in signature.parameters] + [8] * _SCRATCH_POINTERS
        boxes = [(x["block_size"], x["swizzle"]) for x in getattr(facts, "tensordesc_meta", None) or ()]
        if driver.parameter_sizes(function) not in (None, sizes) or boxes != [
            (x.box, x.swizzle) for x in signature.map_formats
        ]:
            raise RuntimeError(f"Triton {triton.__version__} passes parameters in a way that we don't know")

        self.block = _BLOCK.pack(threads, 1, 1, facts.shared)
        numbers_and_grid = signature.sizes["numbers"] + struct.calcsize(_GRID)
        front = signature.formats["pointers"] + signature.formats["maps"]
        self.pack_into = struct.Struct(f"{front}{numbers_and_grid}s{_BLOCK.size}s{_STREAM}").pack_into
        self.staging = _Staging(function, self.device, signature, facts.launch_pdl)
        self.is_ready = True


class _Staging(threading.local):
    """Each thread has its own, so launches need no lock. The driver copies from it before it returns."""

    def __init__(self, function: ctypes.c_void_p, device: int, signature: Signature, dependent: bool) -> None:
        driver.ensure_context(device)
        pointers, maps, numbers = signature.sizes.values()
        config_at = pointers + maps + numbers
        attributes_at = config_at + struct.calcsize(f"{_GRID}{_BLOCK.size}s{_STREAM}")
        memory = ctypes.create_string_buffer(attributes_at + _ATTRIBUTES.size)
        _ATTRIBUTES.pack_into(memory, attributes_at, ctypes.addressof(driver.DEPENDENT_LAUNCH), dependent)
        start = ctypes.addressof(memory)
        starts = {"pointers": start, "maps": start + pointers, "numbers": start + pointers + maps}
        places = [starts[section] + offset for section, offset, _ in signature.parameters]
        places += [ctypes.addressof(_NOTHING)] * _SCRATCH_POINTERS
        arguments = ctypes.byref(memory, config_at), function, (ctypes.c_void_p * len(places))(*places), None
        self.space = memory, driver.library().cuLaunchKernelEx, arguments
