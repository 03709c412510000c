"""Sorts documents, a key mask and a band into sequences that a variable-length kernel can run.

With the hidden keys removed and the rest sorted by document, each query sees one range of keys. Queries
whose ranges move on by one key at a time form a causal sequence. The others (padding after the last key,
or in a hole) form a sequence for each range, with no mask. Sequences that share keys each get a copy.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.call import Sequences, Window
from attention_dispatch.masks.band import Band


class Launch(NamedTuple):
    """Tokens index the flattened (batch, length); None stands for all of them, in order."""

    q_tokens: Tensor | None
    k_tokens: Tensor | None
    sequences: Sequences
    window: Window | None


class Plan(NamedTuple):
    launches: list[Launch]
    many_copies: bool  # Some key is in more than two sequences.


def plan(q_ids: Tensor, k_ids: Tensor, keep: Tensor, band: Band, max_sequences: int) -> Plan:
    """`q_ids` is (batch, q_len); `k_ids` and `keep` are (batch, k_len). Waits for the device."""
    (batch, q_len), k_len = q_ids.shape, k_ids.shape[1]
    names, numbers = torch.cat([q_ids, k_ids], 1).unique(return_inverse=True)
    groups = numbers + len(names) * torch.arange(batch, device=keep.device)[:, None]

    kept = keep.flatten().nonzero()[:, 0]
    k_codes, order = (groups[:, q_len:].flatten()[kept] * k_len + kept % k_len).sort()
    k_tokens = kept[order]
    q_groups, q_tokens = groups[:, :q_len].flatten().sort(stable=True)
    lower, upper = band.bounds(q_len, k_len)
    position = q_tokens % q_len
    edges = torch.stack([torch.zeros_like(position), position + lower, position + upper + 1])
    first, start, stop = torch.searchsorted(k_codes, q_groups * k_len + edges.clamp(0, k_len))
    queries = torch.stack([q_tokens, first, start, stop])[:, stop > start]

    kinds: list[tuple[Window | None, Tensor, Tensor]] = []
    if band.upper is not None:
        _, first, start, stop = queries
        width = upper - lower + 1
        regular = (_steps(stop) != 0) & (start == torch.maximum(stop - width, first))
        stairs, queries = queries[:, regular], queries[:, ~regular]
        begins = (_steps(stairs[3]) != 1) | (_steps(stairs[1]) != 0)
        kinds.append((Window(None if band.lower is None else width - 1, 0), stairs, begins))
    kinds.append((None, queries, (_steps(queries[2]) != 0) | (_steps(queries[3]) != 0)))

    launches, k_parts = [], []
    for window, members, begins in kinds:
        if not members.shape[1]:
            continue
        heads = begins.nonzero()[:, 0]
        q_lengths = heads.diff(append=heads.new_tensor([members.shape[1]]))
        starts = members[2, heads]
        k_lengths = members[3, heads + q_lengths - 1] - starts
        q_counts, k_counts = torch.stack([q_lengths, k_lengths]).tolist()
        q_offsets = [0, *accumulate(q_counts)]
        for chunk in _chunks(k_counts, 2 * batch * k_len, max_sequences):
            sequences = _sequences(q_counts[chunk], k_counts[chunk], keep.device)
            total = sum(sequences.k_lengths)
            shifts = starts[chunk] - sequences.k_offsets[:-1]
            places = shifts.repeat_interleave(k_lengths[chunk], output_size=total)
            k_parts.append(k_tokens[places + torch.arange(total, device=keep.device)])
            q_part = members[0, q_offsets[chunk.start] : q_offsets[chunk.stop]]
            q_index, k_index = _unless_all(q_part, batch * q_len), _unless_all(k_parts[-1], batch * k_len)
            launches.append(Launch(q_index, k_index, sequences, window))
    many_copies = len(k_parts) > 2 or (bool(k_parts) and bool(torch.cat(k_parts).bincount().max() > 2))
    return Plan(launches, many_copies)


def _steps(x: Tensor) -> Tensor:
    """Differences from the element before. The first is neither 0 nor 1, so it begins a sequence."""
    return x.diff(prepend=x[:1] - 2)


def _chunks(k_lengths: list[int], max_keys: int, max_sequences: int) -> list[slice]:
    """Bounds the copies of keys that exist at one time, and a kernel's grid."""
    chunks, start, keys = [], 0, 0
    for index, length in enumerate(k_lengths):
        if keys + length > max_keys or index - start == max_sequences:
            chunks.append(slice(start, index))
            start, keys = index, 0
        keys += length
    return [*chunks, slice(start, len(k_lengths))]


def _sequences(q_lengths: list[int], k_lengths: list[int], device: torch.device) -> Sequences:
    q_offsets, k_offsets = (
        torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (q_lengths, k_lengths)
    )
    return Sequences(q_lengths, k_lengths, q_offsets, k_offsets)


def _unless_all(tokens: Tensor, count: int) -> Tensor | None:
    in_order = len(tokens) == count and torch.equal(tokens, torch.arange(count, device=tokens.device))
    return None if in_order else tokens
