"""Launches kernels in a few microseconds of host time, where Triton's own call takes tens."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton

from attention_dispatch.compat.torch_names import current_device, raw_stream
from attention_dispatch.kernels.runtime.tma import TensorMaps, TmaDescriptor, for_triton, make_context_current

# The direct call follows the argument order of this release's C launcher. Others take Triton's own path.
_DIRECT = triton.__version__.startswith("3.6.")
_MAX_GEOMETRIES = 512
STREAM_AT = 3  # In the launcher's arguments, after the grid.


class Address(NamedTuple):
    """An int64 argument: the address of a tensor's byte, or 0 for None, which spares a compiled variant."""

    tensor: torch.Tensor | None
    offset: int = 0

    def __int__(self) -> int:
        return 0 if self.tensor is None else self.tensor.data_ptr() + self.offset


class Loaded(NamedTuple):
    """A compiled kernel's C launcher, and the arguments that are the same for each of its launches."""

    call: Callable[..., None]
    header: tuple[Any, ...]
    constants: tuple[Any, ...]
    map_formats: Sequence[dict[str, Any]]
    geometries: dict[tuple[Any, ...], TensorMaps]

    def tensor_maps(self, index: int, descriptor: TmaDescriptor) -> TensorMaps:
        """Those of the kernel's `index`th `TmaDescriptor` argument."""
        geometry = (index, descriptor.tensor.shape, descriptor.tensor.stride())
        maps = self.geometries.get(geometry)
        if maps is None:
            if len(self.geometries) >= _MAX_GEOMETRIES:
                self.geometries.clear()
            maps = self.geometries[geometry] = TensorMaps(descriptor.tensor, self.map_formats[index])
        return maps


_loaded: dict[tuple[Any, ...], Loaded] = {}
# Told of each launch: its `Loaded` (None on Triton's own path), its arguments, and the launcher's.
listener: ContextVar[Callable[[Loaded | None, Sequence[Any], list[Any]], None] | None] = ContextVar(
    "attention_dispatch.launch_listener", default=None
)


def launch(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, on the current device and stream.

    `args` are `TmaDescriptor`, `Address`, and tensors, numbers or None, which may be in tuples.
    Keywords are the constexpr parameters, which come last in the kernel's signature, and compile options.
    """
    key = [kernel.fn, *options.items()]
    descriptors: list[int] = []
    flat = _lower(args, key, descriptors)
    device = current_device() if _loaded else None
    loaded = _loaded.get((device, *key))
    if loaded is None:
        _launch_by_triton(kernel, grid, args, options, key)
    else:
        while descriptors:
            at = descriptors.pop()
            maps = loaded.tensor_maps(len(descriptors), flat[at])
            flat[at : at + 1] = maps[flat[at].tensor.data_ptr()], *maps.geometry
        stream = raw_stream(device)
        flat = [*(*grid, 1, 1)[:STREAM_AT], stream, *loaded.header, *flat, *loaded.constants]
        loaded.call(*flat)
    if tell := listener.get():
        tell(loaded, args, flat)


def _lower(args: Sequence[Any], key: list[Any], descriptors: list[int]) -> list[Any]:
    """Turns tensors into addresses, and extends `key` with all that Triton may specialise a binary on."""
    flat: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append((2 if arg == 1 else not arg & 15) if -(2**31) <= arg < 2**31 else 3 + (not arg & 15))
        elif kind is TmaDescriptor:
            key += (arg.tensor.dtype, arg.block)
            descriptors.append(len(flat))
        elif kind is Address:
            arg = int(arg)
        elif kind is float or arg is None:
            key.append(kind)
        elif isinstance(arg, tuple):
            key += (kind, len(arg))
            arg = tuple(_lower(arg, key, descriptors))
        elif isinstance(arg, torch.Tensor):
            key += (arg.dtype, arg.get_device())
            arg = arg.data_ptr()
            key.append(not arg & 15)
        else:
            key.append(arg if kind is not bool else kind)
        flat.append(arg)
    return flat


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _run(kernel: Any, grid: Sequence[int], args: Sequence[Any], options: dict[str, Any]) -> Any:
    if any(type(arg) is TmaDescriptor for arg in args):
        make_context_current()
    return kernel[tuple(grid)](*args_for_triton(args), **options)


def args_for_triton(args: Sequence[Any]) -> list[Any]:
    convert: dict[type, Callable[[Any], Any]] = {TmaDescriptor: for_triton, Address: int}
    return [convert[type(arg)](arg) if type(arg) in convert else arg for arg in args]


def _launch_by_triton(
    kernel: Any, grid: Sequence[int], args: Sequence[Any], options: dict[str, Any], key: list[Any]
) -> None:
    # Triton 3.9 warns that its default is about to change.
    compiled = _run(kernel, grid, args, {"enable_fp_fusion": True, **options})
    if compiled is None or not _DIRECT:  # The interpreter compiles nothing.
        return
    launcher = compiled.run
    if launcher.global_scratch_size or launcher.profile_scratch_size:
        return
    call = launcher.launch
    if inspect.isfunction(call):  # Triton's wrapper, which would encode every tensor map on every call.
        call = inspect.getclosurevars(call).nonlocals["launcher"]
    no_scratch, no_hooks = (None, None), (None, None, None)
    modes = (launcher.launch_cooperative_grid, launcher.launch_pdl)
    header = (compiled.function, *modes, *no_scratch, compiled.packed_metadata, *no_hooks)
    constants = (None,) * (len(kernel.params) - len(args))
    formats = getattr(compiled.metadata, "tensordesc_meta", ())
    if all(param.is_constexpr for param in kernel.params[len(args) :]):
        _loaded[(torch.cuda.current_device(), *key)] = Loaded(call, header, constants, formats, {})
