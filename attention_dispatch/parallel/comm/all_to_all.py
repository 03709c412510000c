"""A differentiable all-to-all between any parts of tensors: Ulysses' transposes, and gathers.

Its backward is its transpose. So, as with every gradient here, a rank receives the gradient of the sum of all
ranks' losses.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from attention_dispatch.parallel.comm.group import Group, forms_of, pack, room_for, unpack
from attention_dispatch.parallel.comm.layout import Spans, joined, length, located

Part = tuple[slice, ...]


class Side(NamedTuple):
    """A tensor's shape, and for each rank the parts of it that travel. Together they cover it."""

    shape: Sequence[int]
    parts: Sequence[Sequence[Part]]
    overlaps: bool = False


class Route(NamedTuple):
    source: Side
    target: Side

    def reversed(self) -> "Route":
        return Route(self.target, self.source)


def all_to_all(group: Group, routes: Sequence[Route], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensors if group.size == 1 else _AllToAll.apply(group, routes, *tensors)


def gather(group: Group, tensor: torch.Tensor, dim: int, spans: Sequence[Spans]) -> torch.Tensor:
    """The group's slices in the order of their positions, which `spans` gives for each rank."""
    dim %= tensor.dim()
    union = joined(span for held in spans for span in held)
    before = (slice(None),) * dim
    mine = [(*before, place) for place in located(spans[group.rank], spans[group.rank])]
    theirs = [[(*before, place) for place in located(held, union)] for held in spans]
    shape = (*tensor.shape[:dim], length(union), *tensor.shape[dim + 1 :])
    route = Route(Side(tensor.shape, [mine] * group.size, overlaps=True), Side(shape, theirs))
    return all_to_all(group, [route], tensor)[0]


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, routes: Sequence[Route], *tensors: torch.Tensor) -> Any:
        ctx.group, ctx.routes = group, routes
        # Checkpointing recomputes when a saved tensor is first read, and as far as the last one saved. A rank
        # with no heads saves nothing else, and must make the same transfers as the others.
        ctx.save_for_backward(torch.empty(0))
        return _move(group, routes, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        _ = ctx.saved_tensors
        return None, None, *_move(ctx.group, [route.reversed() for route in ctx.routes], grads)


def _move(group: Group, routes: Sequence[Route], tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    results = tuple(_allocate(route.target, x) for route, x in zip(routes, tensors, strict=True))
    outgoing = _by_rank([route.source for route in routes], tensors)
    incoming = _by_rank([route.target for route in routes], results)
    buffer = group.start(
        pack([part for parts in outgoing for part in parts], tensors[0].device),
        [room_for(forms_of(parts)) for parts in outgoing],
        [room_for(forms_of(parts)) for parts in incoming],
    ).wait()
    places = [place for parts in incoming for place in parts]
    summed = [r.target.overlaps for rank in range(group.size) for r in routes for _ in r.target.parts[rank]]
    for place, part, add in zip(places, unpack(buffer, forms_of(places)), summed, strict=True):
        (place.add_ if add else place.copy_)(part)
    return results


def _by_rank(sides: Sequence[Side], tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    return [
        [x[part] for side, x in zip(sides, tensors, strict=True) for part in side.parts[rank]]
        for rank in range(len(sides[0].parts))
    ]


def _allocate(side: Side, like: torch.Tensor) -> torch.Tensor:
    """Keeps (batch, length, heads, dim) in memory as it is, so that the model's next reshape is free."""
    order = list(range(like.dim()))
    if like.dim() == 4 and like.stride(3) == 1 and 0 < like.stride(1) < like.stride(2):
        order = [0, 2, 1, 3]
    result = torch.empty_permuted(side.shape, order, dtype=like.dtype, device=like.device)
    return result.zero_() if side.overlaps else result
