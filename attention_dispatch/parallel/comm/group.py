"""The ranks along one dimension of a mesh, and the only two ways in which they talk."""

import json
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from attention_dispatch.compat.probing import tolerating

_ALIGNMENT = 16  # Bytes. Kernels read a received tensor where it lies.
_NOTE_BYTES = 1024  # Enough for a call's description; a longer note takes a second round.

_side_channels: "WeakKeyDictionary[dist.ProcessGroup, Any]" = WeakKeyDictionary()


class Form(NamedTuple):
    """A tensor in a buffer."""

    shape: Sequence[int]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def room(self) -> int:
        return -(-self.nbytes // _ALIGNMENT) * _ALIGNMENT


def forms_of(tensors: Sequence[torch.Tensor]) -> list[Form]:
    return [Form(x.shape, x.dtype) for x in tensors]


def room_for(forms: Sequence[Form]) -> int:
    return sum(form.room for form in forms)


def unpack(buffer: torch.Tensor, forms: Sequence[Form]) -> list[torch.Tensor]:
    tensors, start = [], 0
    for form in forms:
        tensors.append(buffer[start : start + form.nbytes].view(form.dtype).view(form.shape))
        start += form.room
    return tensors


def pack(tensors: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
    forms = forms_of(tensors)
    buffer = torch.empty(room_for(forms), dtype=torch.uint8, device=device)
    for place, tensor in zip(unpack(buffer, forms), tensors, strict=True):
        place.copy_(tensor)
    return buffer


def _wait_for(others: Callable[[], object]) -> None:
    try:
        others()
    except RuntimeError as error:
        raise dist.DistError(
            f"context parallelism: a rank has ended, or did not reach this call in time ({error})"
        ) from error


class Transfer(NamedTuple):
    work: Any
    incoming: torch.Tensor
    device: torch.device

    def wait(self) -> torch.Tensor:
        _wait_for(self.work.wait)
        return self.incoming.to(self.device)


class Group:
    """`stride` is the distance between neighbours in the mesh's row-major order. The default is one rank."""

    def __init__(self, process_group: dist.ProcessGroup | None = None, stride: int = 1) -> None:
        self.process_group = process_group
        self.stride = stride
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()

    def start(self, buffer: torch.Tensor, send_bytes: list[int], receive_bytes: list[int]) -> Transfer:
        """Starts to send consecutive parts of `buffer` to the ranks in order. Every rank must call it."""
        assert self.process_group is not None
        device = buffer.device
        if device.type != "cpu" and f"{device.type}:gloo" in self._backends:
            buffer = buffer.cpu()  # Ranks that share a GPU can't use NCCL, and gloo moves host memory.
        incoming = buffer.new_empty(sum(receive_bytes))
        work = dist.all_to_all_single(
            incoming, buffer, receive_bytes, send_bytes, self.process_group, async_op=True
        )
        return Transfer(work, incoming, device)

    @cached_property
    def _backends(self) -> str:
        return dist.get_backend_config(self.process_group)

    def share(self, note: Any) -> list[Any]:
        """Every rank's note, each made of JSON's types. This never waits for a GPU."""
        if self.size == 1:
            return [note]
        text = json.dumps(note).encode()
        framed = len(text).to_bytes(4, "little") + text
        notes = self._all_gather(framed, _NOTE_BYTES)
        longest = 4 + max(int.from_bytes(each[:4], "little") for each in notes)
        if longest > _NOTE_BYTES:
            notes = self._all_gather(framed, longest)
        return [json.loads(each[4:]) for each in notes]

    def _all_gather(self, data: bytes, size: int) -> list[bytearray]:
        # As an all-to-all it takes one hop, where gloo's all-gather takes one for each rank.
        copies, notes = bytearray(data[:size].ljust(size) * self.size), bytearray(size * self.size)
        outgoing, incoming = (torch.frombuffer(x, dtype=torch.uint8) for x in (copies, notes))
        _wait_for(lambda: self._side_channel().alltoall_base(incoming, outgoing, [], []).wait())
        return [notes[start : start + size] for start in range(0, len(notes), size)]

    def _side_channel(self) -> Any:
        """A gloo group of the same ranks, made without the rest of the world, which `new_group` needs."""
        assert self.process_group is not None
        if self.process_group not in _side_channels:
            timeout = dist.default_pg_timeout
            with tolerating("ranks wait for each other for torch's default time, not their group's"):
                backend = self.process_group._get_backend(self.process_group._device_types[0])
                timeout = backend.options._timeout
            store = dist.PrefixStore("attention_dispatch", self.process_group.get_group_store())
            _side_channels[self.process_group] = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        return _side_channels[self.process_group]


ALONE = Group()
