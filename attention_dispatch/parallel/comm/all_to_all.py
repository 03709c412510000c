"""A differentiable all-to-all from slices of the sequence to shares of the heads, and back.

Its backward is its transpose. So, as with every gradient here, a rank receives the gradient of the sum of all
ranks' losses.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attention_dispatch.parallel.comm.backward import outside_autocast
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, length
from attention_dispatch.parallel.comm.wire import bundle_of, pack, widened


class _Run(NamedTuple):
    """Neighbouring ranks whose heads one copy moves: `size` each, `step` apart, from `first` on."""

    first: int
    size: int
    step: int
    ranks: int


class Route:
    """For each rank of a group, the heads that it takes and the positions that it gives.

    A slice is (batch, every head, own positions, dim), and a share (batch, own heads, every position, dim).
    """

    def __init__(self, rank: int, heads: Sequence[range], spans: Sequence[Spans]) -> None:
        self.rank, self.counts, self.lengths = rank, [*map(len, heads)], [*map(length, spans)]
        self.total = max(each.stop for each in heads)
        self.overlaps = sum(self.counts) > self.total
        self.runs: list[_Run] = []
        for each in filter(None, heads):
            first, size, step, ranks = self.runs[-1] if self.runs else (0, 0, 0, 0)
            step = each.start - first if ranks == 1 else step
            if len(each) == size and step in (0, size) and each.start == first + ranks * step:
                self.runs[-1] = _Run(first, size, step, ranks + 1)
            else:
                self.runs.append(_Run(each.start, len(each), 0, 1))
        self.arriving = [span for held in spans for span in held]
        self.rising = sorted(self.arriving, key=lambda span: span.start)

    def to_share(self, group: Group, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts to send a slice. The result waits for the share."""
        (batch, _, own, dim), dtype, source = tensor.shape, tensor.dtype, widened(tensor)
        buffer = source.new_empty(batch * sum(self.counts) * own * source.shape[3])
        for sent, part in self._pairs(buffer, source):
            sent.copy_(part)
        transfer = group.start(buffer.view(torch.uint8), *self._bytes(tensor))
        shape = batch, self.counts[self.rank], sum(self.lengths), dim
        bundle = bundle_of((shape,), dtype)
        return lambda: _reordered(bundle.unpack(transfer.wait())[0], self.arriving, self.rising)

    def to_slice(self, group: Group, share: Tensor, tokens_first: bool) -> Callable[[], Tensor]:
        """The transpose. With `tokens_first`, the slice is (batch, length, heads, dim) in memory."""
        received, sent = self._bytes(share)
        transfer = group.start(pack([_reordered(share, self.rising, self.arriving)]), sent, received)
        shape = share.shape[0], self.total, self.lengths[self.rank], share.shape[3]
        order = (0, 2, 1, 3) if tokens_first else (0, 1, 2, 3)
        result = torch.empty_permuted(shape, order, dtype=share.dtype, device=share.device)

        def finish() -> Tensor:
            target = result.zero_() if self.overlaps else widened(result)
            for arrived, part in self._pairs(transfer.wait().view(target.dtype), target):
                if not self.overlaps:
                    part.copy_(arrived)
                elif part.stride(0):
                    part.add_(arrived)
                else:
                    part[0].add_(arrived.sum(0))
            return result

        return finish

    def _bytes(self, tensor: Tensor) -> tuple[list[int], list[int]]:
        """What each rank gets of this one's slice, and gives to its share."""
        row = tensor.shape[0] * tensor.shape[3] * tensor.itemsize
        per_head, per_token = row * self.lengths[self.rank], row * self.counts[self.rank]
        return [per_head * n for n in self.counts], [per_token * n for n in self.lengths]

    def _pairs(self, buffer: Tensor, tensor: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each run's place in the buffer, and in the slice."""
        (batch, _, own, dim), strides = tensor.shape, tensor.stride()
        at, start = buffer.storage_offset(), tensor.storage_offset()
        for first, size, step, ranks in self.runs:
            shape, token = (ranks, batch, size, own, dim), batch * size * dim
            yield (
                buffer.as_strided(shape, (own * token, size * dim, dim, token, 1), at),
                tensor.as_strided(shape, (step * strides[1], *strides), start + first * strides[1]),
            )
            at += ranks * own * token


def _reordered(share: Tensor, held: list[range], wanted: list[range]) -> Tensor:
    if held == wanted:
        return share
    parts = dict(zip(held, share.permute(2, 0, 1, 3).split([*map(len, held)]), strict=True))
    return torch.cat([parts[span] for span in wanted]).permute(1, 2, 0, 3)


def to_shares(group: Group, routes: Sequence[Route], *slices: Tensor) -> tuple[Tensor, ...]:
    return _AllToAll.apply(group, routes, [has_tokens_first(x) for x in slices], True, *slices)


def to_slices(group: Group, route: Route, tokens_first: bool, *shares: Tensor) -> tuple[Tensor, ...]:
    return _AllToAll.apply(group, [route] * len(shares), [tokens_first] * len(shares), False, *shares)


def has_tokens_first(tensor: Tensor) -> bool:
    """Results keep (batch, length, heads, dim) in memory, so that the model's next reshape is free."""
    return tensor.dim() == 4 and tensor.stride(3) == 1 and 0 < tensor.stride(1) < tensor.stride(2)


def gather(group: Group, tensor: Tensor, dim: int, spans: Sequence[Spans]) -> Tensor:
    """The group's slices in the order of their positions, which `spans` gives for each rank."""
    if group.size == 1:
        return tensor
    dim %= tensor.dim()
    before, own, after = tensor.shape[:dim], tensor.shape[dim], tensor.shape[dim + 1 :]
    one_head = tensor.reshape(math.prod(before), 1, own, math.prod(after))
    (whole,) = to_shares(group, [Route(group.rank, [range(1)] * group.size, spans)], one_head)
    whole = whole.reshape(*before, whole.shape[2], *after)
    return (
        whole.transpose(1, 2).contiguous().transpose(1, 2) if has_tokens_first(tensor) else whole.contiguous()
    )


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, routes: Any, orders: Any, are_slices: bool, *tensors: Tensor) -> Any:
        ctx.transpose = group, routes, orders, not are_slices
        # Checkpointing recomputes when a saved tensor is first read, and as far as the last one saved. A rank
        # with no heads saves nothing else, and must make the same transfers as the others.
        ctx.save_for_backward(torch.empty(0))
        return _move(group, routes, orders, are_slices, *tensors)

    @staticmethod
    @once_differentiable
    @outside_autocast
    def backward(ctx: Any, *grads: Tensor) -> Any:
        _ = ctx.saved_tensors
        return None, None, None, None, *_move(*ctx.transpose, *grads)


def _move(group: Group, routes: Any, orders: Any, are_slices: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
    started = [
        route.to_share(group, x) if are_slices else route.to_slice(group, x, tokens_first)
        for route, tokens_first, x in zip(routes, orders, tensors, strict=True)
    ]
    return tuple([finish().detach() for finish in started])  # Autograd lets nobody write to a view.
