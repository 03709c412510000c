"""Ulysses: an all-to-all turns a slice of every head into all the slices of a few heads, and back."""

from collections.abc import Sequence

import torch

from attention_dispatch.parallel.comm.all_to_all import Route, has_tokens_first, to_shares, to_slices
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, even_ranges
from attention_dispatch.request import Request, Result, make_request


class Ulysses:
    """For calls of these sizes. Heads need not divide: the last ranks take one fewer, which may be none."""

    def __init__(
        self, rank: int, request: Request, q_spans: Sequence[Spans], k_spans: Sequence[Spans]
    ) -> None:
        self.heads_per_kv = request.heads // request.kv_heads
        all_heads = even_ranges(request.heads, len(q_spans))
        self.heads = all_heads[rank]
        self.q_route = Route(rank, all_heads, q_spans)
        self.kv_route = Route(rank, [self._kv_heads(each) for each in all_heads], k_spans)

    def scatter(self, group: Group, request: Request) -> Request:
        """The request for this rank's heads."""
        heads = self.heads
        query, key, value = to_shares(group, (self.q_route, self.kv_route, self.kv_route), *request.qkv)
        if key.shape[1] > 1 and (heads.start % self.heads_per_kv or heads.stop % self.heads_per_kv):
            # The groups are cut unevenly, which GQA can't express.
            owners = torch.arange(heads.start, heads.stop, device=key.device) // self.heads_per_kv
            key, value = (x.index_select(1, owners - heads.start // self.heads_per_kv) for x in (key, value))
        sinks = None if request.sinks is None else request.sinks[heads.start : heads.stop]
        return make_request({**vars(request), "query": query, "key": key, "value": value, "sinks": sinks})

    def collect(self, group: Group, request: Request, result: Result) -> Result:
        """This rank's slice of every head's result, for the request that was scattered."""
        (out, lse), tokens_first = result, has_tokens_first(request.query)
        if lse is None or not request.return_lse:
            return Result(*to_slices(group, self.q_route, tokens_first, out))
        out, lse = to_slices(group, self.q_route, tokens_first, out, lse.unsqueeze(3))
        return Result(out, lse.squeeze(3).contiguous())

    def _kv_heads(self, heads: range) -> range:
        first, stop = heads.start // self.heads_per_kv, -(-heads.stop // self.heads_per_kv)
        return range(first, stop) if heads else range(0)
