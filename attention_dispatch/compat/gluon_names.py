"""Gluon's names that differ among Triton 3.6 to 3.9. Only the Hopper kernels import this."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource as GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import tma


def _built_tma_add() -> Any:
    """Triton 3.6 and 3.7 have it in the compiler, but not in Gluon."""
    from triton._C.libtriton import ir
    from triton.experimental.gluon.language._core import builtin

    @builtin
    def add(sums: Any, coordinates: Any, tile: Any, _semantic: Any = None) -> None:
        coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
        _semantic.builder.create_async_tma_reduce(
            ir.DESCRIPTOR_REDUCE_KIND.ADD, sums.handle, coordinates, tile.handle
        )

    return add


_shared = gl.shared_memory_descriptor

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
reinterpret = getattr(_shared, "reinterpret", None) or _shared._reinterpret
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", None) or _built_tma_add()
