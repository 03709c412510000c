"""Which positions of the whole sequence each rank holds."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

import torch

LAYOUTS = ("contiguous", "zigzag")

# Runs of global positions, rising and none empty. A rank's tensor holds its runs end to end.
Spans = tuple[range, ...]


def length(spans: Spans) -> int:
    return sum(map(len, spans))


def joined(spans: Iterable[range]) -> Spans:
    """In order, without empty runs, and with neighbours made one."""
    runs: list[range] = []
    for span in sorted(filter(None, spans), key=lambda span: span.start):
        if runs and runs[-1].stop == span.start:
            runs[-1] = range(runs[-1].start, span.stop)
        else:
            runs.append(span)
    return tuple(runs)


def end_to_end(sizes: Sequence[int], start: int = 0) -> list[range]:
    return [range(first, last) for first, last in pairwise(accumulate(sizes, initial=start))]


def even_sizes(total: int, parts: int) -> list[int]:
    """The sizes that `torch.tensor_split` gives."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def even_ranges(total: int, parts: int) -> list[range]:
    return end_to_end(even_sizes(total, parts))


def even_lengths(total: int, ranks: int, layout: str) -> list[int]:
    if layout == "contiguous":
        return even_sizes(total, ranks)
    chunks = even_sizes(total, 2 * ranks)
    return [chunks[rank] + chunks[-1 - rank] for rank in range(ranks)]


def spans_of(lengths: Sequence[int], layout: str, prefix_lengths: Sequence[int] = ()) -> list[Spans]:
    """Each rank's positions, from the length of its slice and of its share of a prefix.

    In the zigzag layout, the slices' first halves (rounded up) follow each other in rank order, and then
    their second halves in reverse order.
    """
    prefixes = end_to_end(prefix_lengths or [0] * len(lengths))
    start = prefixes[-1].stop
    if layout == "contiguous":
        return [joined(pair) for pair in zip(prefixes, end_to_end(lengths, start), strict=True)]
    chunks = end_to_end([n - n // 2 for n in lengths] + [n // 2 for n in reversed(lengths)], start)
    return [joined((prefix, chunks[rank], chunks[-1 - rank])) for rank, prefix in enumerate(prefixes)]


def located(spans: Spans, within: Spans) -> list[slice]:
    """Where each of `spans` lies in a tensor that holds `within`."""
    places = end_to_end([len(run) for run in within])
    return [
        slice(place.start + span.start - run.start, place.start + span.stop - run.start)
        for span in spans
        for run, place in zip(within, places, strict=True)
        if span.start in run
    ]


def narrowed(spans: Spans, local: slice) -> Spans:
    """The positions of a part of the tensor that holds `spans`."""
    places = end_to_end([len(span) for span in spans])
    return joined(
        span[max(local.start - place.start, 0) : max(local.stop - place.start, 0)]
        for span, place in zip(spans, places, strict=True)
    )


def take(whole: torch.Tensor, dim: int, spans: Spans) -> torch.Tensor:
    parts = [whole.narrow(dim, span.start, len(span)) for span in spans or (range(0),)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def positions(spans: Spans, device: torch.device) -> torch.Tensor:
    return torch.cat([torch.arange(span.start, span.stop, device=device) for span in spans])
