"""Cuts attention between two ranks' slices into rectangles that each need only a plain band.

A slice may hold several runs of positions, so a band over the whole sequence is not a band over two slices.
Causal attention in the zigzag layout still comes to one rectangle for each pair of ranks.
"""

from functools import lru_cache
from typing import NamedTuple

from attention_dispatch.masks.band import Band
from attention_dispatch.masks.parts import trimmed
from attention_dispatch.parallel.comm.layout import Spans, end_to_end


class Block(NamedTuple):
    """`rows` and `keys` index the two slices. `band` counts from the block's own corner."""

    rows: slice
    keys: slice
    band: Band


class _Run(NamedTuple):
    local: range
    offset: int  # Global position less local index.


@lru_cache(maxsize=1024)
def visible_blocks(band: Band, q_spans: Spans, k_spans: Spans) -> tuple[Block, ...]:
    """Blocks that don't overlap, and between them show just what `band` shows."""
    return tuple(_cover(band, _runs(q_spans), _runs(k_spans)))


def shifted(band: Band, by: int) -> Band:
    return Band(*(None if side is None else side + by for side in band))


def _runs(spans: Spans) -> list[_Run]:
    places = end_to_end([len(span) for span in spans])
    return [_Run(place, span.start - place.start) for span, place in zip(spans, places, strict=True)]


def _diagonals(band: Band, rows: range, keys: range) -> range:
    """The values of `key - row` that occur in the rectangle and that the band keeps."""
    first, last = keys[0] - rows[-1], keys[-1] - rows[0]
    lower = first if band.lower is None else max(first, band.lower)
    upper = last if band.upper is None else min(last, band.upper)
    return range(lower, upper + 1)


def _cover(band: Band, q_runs: list[_Run], k_runs: list[_Run]) -> list[Block]:
    pairs = [(q, k) for q in q_runs for k in k_runs]
    shown = {(q, k): _diagonals(shifted(band, q.offset - k.offset), q.local, k.local) for q, k in pairs}
    live = [pair for pair, diagonals in shown.items() if diagonals]
    if not live:
        return []
    q_runs = q_runs[q_runs.index(live[0][0]) : q_runs.index(live[-1][0]) + 1]
    k_places = [k_runs.index(k) for _, k in live]
    k_runs = k_runs[min(k_places) : max(k_places) + 1]

    # If any one band shows the same, the tightest round all that is shown does.
    tightest = Band(min(shown[pair][0] for pair in live), max(shown[pair][-1] for pair in live))
    if all(_diagonals(tightest, q.local, k.local) == shown[q, k] for q in q_runs for k in k_runs):
        rows = range(q_runs[0].local.start, q_runs[-1].local.stop)
        keys = range(k_runs[0].local.start, k_runs[-1].local.stop)
        return [_block(tightest, rows, keys)]
    if len(q_runs) > 1:
        return _cover(band, q_runs[:1], k_runs) + _cover(band, q_runs[1:], k_runs)
    return _cover(band, q_runs, k_runs[:1]) + _cover(band, q_runs, k_runs[1:])


def _block(band: Band, rows: range, keys: range) -> Block:
    """The part of the rectangle that the band reaches."""
    assert band.lower is not None and band.upper is not None
    rows = range(max(rows.start, keys.start - band.upper), min(rows.stop, keys.stop - band.lower))
    keys = range(max(keys.start, rows.start + band.lower), min(keys.stop, rows.stop + band.upper))
    own = trimmed(shifted(band, rows.start - keys.start), len(rows), len(keys))
    return Block(slice(rows.start, rows.stop), slice(keys.start, keys.stop), own)
