"""Launches kernels in a few microseconds of host time, where Triton's own call takes tens."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

# The direct call follows the argument order of this release's C launcher. Others take Triton's own path.
_DIRECT = triton.__version__.startswith("3.6.")
_MAX_TENSOR_MAPS = 512


class Tiled(NamedTuple):
    """A kernel argument that arrives as a TMA descriptor with this block shape and `tile_layout`."""

    tensor: torch.Tensor
    block: tuple[int, ...]


class _Loaded(NamedTuple):
    call: Callable[..., None]
    header: tuple[Any, ...]
    constants: tuple[Any, ...]
    map_formats: Sequence[dict[str, Any]]
    tensor_maps: dict[tuple[Any, ...], list[Any]]


_loaded: dict[tuple[Any, ...], _Loaded] = {}


def launch(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`, on the current device and stream.

    `args` are tensors, `Tiled`, ints, floats, bools, None, or tuples of these without `Tiled`. Keywords are
    the constexpr parameters, which come last in the kernel's signature, and compile options.
    """
    key = [kernel.fn, *options.items()]
    tiled: list[int] = []
    flat = _lower(args, key, tiled)
    if not _loaded:
        return _launch_by_triton(kernel, grid, args, options, key)
    device = torch._C._cuda_getDevice()
    loaded = _loaded.get((device, *key))
    if loaded is None:
        return _launch_by_triton(kernel, grid, args, options, key)
    while tiled:
        at = tiled.pop()
        flat[at : at + 1] = _tensor_map(loaded, len(tiled), flat[at])
    x, y, z = (*grid, 1, 1)[:3]
    stream = torch._C._cuda_getCurrentRawStream(device)
    return loaded.call(x, y, z, stream, *loaded.header, *flat, *loaded.constants)


def _lower(args: Sequence[Any], key: list[Any], tiled: list[int]) -> list[Any]:
    """Turns tensors into addresses, and extends `key` with all that Triton may specialise a binary on."""
    flat: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is int:
            key.append((2 if arg == 1 else not arg & 15) if -(2**31) <= arg < 2**31 else 3 + (not arg & 15))
        elif kind is Tiled:
            key += (arg.tensor.dtype, arg.block)
            tiled.append(len(flat))
        elif kind is float or arg is None:
            key.append(kind)
        elif isinstance(arg, tuple):
            key += (kind, len(arg))
            arg = tuple(_lower(arg, key, tiled))
        elif isinstance(arg, torch.Tensor):
            key += (arg.dtype, arg.get_device())
            arg = arg.data_ptr()
            key.append(not arg & 15)
        else:
            key.append(arg if kind is not bool else kind)
        flat.append(arg)
    return flat


def tile_layout(block: Sequence[int], itemsize: int) -> Any:
    """The shared-memory layout of a `Tiled` argument: the widest swizzle that its rows allow."""
    from triton.experimental.gluon.language import NVMMASharedLayout

    return NVMMASharedLayout(min(128, block[-1] * itemsize), 8 * itemsize, rank=len(block))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _descriptor(tiled: Tiled) -> Any:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    tensor, block = tiled
    # A dimension of size 1 may have any stride in torch, but not in a tensor map.
    strides = [
        16 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    layout = tile_layout(block, tensor.itemsize)
    return TensorDescriptor(tensor, list(tensor.shape), [*strides[:-1], 1], list(block), layout)


def _tensor_map(loaded: _Loaded, index: int, tiled: Tiled) -> list[Any]:
    # A map holds an address and a geometry, never contents, so one kept for reused memory is still right.
    tensor = tiled.tensor
    key = (index, tensor.data_ptr(), tensor.shape, tensor.stride())
    encoded = loaded.tensor_maps.get(key)
    if encoded is None:
        from triton.backends.nvidia.driver import make_tensordesc_arg

        if len(loaded.tensor_maps) >= _MAX_TENSOR_MAPS:
            loaded.tensor_maps.clear()
        _make_context_current()
        encoded = loaded.tensor_maps[key] = make_tensordesc_arg(_descriptor(tiled), loaded.map_formats[index])
    return encoded


def _make_context_current() -> None:
    # Encoding a map needs a CUDA context, which a new thread (autograd's, say) lacks until it calls CUDA.
    torch.cuda.set_device(torch.cuda.current_device())


def _run(kernel: Any, grid: Sequence[int], args: Sequence[Any], options: dict[str, Any]) -> Any:
    if any(type(arg) is Tiled for arg in args):
        _make_context_current()
    return kernel[tuple(grid)](*args_for_triton(args), **options)


def args_for_triton(args: Sequence[Any]) -> list[Any]:
    return [_descriptor(arg) if type(arg) is Tiled else arg for arg in args]


def _launch_by_triton(
    kernel: Any, grid: Sequence[int], args: Sequence[Any], options: dict[str, Any], key: list[Any]
) -> None:
    compiled = _run(kernel, grid, args, options)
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
        _loaded[(torch.cuda.current_device(), *key)] = _Loaded(call, header, constants, formats, {})
