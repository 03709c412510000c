"""A call's allocations and launches, worked out once from its tensors' layouts."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import empty_on_gpu, raw_stream
from attention_dispatch.kernels.runtime import driver
from attention_dispatch.kernels.runtime.buffers import Buffer, Shape

# Shape, strides, dtype, and the address modulo 16.
Layout = tuple[Shape, Shape, torch.dtype, int]
# Takes each slot's address, the stream, and the tensor that holds each slot.
Step = Callable[[list[int], int, list[Any]], None]

_ALIGNMENT = 512  # Bytes, as from torch's allocator.


def layouts_of(tensors: Sequence[Any]) -> tuple[Layout | None, ...]:
    return tuple([x if x is None else (x.shape, x.stride(), x.dtype, x.data_ptr() & 15) for x in tensors])


class Draft:
    """A program being written. Slot 0 is address 0; then come the inputs, and then the allocations."""

    __slots__ = "allocations", "binaries", "device", "held", "index", "slots", "steps"

    def __init__(self, device: torch.device, inputs: int) -> None:
        self.device, self.index, self.slots = device, -1 if device.index is None else device.index, inputs
        self.allocations: list[Buffer] = []
        self.steps: list[Step] = []
        self.binaries: list[Any] = []
        self.held: list[Tensor] = []

    def allocate(self, shape: Shape, strides: Shape | None, dtype: torch.dtype) -> Buffer:
        self.slots += 1
        buffer = Buffer(self, self.slots, shape, strides, dtype)
        self.allocations.append(buffer)
        return buffer

    def add(self, launch: Step, binary: Any, real_tensors: list[Tensor]) -> None:
        self.steps.append(launch)
        self.binaries.append(binary)
        self.held += real_tensors

    def fill(self, buffer: Buffer, value: int) -> Buffer:
        """With 0, or an integer's -1: the values whose bytes are all alike."""
        assert value == 0 or (value == -1 and not buffer.dtype.is_floating_point)
        slot, byte, count = buffer.slot, value & 255, buffer.nbytes
        if self.index < 0:
            self.apply(Tensor.fill_, (buffer, value))
        else:
            self.steps.append(lambda addresses, stream, _: driver.fill(addresses[slot], byte, count, stream))
        return buffer

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.steps.append(lambda addresses, _, tensors: function(*_real(args, addresses, tensors)))


def _real(arg: Any, addresses: list[int], tensors: list[Any]) -> Any:
    if type(arg) is Buffer:
        return arg.within(tensors[arg.slot], addresses[arg.slot])
    if isinstance(arg, tuple) and type(arg) is not torch.Size:
        return getattr(arg, "_make", tuple)([_real(member, addresses, tensors) for member in arg])
    return arg


class Program:
    """`function(*tensors)` for any tensors with these layouts. It returns new tensors, or None for some.

    `function` sees only `Buffer`s, so nothing but the layouts can decide what it launches. It may add real
    tensors of its own, which the program then holds. Call it once its `binaries` are ready.
    """

    def __init__(
        self, function: Callable[..., Sequence[Any]], layouts: Sequence[Layout | None], device: torch.device
    ) -> None:
        draft = Draft(device, len(layouts))
        results = function(*[x and Buffer(draft, slot, *x) for slot, x in enumerate(layouts, 1)])
        self.results: Sequence[Buffer | None] = results
        self.steps, self.binaries, self.held, self.index = (
            draft.steps,
            draft.binaries,
            draft.held,
            draft.index,
        )
        self.empty = empty_on_gpu if self.index >= 0 else functools.partial(_empty_on, device)
        self.result_slots = [0 if result is None else result.slot for result in results]
        # Each is a result's own tensor, or an offset into one block of scratch memory.
        self.allocations: list[Any] = []
        self.scratch_bytes = 0
        for buffer in draft.allocations:
            if buffer.slot not in self.result_slots:
                self.allocations.append(self.scratch_bytes)
                self.scratch_bytes += (
                    math.prod(buffer.shape) * buffer.dtype.itemsize + _ALIGNMENT - 1 & -_ALIGNMENT
                )
                continue
            self.allocations.append((buffer.shape, buffer.stride(), buffer.dtype))
            if buffer not in results:
                self.steps.append(
                    functools.partial(_take_view, results[self.result_slots.index(buffer.slot)])
                )
        del draft.allocations, draft.steps, draft.held  # Buffers point to it, and a cycle would keep `held`.

    def __call__(self, *inputs: Tensor | None) -> list[Any]:
        tensors: list[Any] = [None, *inputs]
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        empty, scratch, start = self.empty, None, 0
        if self.scratch_bytes:
            scratch = empty((self.scratch_bytes,), (1,), torch.uint8)
            start = scratch.data_ptr()
        for allocation in self.allocations:
            if type(allocation) is int:
                tensors.append(scratch)
                addresses.append(start + allocation)
            else:
                tensors.append(tensor := empty(*allocation))
                addresses.append(tensor.data_ptr())
        stream = raw_stream(self.index) if self.index >= 0 else 0
        for step in self.steps:
            step(addresses, stream, tensors)
        return [tensors[slot] for slot in self.result_slots]


def _empty_on(device: torch.device, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _take_view(view: Buffer, addresses: list[int], stream: int, tensors: list[Any]) -> None:
    tensors[view.slot] = view.within(tensors[view.slot], addresses[view.slot])
