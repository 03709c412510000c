"""The ranks along one dimension of a mesh, and the one collective by which they talk."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.distributed as dist


def lost_rank(cause: object) -> Exception:
    return dist.DistError(
        f"context parallelism: a rank has ended, or did not reach this call in time ({cause})"
    )


class Transfer(NamedTuple):
    work: Any
    incoming: torch.Tensor
    device: torch.device

    def wait(self) -> torch.Tensor:
        """Under NCCL it is the current stream that waits, and not the host."""
        try:
            self.work.wait()
        except RuntimeError as error:
            raise lost_rank(error) from error
        return self.incoming.to(self.device)


class Group:
    """`stride` is the distance between neighbours in the mesh's row-major order. The default is one rank."""

    def __init__(self, process_group: dist.ProcessGroup | None = None, stride: int = 1) -> None:
        self.process_group = process_group
        self.stride = stride
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        self.on_start: Callable[[torch.device, list[int], list[int]], None] | None = None

    def start(self, buffer: torch.Tensor, send_bytes: list[int], receive_bytes: list[int]) -> Transfer:
        """Starts to send consecutive parts of `buffer` to the ranks in order. Every rank must call it."""
        if self.on_start is not None:
            self.on_start(buffer.device, send_bytes, receive_bytes)
        return self.exchange(buffer, send_bytes, receive_bytes)

    def exchange(self, buffer: torch.Tensor, send_bytes: list[int], receive_bytes: list[int]) -> Transfer:
        """`start`, for what is no part of a call's data."""
        device = buffer.device
        if not buffer.is_cpu and self.backends.get(device.type) == "gloo":
            buffer = buffer.cpu()  # gloo moves host memory.
        incoming = buffer.new_empty(sum(receive_bytes))
        work = dist.all_to_all_single(
            incoming, buffer, receive_bytes, send_bytes, self.process_group, async_op=True
        )
        return Transfer(work, incoming, device)

    @cached_property
    def backends(self) -> dict[str, str]:
        """By type of device."""
        return dict(pair.split(":") for pair in dist.get_backend_config(self.process_group).split(","))

    def divided(self, inner: int) -> tuple["Group", "Group"]:
        """This rank's two groups if the ranks were a mesh whose last dimension has this size."""
        return _Subgroup(self, self.size // inner, inner), _Subgroup(self, inner, 1)


class _Subgroup(Group):
    """It needs no communicator of its own, so all the subgroups along a dimension must transfer together."""

    def __init__(self, whole: Group, size: int, stride: int) -> None:
        super().__init__(stride=stride)
        self.whole, self.size, self.rank = whole, size, whole.rank // stride % size
        first = whole.rank - self.rank * stride
        self.members = slice(first, first + size * stride, stride)

    def start(self, buffer: torch.Tensor, send_bytes: list[int], receive_bytes: list[int]) -> Transfer:
        sent, received = [0] * self.whole.size, [0] * self.whole.size
        sent[self.members], received[self.members] = send_bytes, receive_bytes
        return self.whole.start(buffer, sent, received)


ALONE = Group()
