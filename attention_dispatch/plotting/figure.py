"""Draws a mask beside its tiles."""

import importlib.util
import io
import textwrap
from typing import TYPE_CHECKING, Any

import torch

from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS
from attention_dispatch.masks.base import Mask
from attention_dispatch.plotting.census import EMPTY, FULL, PARTIAL, Census, lengths, take_census

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which colour-blind readers tell apart.
_KINDS = {EMPTY: ("empty", "#f4f4f4"), PARTIAL: ("partial", "#e69f00"), FULL: ("full", "#0072b2")}
_MOST_GRID_LINES = 80
_MOST_SCORES_UNASKED = 2**28  # A notebook draws any mask that ends a cell, and must not stall on it.


def plot_mask(
    mask: Any,
    q_len: int | None = None,
    k_len: int | None = None,
    *,
    batch: int = 0,
    head: int = 0,
    tile: tuple[int, int] = (TILE_ROWS, TILE_KEYS),
) -> "Figure":
    """A matplotlib figure of the scores that `mask` keeps, and of its empty, partial and full tiles.

    `mask` is anything that `attn_mask` takes. The lengths default to the mask's own, or else to 1,024.
    `batch` and `head` choose the slice to draw. `tile` is (queries, keys), by default the kernels' size.

    Counts are exact, and the work skipped is the share of tiles that are empty. Only scores near the mask's
    edges are evaluated. It refuses a length over 2**20, over 2**24 tiles, and over 2**30 evaluations of a
    structured mask's terms, which scattered document ids reach at 32,768 tokens.

    In a notebook, a mask at the end of a cell draws itself, up to 16,384 by 16,384 scores.
    """
    if not isinstance(tile, tuple | list) or len(tile) != 2:
        raise InvalidArguments(f"tile={tile!r} is not a pair; pass (queries, keys), such as (64, 128)")
    q_len, k_len = lengths(mask, q_len, k_len)
    title = f"{type(mask).__name__} mask" if isinstance(mask, torch.Tensor) else repr(mask)
    if (batch, head) != (0, 0):
        title = f"batch {batch}, head {head} of {title}"
    return draw(take_census(mask, q_len, k_len, tile, batch, head), q_len, k_len, tile, title)


def paint(mask: Mask) -> bytes | None:
    """The PNG that a notebook shows for a mask, or None to leave it the text."""
    q_len, k_len = lengths(mask)
    if not 0 < q_len * k_len <= _MOST_SCORES_UNASKED or importlib.util.find_spec("matplotlib") is None:
        return None
    try:
        return encode(plot_mask(mask), "png")
    except InvalidArguments:  # Past a limit.
        return None


def encode(figure: "Figure", file_format: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format)
    return buffer.getvalue()


def draw(census: Census, q_len: int, k_len: int, tile: tuple[int, int], title: str) -> "Figure":
    if importlib.util.find_spec("matplotlib") is None:
        raise AttentionError("drawing a mask needs matplotlib; run: pip install matplotlib")
    from matplotlib.colors import LinearSegmentedColormap, ListedColormap
    from matplotlib.figure import Figure  # Not pyplot, which would need a display and keep every figure.
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    class SelfShowingFigure(Figure):
        def _repr_png_(self) -> bytes:  # A notebook shows plain figures only once pyplot has been used.
            return encode(self, "png")

    shape = min(max(q_len / k_len, 0.3), 1.3)
    figure = SelfShowingFigure(figsize=(9, 1.5 + 3.7 * shape), dpi=100, layout="constrained")
    title = textwrap.shorten(title, 100, placeholder=" ...")
    figure.suptitle(title, family="monospace", size=10, parse_math=False)
    scores, tiles = figure.subplots(1, 2, sharex=True, sharey=True)
    greys = LinearSegmentedColormap.from_list("kept", [_KINDS[EMPTY][1], "#333333"])
    kinds = ListedColormap([colour for _, colour in _KINDS.values()])
    for axes, image, (rows, keys), colours, top in (
        (scores, census.density, census.cell, greys, 1),
        (tiles, census.tiles, tile, kinds, FULL),
    ):
        extent = (0, image.shape[1] * keys, image.shape[0] * rows, 0)
        placing = {"extent": extent, "aspect": "auto", "interpolation": "nearest"}
        axes.imshow(image.numpy(), cmap=colours, vmin=0, vmax=top, **placing)
        axes.set(xlabel="key", xlim=(0, k_len), ylim=(q_len, 0))
    if max(census.tiles.shape) <= _MOST_GRID_LINES:
        tiles.hlines(range(0, q_len, tile[0]), 0, k_len, color="#c8c8c8", linewidth=0.5)
        tiles.vlines(range(0, k_len, tile[1]), 0, q_len, color="#c8c8c8", linewidth=0.5)
    for axis in (scores.xaxis, scores.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    scores.set(ylabel="query", title=f"{census.kept / (q_len * k_len):.1%} of scores kept")
    tiles.set_title(f"{census.skipped:.1%} of work skipped")
    patches = [
        Patch(facecolor=colour, edgecolor="#888888", label=f"{census.count(kind):,} {name}")
        for kind, (name, colour) in _KINDS.items()
    ]
    heading = f"Tiles of {tile[0]} queries by {tile[1]} keys"
    figure.legend(handles=patches, title=heading, loc="outside lower right", ncols=3, frameon=False)
    return figure
