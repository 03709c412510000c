"""Ulysses: an all-to-all turns a slice of every head into all the slices of a few heads, and back."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from attention_dispatch.parallel.comm.all_to_all import Route, Side, all_to_all
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, even_ranges, joined, length, located
from attention_dispatch.request import Request, Result

_ALL = slice(None)


class Ulysses:
    """For one call. Head counts need not divide: the last ranks take one head fewer, which may be none."""

    def __init__(
        self, group: Group, request: Request, q_spans: Sequence[Spans], k_spans: Sequence[Spans]
    ) -> None:
        self.group, self.request, self.q_spans, self.k_spans = group, request, q_spans, k_spans
        self.heads_per_kv = request.heads // request.kv_heads
        self.all_heads = even_ranges(request.heads, group.size)
        self.heads = self.all_heads[group.rank]

    def scatter(self) -> Request:
        """The request for this rank's heads."""
        request, heads = self.request, self.heads
        kv_heads = [self._kv_heads(each) for each in self.all_heads]
        routes = [
            self._route(request.query.shape, self.all_heads, self.q_spans),
            self._route(request.key.shape, kv_heads, self.k_spans),
            self._route(request.value.shape, kv_heads, self.k_spans),
        ]
        query, key, value = all_to_all(self.group, routes, *request.qkv)
        if key.shape[1] > 1 and (heads.start % self.heads_per_kv or heads.stop % self.heads_per_kv):
            # The groups are cut unevenly, which GQA can't express.
            owners = torch.arange(heads.start, heads.stop, device=key.device) // self.heads_per_kv
            key, value = (x.index_select(1, owners - heads.start // self.heads_per_kv) for x in (key, value))
        sinks = None if request.sinks is None else request.sinks[heads.start : heads.stop]
        return replace(request, query=query, key=key, value=value, sinks=sinks)

    def collect(self, result: Result) -> Result:
        """This rank's slice of every head's result."""
        out, lse = result
        tensors = [out, lse] if lse is not None and self.request.return_lse else [out]
        rows = self.request.query.shape[:3]
        routes = [self._route((*rows, *x.shape[3:]), self.all_heads, self.q_spans) for x in tensors]
        return Result(*all_to_all(self.group, [route.reversed() for route in routes], *tensors))

    def _kv_heads(self, heads: range) -> range:
        first, stop = heads.start // self.heads_per_kv, -(-heads.stop // self.heads_per_kv)
        return range(first, stop) if heads else range(0)

    def _route(self, shape: Sequence[int], heads: Sequence[range], spans: Sequence[Spans]) -> Route:
        held, union = spans[self.group.rank], joined(span for each in spans for span in each)
        sent = [[(_ALL, slice(h.start, h.stop), place) for place in located(held, held)] for h in heads]
        received = [[(_ALL, _ALL, place) for place in located(each, union)] for each in spans]
        return Route(
            Side(shape, sent, overlaps=sum(map(len, heads)) > shape[1]),
            Side((shape[0], len(heads[self.group.rank]), length(union), *shape[3:]), received),
        )
