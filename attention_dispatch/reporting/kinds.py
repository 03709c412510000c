"""What calls must share to be counted as one kind, and what is kept of each kind."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attention_dispatch.reporting.series import Series

# None is a size that is dynamic in a compiled graph, or ragged.
Shape = tuple[int | None, ...]


class Label(NamedTuple):
    """All that tells a kind but its sizes. `notes` are words such as "causal" and "compiled"."""

    provider: str
    dtype: torch.dtype
    device: torch.device
    notes: tuple[str, ...]


class Kind:
    """Calls of one label whose sizes are within a factor of two, so that a few can speak for them all."""

    def __init__(self, label: Label, query: Shape, key: Shape, fallback: str) -> None:
        self.label, self.fallback = label, fallback
        self.least = self.most = query, key
        self.forward, self.backward = Series(), Series()
        # Of the timed eager calls that needed gradients: how many, and how many of their backwards ran.
        self.awaited = self.differentiated = 0

    def widen(self, query: Shape, key: Shape) -> None:
        self.least = _each(min, self.least[0], query), _each(min, self.least[1], key)
        self.most = _each(max, self.most[0], query), _each(max, self.most[1], key)

    def untimed(self) -> "Kind":
        """A copy with only the count."""
        kind = Kind(self.label, *self.least, self.fallback)
        kind.most, kind.forward.count = self.most, self.forward.count
        return kind

    @property
    def backwards(self) -> float:
        """Counted where an operator runs them. For eager calls, the timed ones' share stands for all."""
        return (
            self.forward.count * self.differentiated / self.awaited if self.awaited else self.backward.count
        )


def _each(pick: Callable[[int, int], int], kept: Shape, new: Shape) -> Shape:
    return tuple([None if a is None or b is None else pick(a, b) for a, b in zip(kept, new, strict=False)])


def octaves(shape: Shape) -> Shape:
    return tuple([None if size is None else (size - 1).bit_length() for size in shape])
