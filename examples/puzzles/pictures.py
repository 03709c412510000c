"""Draws what a kernel read and wrote."""

import io

from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from memory import Access

READ, WRITE, IDLE = "#0072b2", "#e69f00", "#f4f4f4"


def traffic_png(runs: dict[str, list[Access]], lengths: dict[str, int], block: int) -> bytes:
    """A row of panels for each run: one for each tensor, with time running down, then the tiles of scores."""
    has_scores = "k" in lengths
    columns = len(lengths) + has_scores
    figure = Figure(figsize=(max(6, 1.6 * columns + has_scores), 0.6 + 2.5 * len(runs)), layout="constrained")
    widths = [1] * len(lengths) + [2] * has_scores
    rows = figure.subplots(len(runs), columns, width_ratios=widths, squeeze=False)
    steps = max(len(log) for log in runs.values())
    for row, (title, log) in zip(rows, runs.items(), strict=True):
        for axes, (name, length) in zip(row, lengths.items(), strict=False):
            for step, access in enumerate(log):
                if access.name == name:
                    colour = WRITE if access.is_write else READ
                    axes.add_patch(Rectangle((access.start, step), access.stop - access.start, 1, fc=colour))
            axes.set(title=name, xlabel="row", xlim=(0, length), ylim=(steps, 0), facecolor=IDLE)
            axes.set_xticks(range(0, length, block))
            axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.tick_params(labelsize=8, labelleft=axes is row[0])
        row[0].set_ylabel(f"{title}\nstep")
        if has_scores:
            _draw_tiles(row[-1], log, lengths, block)
    handles = [Patch(color=READ, label="read"), Patch(color=WRITE, label="written")]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return buffer.getvalue()


def _draw_tiles(axes, log: list[Access], lengths: dict[str, int], block: int) -> None:
    """Each load of keys makes a tile of scores with the queries loaded last."""
    rows, order = None, 0
    for access in log:
        if access.name == "q":
            rows = access
        elif access.name == "k" and rows is not None:
            order += 1
            width, height = access.stop - access.start, rows.stop - rows.start
            axes.add_patch(Rectangle((access.start, rows.start), width, height, fc="#b9d9ec", ec="white"))
            axes.text(
                access.start + width / 2, rows.start + height / 2, order, ha="center", va="center", size=8
            )
    axes.set(title="tiles, in order", xlabel="key", ylabel="query", facecolor=IDLE)
    axes.set(xlim=(0, lengths["k"]), ylim=(lengths["q"], 0))
    axes.set(xticks=range(0, lengths["k"], block), yticks=range(0, lengths["q"], block))
    axes.tick_params(labelsize=8)
