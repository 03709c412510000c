"""The report's text."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from attention_dispatch.reporting.kinds import Kind, Shape
from attention_dispatch.utils.text import table

# With more sizes than this, calls that are otherwise alike share a row.
_MOST_SIZES, _MOST_ROWS = 4, 30
_HEADER = ("calls", "query", "key", "dtype", "kind", "provider", "ms a call", "forward s", "backward s")


class _Timed(NamedTuple):
    kind: Kind
    calls: int
    forward_s: float | None
    backward_s: float | None


def summary(kinds: Iterable[Kind], deadline: float) -> tuple[str, str]:
    """The totals and the table, longest first. It waits for the GPU's times until `deadline`."""
    timed = [_timed(kind, deadline) for kind in kinds if kind.forward.count]
    alike: defaultdict[Any, list[_Timed]] = defaultdict(list)
    for one in timed:
        query, key = one.kind.most
        alike[one.kind.label, not one.kind.fallback, len(query), len(key), query[-1:]].append(one)
    rows = [
        row for own in alike.values() for row in ([own] if len(own) > _MOST_SIZES else [[x] for x in own])
    ]
    rows.sort(key=lambda row: (-_seconds(row), -sum(one.calls for one in row)))
    cells = [[*_described(row), *_figures(row)] for row in rows[:_MOST_ROWS]]
    rest: defaultdict[str, list[_Timed]] = defaultdict(list)
    for one in (one for row in rows[_MOST_ROWS:] for one in row):
        rest[one.kind.label.provider].append(one)
    cells += [[_calls(row), "others", "", "", "", name, *_figures(row)] for name, row in rest.items()]
    reasons = list(dict.fromkeys(one.kind.fallback for one in timed if one.kind.fallback))[:_MOST_SIZES]
    untimed = [one for one in timed if one.forward_s is None]
    totals = f"{_calls(timed)} attention call(s) took {_seconds(timed):.4g} s"
    totals += f" ({_calls(untimed)} of them are not timed)" if untimed else ""
    return totals, "\n".join([table(_HEADER, cells), *(f"fallback from {reason}" for reason in reasons)])


def _timed(kind: Kind, deadline: float) -> _Timed:
    calls, forward, backward = (
        kind.forward.count,
        kind.forward.mean_ms(deadline),
        kind.backward.mean_ms(deadline),
    )
    forward_s = None if forward is None else forward * calls / 1e3
    return _Timed(kind, calls, forward_s, None if backward is None else backward * kind.backwards / 1e3)


def _calls(row: list[_Timed]) -> str:
    return str(sum(one.calls for one in row))


def _seconds(row: list[_Timed]) -> float:
    return sum((one.forward_s or 0) + (one.backward_s or 0) for one in row)


def _described(row: list[_Timed]) -> list[str]:
    label, fallback = row[0].kind.label, row[0].kind.fallback
    shapes = [_ranges([x[at] for one in row for x in (one.kind.least, one.kind.most)]) for at in (0, 1)]
    notes = ",".join(filter(None, [*label.notes, "fallback" if fallback else ""])) or "plain"
    return [_calls(row), *shapes, str(label.dtype).removeprefix("torch."), notes, label.provider]


def _ranges(shapes: list[Shape]) -> str:
    def span(sizes: tuple[Any, ...]) -> str:
        return "*" if None in sizes else "-".join(map(str, sorted({min(sizes), max(sizes)})))

    return f"({', '.join(map(span, zip(*shapes, strict=True)))})" if shapes[0] else "others"


def _figures(row: list[_Timed]) -> list[str]:
    forward = [one.forward_s for one in row if one.forward_s is not None]
    backward = [one.backward_s for one in row if one.backward_s is not None]
    each = (
        [1e3 * sum(forward) / sum(one.calls for one in row if one.forward_s is not None)] if forward else []
    )
    return [f"{sum(times):.4g}" if times else "-" for times in (each, forward, backward)]
