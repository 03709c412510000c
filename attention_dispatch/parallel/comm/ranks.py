"""The ranks that share a sequence, and how they keep in step."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from attention_dispatch import errors
from attention_dispatch.compat.distributed_names import group_named
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.parallel.comm import notes
from attention_dispatch.parallel.comm.all_to_all import gather
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, joined

Value = TypeVar("Value")

_NOTE_BYTES = 1024  # Enough for a call's description; a longer note takes a second round.
_OTHER_PARALLELISM = re.compile(r"(^|_)(dp|ddp|fsdp|data|batch|tp|pp|ep)(_|$)|^replicate$|^shard$", re.I)


class Ranks:
    """A mesh's ranks, numbered in row-major order: the order of their slices."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = tuple(groups)
        self.rank = sum(group.rank * group.stride for group in groups)
        self.size = groups[0].size * groups[0].stride
        self.name = "\n".join([group.process_group.group_name for group in groups if group.process_group])

    @classmethod
    def of(cls, mesh: DeviceMesh) -> "Ranks":
        if not isinstance(mesh, DeviceMesh):
            raise InvalidArguments(
                f"mesh is a {type(mesh).__name__}; pass a DeviceMesh, from init_device_mesh or from_group"
            )
        names = mesh.mesh_dim_names or ()
        if mesh.ndim > 2 or (mesh.ndim == 2 and any(map(_OTHER_PARALLELISM.search, names))):
            raise InvalidArguments(
                f"mesh has the dimensions {names or tuple(mesh.shape)}, and all its ranks would share "
                "one sequence; pass only the one or two that do, as in mesh['cp'] or mesh['ring', 'ulysses']"
            )
        return cls._over([mesh.get_group(dim) for dim in range(mesh.ndim)])

    @classmethod
    def named(cls, name: str) -> "Ranks":
        return cls._over([group_named(each) for each in name.split("\n")])

    @classmethod
    def _over(cls, process_groups: Sequence[Any]) -> "Ranks":
        strides = [each.size() for each in process_groups[1:]] + [1]
        return cls([Group(each, stride) for each, stride in zip(process_groups, strides, strict=True)])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ranks":
        return self  # A copy of a model runs on the same ranks.

    def along(self, group: Group, through: int | None = None) -> range:
        """The ranks of this rank's group, or of another rank's along the same dimension."""
        rank = self.rank if through is None else through
        first = rank - rank // group.stride % group.size * group.stride
        return range(first, first + group.size * group.stride, group.stride)

    def pooled(self, spans: Sequence[Spans], group: Group) -> list[Spans]:
        """Each rank's positions once it has those of its whole group."""
        if group.size == 1:
            return list(spans)
        groups = [self.along(group, rank) for rank in range(self.size)]
        return [joined(span for peer in peers for span in spans[peer]) for peers in groups]

    def gather(self, tensor: torch.Tensor, dim: int, spans: Sequence[Spans]) -> torch.Tensor:
        for group in reversed(self.groups):
            tensor = gather(group, tensor, dim, [spans[peer] for peer in self.along(group)])
            spans = self.pooled(spans, group)
        return tensor

    def post(self, note: bytes, device: torch.device | None) -> Callable[[], bytes]:
        groups = [group for group in self.groups if group.size > 1]
        return notes.post(groups, note, device) if groups else lambda: note

    def spread(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's vector, end to end. They have one size, and are no part of a call's data."""
        groups = [group for group in self.groups if group.size > 1]
        return notes.spread(groups, tensor.repeat(groups[-1].size)).wait()

    def share(self, note: Any, device: torch.device | None = None) -> list[Any]:
        """Every rank's note, each made of JSON's types. The host waits for them."""
        text = json.dumps(note).encode()
        framed, size = len(text).to_bytes(4, "little") + text, _NOTE_BYTES
        while True:
            everyone = self.post(framed[:size].ljust(size), device)()
            frames = [everyone[start : start + size] for start in range(0, len(everyone), size)]
            longest = 4 + max(int.from_bytes(frame[:4], "little") for frame in frames)
            if longest <= size:
                return [json.loads(frame[4:]) for frame in frames]
            size = longest

    def together(
        self, step: Callable[[], tuple[Value, Any]], device: torch.device
    ) -> tuple[Value, list[Any]]:
        """Runs a local step that gives a value and a note, and returns it with every rank's note.

        If the step fails on one rank it raises on all, which would otherwise wait for that one's transfers.
        """
        value, report, error = attempted(step)
        return value, self.share_report(report, error, device)

    def share_report(self, report: Any, error: Exception | None, device: torch.device | None) -> list[Any]:
        reports = self.share(report, device)
        if error is not None:
            raise error
        for rank, each in enumerate(reports):
            if "failed" in each:
                kind, message = each["failed"]
                raise getattr(errors, kind, AttentionError)(f"context rank {rank} raised {kind}: {message}")
        return [each["note"] for each in reports]


def attempted(step: Callable[[], tuple[Any, Any]]) -> tuple[Any, dict[str, Any], Exception | None]:
    """The step's value, what to tell the other ranks, and its error."""
    try:
        value, note = step()
    except Exception as error:
        return None, {"failed": [type(error).__name__, str(error)]}, error
    return value, {"note": note}, None


def require_same(facts: Sequence[dict[str, Any]]) -> None:
    """Raises, on every rank alike, if the ranks' facts differ."""
    for rank, own in enumerate(facts):
        for name in {**facts[0], **own}:
            if own.get(name) != facts[0].get(name):
                raise InvalidArguments(
                    f"the context ranks disagree on {name}: rank 0 has {facts[0].get(name)} and "
                    f"rank {rank} has {own.get(name)}; make the same call on each, where only the slice's "
                    "length may differ"
                )
