"""Repeats a call's allocations and launches without the Python that worked them out.

Launch arguments depend on the tensors' geometry and addresses, never on their contents. So the second call
with one geometry is recorded, and later ones only fill in new addresses. A call that runs any other torch
operator, or uses a tensor that it was not given, is never replayed.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from attention_dispatch.compat.torch_names import raw_stream
from attention_dispatch.kernels.runtime.launch import STREAM_AT, Address, Loaded, listener
from attention_dispatch.kernels.runtime.tma import TensorMaps, TmaDescriptor

Tensors = Sequence[Tensor | None]

_aten = torch.ops.aten
_EMPTY = (_aten.empty, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
_ZEROS = (_aten.zeros, _aten.new_zeros)
_MAX_TAPES = 512
_ALIGNMENT = 512  # Bytes, as from torch's allocator.
# Inductor's way to allocate, in half the time of `torch.empty_strided`.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
_shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class _Arguments(NamedTuple):
    """Recorded `values`, and the places among them that depend on addresses.

    `pointers` are (place, slot, byte offset), and `maps` the same with the tensor maps to look in.
    """

    values: list[Any]
    pointers: list[tuple[int, int, int]]
    maps: list[tuple[int, int, int, TensorMaps]]
    tuples: list[tuple[int, Any]]

    def at(self, addresses: list[int]) -> list[Any]:
        values, pointers, maps, tuples = self
        values = values.copy()
        for place, slot, offset in pointers:
            values[place] = addresses[slot] + offset
        for place, slot, offset, encoded in maps:
            values[place] = encoded[addresses[slot] + offset]
        for place, inner in tuples:
            values[place] = tuple(inner.at(addresses))
        return values


class _Tape(NamedTuple):
    """Slots number the inputs, then the allocations. `results` are slots, or None.

    An allocation is a tensor's geometry or, if only kernels use it, an offset into `scratch_bytes`.
    """

    allocations: list[Any]
    scratch_bytes: int
    zeroed: list[int]
    launches: list[tuple[Callable[..., None], _Arguments]]
    results: list[int | None]


_SEEN_ONCE, _UNREPEATABLE = object(), object()
_tapes: dict[tuple[Any, ...], Any] = {}


def call(function: Callable[..., Tensors], tensors: Tensors, *settings: Hashable) -> Tensors:
    """`function(*tensors, *settings)`, which depends on nothing else. The tensors are on the current GPU."""
    device = tensors[0].get_device()  # type: ignore[union-attr]
    key: list[Any] = [function, device, settings]
    addresses = []
    for tensor in tensors:
        if tensor is None:
            key.append(None)
            addresses.append(0)
        else:
            address = tensor.data_ptr()
            key += (tensor.shape, tensor.stride(), tensor.dtype, address & 15)
            addresses.append(address)
    tape = _tapes.get(signature := tuple(key))
    if type(tape) is _Tape:
        return _play(tape, tensors, addresses, device)
    if tape is _SEEN_ONCE:
        results, _tapes[signature] = _record(function, tensors, settings)
        return results
    if tape is None:  # Recording is slow, and a length that changes on every call would never repay it.
        if len(_tapes) >= _MAX_TAPES:
            _tapes.clear()
        _tapes[signature] = _SEEN_ONCE
    return function(*tensors, *settings)


def _play(tape: _Tape, inputs: Tensors, addresses: list[int], device: int) -> Tensors:
    allocations, scratch_bytes, zeroed, launches, results = tape
    slots: list[Any] = [*inputs]
    scratch = _allocate((scratch_bytes,), (1,), torch.uint8) if scratch_bytes else None
    start = 0 if scratch is None else scratch.data_ptr()
    for allocation in allocations:
        tensor = None if type(allocation) is int else _allocate(*allocation)
        slots.append(tensor)
        addresses.append(start + allocation if tensor is None else tensor.data_ptr())
    for slot in zeroed:
        slots[slot].zero_()
    stream = raw_stream(device)
    for launcher, recorded in launches:
        arguments = recorded.at(addresses)
        arguments[STREAM_AT] = stream
        launcher(*arguments)
    return [None if slot is None else slots[slot] for slot in results]


def _record(function: Callable[..., Tensors], tensors: Tensors, settings: tuple[Hashable, ...]) -> Any:
    # Detached, so that one tensor passed twice counts as two inputs.
    recorder = _Recorder([None if tensor is None else tensor.detach() for tensor in tensors])
    inputs, token = recorder.slots.copy(), listener.set(recorder.launched)
    try:
        with recorder:
            results = function(*inputs, *settings)
    finally:
        listener.reset(token)
    return results, recorder.tape(results) or _UNREPEATABLE


class _Recorder(TorchDispatchMode):
    """Holds every tensor that it meets, so that no id and no memory is used twice."""

    def __init__(self, inputs: list[Any]) -> None:
        super().__init__()
        self.slots, self.inputs, self.repeatable = inputs, len(inputs), True
        self.zeroed: list[int] = []
        self.launches: list[tuple[Callable[..., None], _Arguments]] = []
        self.views = {id(tensor): (slot, tensor) for slot, tensor in enumerate(inputs) if tensor is not None}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first recording would import Dynamo, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # In inference mode `contiguous`, `to` and `reshape` arrive as views, even when they copy.
        if func.is_view and isinstance(result, Tensor) and _shares_memory(result, args[0]):
            self.views[id(result)] = self._locate(args[0])[0], result
        elif func.overloadpacket in _EMPTY or func.overloadpacket in _ZEROS:
            if func.overloadpacket in _ZEROS:
                self.zeroed.append(len(self.slots))
            self.views[id(result)] = len(self.slots), result
            self.slots.append(result)
        else:
            self.repeatable = False
        return result

    def launched(self, loaded: Loaded | None, args: Sequence[Any], values: list[Any]) -> None:
        if loaded is None:
            self.repeatable = False
        else:
            arguments = self._arguments(loaded, args, values, STREAM_AT + 1 + len(loaded.header))
            self.launches.append((loaded.call, arguments))

    def _arguments(
        self, loaded: Loaded, args: Sequence[Any], values: Sequence[Any], place: int
    ) -> _Arguments:
        """`values` holds the launcher's form of `args`, from `place` on."""
        found = _Arguments([*values], [], [], [])
        for arg in args:
            if type(arg) is TmaDescriptor:
                maps = loaded.tensor_maps(len(found.maps), arg)
                found.maps.append((place, *self._locate(arg.tensor), maps))
                place += len(maps.geometry)
            elif type(arg) is Address:
                if arg.tensor is not None:
                    slot, offset = self._locate(arg.tensor)
                    found.pointers.append((place, slot, offset + arg.offset))
            elif isinstance(arg, Tensor):
                found.pointers.append((place, *self._locate(arg)))
            elif isinstance(arg, tuple):
                inner = self._arguments(loaded, arg, values[place], 0)
                if inner.pointers or inner.tuples:
                    found.tuples.append((place, inner))
            place += 1
        return found

    def tape(self, results: Tensors) -> _Tape | None:
        returned = [None if result is None else self._whole_allocation(result) for result in results]
        allocations: list[Any] = []
        scratch_bytes = 0
        for slot, tensor in enumerate(self.slots[self.inputs :], self.inputs):
            if slot in returned or slot in self.zeroed:
                allocations.append(_geometry(tensor))
            else:
                allocations.append(scratch_bytes)
                scratch_bytes += -(-tensor.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT
        return (
            _Tape(allocations, scratch_bytes, self.zeroed, self.launches, returned)
            if self.repeatable
            else None
        )

    def _whole_allocation(self, tensor: Tensor) -> int:
        slot, offset = self._locate(tensor)
        if slot < self.inputs or offset or _geometry(tensor) != _geometry(self.slots[slot]):
            self.repeatable = False
        return slot

    def _locate(self, tensor: Tensor) -> tuple[int, int]:
        """The slot that `tensor` is a view of, and its byte offset there."""
        if id(tensor) not in self.views:
            self.repeatable = False
            return 0, 0
        slot = self.views[id(tensor)][0]
        return slot, tensor.data_ptr() - self.slots[slot].data_ptr()


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype
