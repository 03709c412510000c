"""The ranks that share a sequence, and how they keep in step."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from attention_dispatch import errors
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.parallel.comm.all_to_all import gather
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, joined

Value = TypeVar("Value")

_OTHER_PARALLELISM = re.compile(r"(^|_)(dp|ddp|fsdp|data|batch|tp|pp|ep)(_|$)|^replicate$|^shard$", re.I)


class Ranks:
    """A mesh's ranks, numbered in row-major order: the order of their slices."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.groups = tuple(groups)
        self.rank = sum(group.rank * group.stride for group in groups)
        self.size = groups[0].size * groups[0].stride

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
        strides = [*mesh.shape[1:], 1]
        return cls([Group(mesh.get_group(dim), stride) for dim, stride in enumerate(strides)])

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

    def share(self, note: Any) -> list[Any]:
        notes = [note]
        for group in reversed(self.groups):
            notes = [each for shared in group.share(notes) for each in shared]
        return notes

    def together(self, step: Callable[[], tuple[Value, Any]]) -> tuple[Value, list[Any]]:
        """Runs a local step that gives a value and a note, and returns it with every rank's note.

        If the step fails on one rank it raises on all, which would otherwise wait for that one's transfers.
        """
        try:
            value, note = step()
        except Exception as error:
            self.share({"failed": [type(error).__name__, str(error)]})
            raise
        reports = self.share({"note": note})
        for rank, report in enumerate(reports):
            if "failed" in report:
                kind, message = report["failed"]
                raise getattr(errors, kind, AttentionError)(f"context rank {rank} raised {kind}: {message}")
        return value, [report["note"] for report in reports]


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
