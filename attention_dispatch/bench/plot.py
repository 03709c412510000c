"""Draws a benchmark's results."""

import io
import itertools
import os
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from attention_dispatch.bench.results import Measurement, Results
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.utils.files import write_atomically

# Okabe and Ito's colours, which colour-blind readers tell apart, then some of Paul Tol's.
_OWN_COLOURS = {"sdpa": "#555555", "triton": "#0072B2", "fp8": "#D55E00", "auto": "#009E73"}
_OTHER_COLOURS = (
    "#E69F00", "#56B4E9", "#CC79A7", "#332288", "#999933", "#882255",
    "#44AA99", "#BBBBBB", "#117733", "#AA4499", "#663333", "#EE8866",
)  # fmt: skip
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # Names come from the command line, and a `$` in one stays text.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "svg.hashsalt": "attention-dispatch",  # The same results give the same file.
}


def save(results: Results, path: str | os.PathLike[str]) -> None:
    """Lines of time over length where only the length varies; otherwise bars of speed-up."""
    timed = [one for one in results.measurements if one.status == "timed"]
    if not timed:
        raise InvalidArguments("nothing was timed, so there is nothing to plot")
    spare = itertools.cycle(_OTHER_COLOURS)
    colours = {name: _OWN_COLOURS.get(name) or next(spare) for name in _distinct(timed, "contender")}
    panels = {passes: [x for x in timed if x.passes == passes] for passes in _distinct(timed, "passes")}
    kinds = {x.shape and (x.shape[:2], x.shape[3], x.description.removeprefix(str(x.shape))) for x in timed}
    lengths = {x.shape[2] for x in timed if x.shape}
    is_sweep = len(kinds) == 1 and len(lengths) >= 3
    rows = _rows(results.measurements)
    height = 4.5 if is_sweep else 1.6 + 0.17 * (max(rows.values()) + 2)

    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(3.5 + 4 * len(panels), height), layout="constrained")
        all_axes = figure.subplots(1, len(panels), sharey=not is_sweep, squeeze=False)[0]
        for axes, (passes, group) in zip(all_axes, panels.items(), strict=True):
            axes.set_title(passes.replace("+", " and ").capitalize())
            if is_sweep:
                _draw_lines(axes, group, colours)
            else:
                _draw_bars(axes, [x for x in results.measurements if x.passes == passes], rows, colours)
        drawn = {contender for _, contender in rows}
        handles = [Patch(color=c, label=name) for name, c in colours.items() if is_sweep or name in drawn]
        figure.legend(handles=handles, loc="outside upper center", ncols=2 + 2 * len(panels), frameon=False)
        caption = textwrap.fill(str(results.environment), 50 + 60 * len(panels))
        figure.supxlabel(caption, fontsize=7, color="#555555")
        image = io.BytesIO()
        figure.savefig(image, format=Path(path).suffix[1:].lower(), dpi=150)
    write_atomically(path, image.getvalue())


def _distinct(measurements: list[Measurement], field: str) -> list[str]:
    return list(dict.fromkeys(getattr(one, field) for one in measurements))


def _rows(measurements: list[Measurement]) -> dict[tuple[str, str], float]:
    """Where each (workload, contender) bar stands. The first baseline is the axis, and gets no bar."""
    rows = {}
    position = 0.0
    for workload in _distinct(measurements, "workload"):
        group = [one for one in measurements if one.workload == workload and one.status == "timed"]
        names = _distinct(group, "contender")
        for name in [x for x in names if x != next(iter(group[0].speedups), None)] or names:
            rows[workload, name] = position
            position += 1
        position += 0.9
    return rows


def _draw_bars(
    axes: Axes, group: list[Measurement], rows: dict[tuple[str, str], float], colours: dict[str, str]
) -> None:
    ratios = [1.0]
    baselines: dict[str, None] = {}
    for one in group:
        if (row := rows.get((one.workload, one.contender))) is None:
            continue
        baseline, ratio = next(iter(one.speedups.items()), (None, 1.0))
        label = one.status if one.ms is None else f"{one.ms:.3g} ms"
        if baseline:
            baselines[baseline] = None
            label = f"{ratio:.2f}×   {label}"
            axes.barh(row, ratio - 1, left=1, height=0.85, color=colours[one.contender])
        colour = "#222222" if one.ms else "#999999"
        axes.text(max(ratio, 1), row, f"  {label}", va="center", fontsize=7.5, color=colour)
        ratios.append(ratio)
    # A log scale, so that half as fast looks as far from the baseline as twice as fast.
    axes.set_xscale("log")
    low, high = min(ratios) / 1.1, max(*ratios, 1.3)
    high *= (high / low) ** 0.4  # Room for the labels.
    steps = (0.7, 1, 1.5, 2, 3, 5) if high / low < 12 else (0.01, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
    ticks = [x for x in steps if low <= x <= high]
    axes.set_xticks(ticks, [f"{x:g}×" for x in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(low, high)
    axes.axvline(1, color=_OWN_COLOURS["sdpa"], linewidth=1)
    axes.grid(axis="x", color="#EEEEEE")
    axes.set_xlabel(f"Speed-up over {' or '.join(baselines) or 'the baseline'} (further right is faster)")
    spans: dict[str, list[float]] = {}
    for (workload, _), row in rows.items():
        spans.setdefault(workload, []).append(row)
    axes.set_yticks([sum(span) / len(span) for span in spans.values()], list(spans))
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(max(rows.values()) + 1, -1)


def _draw_lines(axes: Axes, group: list[Measurement], colours: dict[str, str]) -> None:
    for name, marker in zip(colours, itertools.cycle("osD^vPX")):
        points = sorted((one.shape[2], one.ms) for one in group if one.shape and one.contender == name)
        if points:
            # SDPA runs one of the others' kernels, and would be hidden under that line.
            style: dict[str, Any] = {"linestyle": "--", "zorder": 3} if name == "sdpa" else {}
            axes.plot(*zip(*points, strict=True), marker=marker, ms=4, color=colours[name], **style)
    shapes = [one.shape for one in group if one.shape]
    batch, heads, _, head_dim = shapes[0]
    axes.set_xticks(sorted({shape[2] for shape in shapes}))
    axes.set_xlabel(f"Length L, in shape ({batch}, {heads}, L, {head_dim})")
    axes.set_ylabel("Milliseconds (lower is faster)")
    axes.set_ylim(bottom=0)
    axes.grid(axis="y", color="#EEEEEE")
