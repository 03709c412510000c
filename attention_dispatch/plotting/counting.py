"""Counts the scores that a mask keeps in each patch of a grid.

The least and greatest of a few vectors settle nearly every patch, so few scores are evaluated.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import Combination, Dense, Mask
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.kinds import BlockSparse, KeyPadding

# Patches or scores, times the mask's terms: some seconds on one core.
MAX_WORK = 2**30
_ROWS_AT_ONCE = 64


class Axis(NamedTuple):
    """Queries or keys, cut into spans. `span` numbers the one that each of `positions` lies in."""

    positions: Tensor
    span: Tensor
    starts: Tensor
    sizes: Tensor

    @staticmethod
    def cut(length: int, steps: Iterable[int], device: torch.device) -> "Axis":
        """Cut at every multiple of each of `steps`."""
        index = torch.arange(length, device=device)
        starts = torch.cat([index[::step] for step in steps]).unique()
        span = torch.bucketize(index, starts, right=True) - 1
        return Axis(index, span, starts, span.bincount())

    def extremes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        least, most = (values[self.starts].scatter_reduce(0, self.span, values, x) for x in ("amin", "amax"))
        return least, most


class _Verdict(NamedTuple):
    """For each patch: it may keep some score, it surely keeps all, and its rows are surely alike."""

    some: Tensor
    every: Tensor
    alike: Tensor


def block_sizes(mask: Mask) -> set[tuple[int, int]]:
    if isinstance(mask, Combination):
        return set().union(*map(block_sizes, mask.parts))
    return {(mask.block_rows, mask.block_keys)} if isinstance(mask, (BlockSparse, FlexBlocks)) else set()


def count(mask: Mask, rows: Axis, keys: Axis, batch: int, head: int) -> Tensor:
    """int32 (row spans, key spans), for one head of one batch row."""
    q_len, k_len = len(rows.positions), len(keys.positions)
    # A tensor that is already in memory may be read once, however large.
    held = max([x.shape[2] * x.shape[3] for x in mask.tensors() if x.dim() == 4], default=0)
    most = max(MAX_WORK // mask.terms, held)
    _check_work(len(rows.starts) * len(keys.starts), most, mask)
    some, every, alike = _judge(mask, rows, keys, batch, head)
    doubtful = (some & ~every).expand(len(rows.starts), len(keys.starts))
    # Where a patch's rows are alike, its first stands for them all.
    strips = list(_strips(doubtful & alike, rows.starts, rows.sizes, rows))
    strips += _strips(doubtful & ~alike, rows.positions, None, rows)
    _check_work(sum(len(at) * int(keys.sizes[columns].sum()) for _, at, _, columns in strips), most, mask)

    counts = every * rows.sizes.int()[:, None] * keys.sizes.int()
    b, h = (rows.positions.new_full((1, 1), n) for n in (batch, head))
    keeps: Callable[..., Tensor] = partial(mask.keeps, q_len=q_len, k_len=k_len)
    if isinstance(mask, FlexBlocks):
        keeps = partial(mask.keeps_given, mask.tables(k_len))
    for wanted, q_idx, weights, columns in strips:
        spans, sizes = rows.span[q_idx], keys.sizes[columns]
        ends = sizes.cumsum(0)
        k_idx = keys.positions[: ends[-1]] + (keys.starts[columns] + sizes - ends).repeat_interleave(sizes)
        kept = keeps(b, h, q_idx[:, None], k_idx[None]).expand(len(q_idx), len(k_idx))
        by_row = kept.cumsum(1, dtype=torch.int32)[:, ends - 1].diff(prepend=counts.new_zeros(len(q_idx), 1))
        patches = spans[:, None], columns[None]
        by_row *= wanted[patches] if weights is None else wanted[patches] * weights[spans, None]
        counts.index_put_(patches, by_row, accumulate=True)
    return counts


def _strips(
    wanted: Tensor, q_idx: Tensor, weights: Tensor | None, rows: Axis
) -> Iterator[tuple[Tensor, Tensor, Tensor | None, Tensor]]:
    """A few rows at a time, with the key spans in which one of them has a `wanted` patch."""
    q_idx = q_idx[wanted.any(1)[rows.span[q_idx]]]
    for some_rows in q_idx.split(_ROWS_AT_ONCE) if len(q_idx) else ():
        yield wanted, some_rows, weights, wanted[rows.span[some_rows].unique()].any(0).nonzero()[:, 0]


def _check_work(work: int, most: int, mask: Mask) -> None:
    if work > most:
        raise InvalidArguments(
            f"drawing this mask takes {work * mask.terms:,} evaluations, and the limit is {MAX_WORK:,}; "
            "draw shorter lengths, or fewer terms"
        )


def _judge(mask: Mask, rows: Axis, keys: Axis, batch: int, head: int) -> _Verdict:
    if isinstance(mask, Combination):
        some, every, alike = _judge(mask.parts[0], rows, keys, batch, head)
        for part in mask.parts[1:]:
            own = _judge(part, rows, keys, batch, head)
            some, every, alike = mask.join(some, own.some), mask.join(every, own.every), alike & own.alike
        return _Verdict(some, every, alike)
    some, every, alike = _judge_term(mask, rows, keys, batch, head)
    return _Verdict(some, every, alike | every | ~some)


def _judge_term(mask: Mask, rows: Axis, keys: Axis, batch: int, head: int) -> _Verdict:
    q_len, k_len = len(rows.positions), len(keys.positions)
    yes, no = (rows.positions.new_full((1, 1), x, dtype=torch.bool) for x in (True, False))
    if isinstance(mask, FlexBlocks):
        partly, wholly = mask.tables(k_len)
        listed, full = (
            _judge_term(BlockSparse(blocks, mask.block_rows, mask.block_keys), rows, keys, batch, head)
            for blocks in (partly | wholly, wholly)
        )
        return _Verdict(listed.some, full.every, no)
    if isinstance(mask, Dense) and mask.q_len is None and mask.k_len is not None:
        mask = KeyPadding(mask.keep[:, head % mask.heads, 0])
    test = mask.as_test(rows.positions, keys.positions, q_len, k_len)
    if test is None:
        return _Verdict(yes, no, no)

    def own(vector: Tensor) -> Tensor:
        return vector.expand(mask.batch, mask.heads, q_len)[batch % mask.batch, head % mask.heads]

    first, by_row, by_key = test
    least_high, most_high = (x[:, None] for x in rows.extremes(own(by_row)))
    least_mark, most_mark = keys.extremes(by_key.expand(mask.batch, k_len)[batch % mask.batch].long())
    alike = least_high == most_high
    if first.dtype == torch.bool:  # A table, which settles the patches that lie within one of its entries.
        settled, entry = alike & (least_mark == most_mark), first[least_high + least_mark]
        return _Verdict(entry | ~settled, entry & settled, alike)
    least_low, most_low = (x[:, None] for x in rows.extremes(own(first)))
    some = (least_low <= most_mark) & (least_mark <= most_high)
    every = (most_low <= least_mark) & (most_mark <= least_high)
    return _Verdict(some, every, alike & (least_low == most_low))
