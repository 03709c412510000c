"""A call's allocations and launches, worked out from its tensors' layouts alone."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import empty_on_gpu, raw_stream
from attention_dispatch.kernels.runtime import driver
from attention_dispatch.kernels.runtime.buffers import Buffer, Shape
from attention_dispatch.kernels.runtime.sizes import rebuilt

# Shape, strides, dtype, and the address modulo 16.
Layout = tuple[Shape, Shape, torch.dtype, int]
# Takes each slot's address, the stream, and the tensor that holds each slot.
Step = Callable[[list[int], int, list[Any]], None]

_ALIGNMENT = 512  # Bytes, as from torch's allocator.


def layouts_of(tensors: Sequence[Any]) -> tuple[Layout | None, ...]:
    return tuple([x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() & 15) for x in tensors])


class Draft:
    """A program being written. Slot 0 is address 0; then come the inputs, and then the allocations.

    Each of its `steps` is a function that makes a `Step`, and that function's arguments.
    """

    def __init__(self, device: torch.device, inputs: int) -> None:
        self.device, self.index, self.inputs = device, -1 if device.index is None else device.index, inputs
        self.allocations: list[Buffer] = []
        self.steps: list[tuple[Callable[..., Step], tuple[Any, ...]]] = []
        self.binaries: list[Any] = []
        self.held: list[Tensor] = []

    def allocate(self, shape: Shape, strides: Shape | None, dtype: torch.dtype) -> Buffer:
        self.allocations.append(Buffer(self, 1 + self.inputs + len(self.allocations), shape, strides, dtype))
        return self.allocations[-1]

    def fill(self, buffer: Buffer, value: int) -> Buffer:
        """With 0, or an integer's -1: the values whose bytes are all alike."""
        assert value == 0 or (value == -1 and not buffer.dtype.is_floating_point)
        if self.index < 0:
            self.apply(Tensor.fill_, (buffer, value))
        else:
            self.steps.append((_filling, (buffer.slot, value & 255, buffer.nbytes)))
        return buffer

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.steps.append((_applying, (function, _as_views(args))))


def draw_up(function: Callable[..., Sequence[Any]], layouts: Sequence[Any], device: torch.device) -> Any:
    """The arguments of a `Program` that does `function(*tensors)`, for any tensors with these layouts.

    `function` sees only `Buffer`s, and returns new ones or None. It may bring real tensors of its own.
    """
    draft = Draft(device, len(layouts))
    results = function(*[x and Buffer(draft, slot, *x) for slot, x in enumerate(layouts, 1)])
    slots = [0 if result is None else result.slot for result in results]
    allocations: list[Any] = []
    scratch_bytes = 0
    for buffer in draft.allocations:
        if buffer.slot in slots:
            allocations.append((tuple(buffer.shape), buffer.stride(), buffer.dtype))
            if buffer not in results:
                draft.steps.append((_narrowing, (_as_views(results[slots.index(buffer.slot)]),)))
        else:
            allocations.append(scratch_bytes)
            scratch_bytes += -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT
    draft.allocations.clear()  # They point back to the draft, and that cycle would keep what it holds.
    return (
        device,
        allocations,
        scratch_bytes,
        draft.steps,
        slots,
        layouts_of(results),
        draft.binaries,
        draft.held,
    )


class Program:
    """Call it with the inputs, once its `binaries` are ready.

    Each allocation is a result's own layout, or an offset into one block of scratch memory.
    """

    __slots__ = (
        "allocations",
        "binaries",
        "empty",
        "held",
        "index",
        "result_slots",
        "results",
        "scratch",
        "steps",
    )

    def __init__(
        self,
        device: torch.device,
        allocations: Sequence[Any],
        scratch_bytes: int,
        steps: Sequence[Any],
        result_slots: Sequence[int],
        results: Sequence[Layout | None],
        binaries: list[Any],
        held: Sequence[Tensor],
    ) -> None:
        self.index = index = device.index
        self.empty = functools.partial(_empty_on, device) if index is None else empty_on_gpu
        self.allocations, self.scratch = allocations, (scratch_bytes,) if scratch_bytes else None
        self.steps = [make(*arguments) for make, arguments in steps]
        self.result_slots, self.results = result_slots, results
        self.binaries, self.held = binaries, held

    def __call__(self, *inputs: Tensor | None) -> list[Any]:
        tensors: list[Any] = [None, *inputs]
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        empty, scratch, start = self.empty, None, 0
        if self.scratch:
            scratch = empty(self.scratch, (1,), torch.uint8)
            start = scratch.data_ptr()
        for allocation in self.allocations:
            if type(allocation) is int:
                tensors.append(scratch)
                addresses.append(start + allocation)
            else:
                tensors.append(tensor := empty(*allocation))
                addresses.append(tensor.data_ptr())
        stream = 0 if self.index is None else raw_stream(self.index)
        for step in self.steps:
            step(addresses, stream, tensors)
        return [tensors[slot] for slot in self.result_slots]


def _empty_on(device: torch.device, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class _View(NamedTuple):
    slot: int
    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype


def _as_views(arg: Any) -> Any:
    if type(arg) is Buffer:
        return _View(arg.slot, arg.offset, arg.shape, arg.stride(), arg.dtype)
    return rebuilt(arg, [_as_views(member) for member in arg]) if isinstance(arg, tuple) else arg


def _as_tensors(arg: Any, addresses: list[int], tensors: list[Any]) -> Any:
    if type(arg) is _View:
        memory = tensors[arg.slot]
        start = (addresses[arg.slot] + arg.offset - memory.data_ptr()) // arg.dtype.itemsize
        typed = memory if memory.dtype == arg.dtype else memory.view(arg.dtype)
        return typed.as_strided(arg.shape, arg.strides, typed.storage_offset() + start)
    return rebuilt(arg, [_as_tensors(x, addresses, tensors) for x in arg]) if isinstance(arg, tuple) else arg


def _filling(slot: int, byte: int, count: int) -> Step:
    return lambda addresses, stream, tensors: driver.fill(addresses[slot], byte, count, stream)


def _applying(function: Callable[..., Any], args: tuple[Any, ...]) -> Step:
    return lambda addresses, stream, tensors: function(*_as_tensors(args, addresses, tensors))


def _narrowing(view: _View) -> Step:
    return lambda addresses, stream, tensors: tensors.__setitem__(
        view.slot, _as_tensors(view, addresses, tensors)
    )
