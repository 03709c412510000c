"""The masks of the workloads, each as a predicate and as one of our structured masks."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attention_dispatch import masks
from attention_dispatch.masks.base import Mask
from attention_dispatch.utils.text import hyphenated

Predicate = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Pattern(NamedTuple):
    """`keeps(b, q_idx, k_idx)` gives the dense mask, flex's `mask_mod` and the reference's mask."""

    keeps: Predicate
    structured: Callable[[], Mask]


def causal(batch: int, length: int, device: torch.device) -> Pattern:
    return Pattern(lambda b, q_idx, k_idx: k_idx <= q_idx, masks.causal)


def hole(batch: int, length: int, device: torch.device) -> Pattern:
    """Flux's padded prompt: of 512 text tokens, 200 are real."""
    index = torch.arange(length, device=device)
    keep = (index < 200) | (index >= 512)
    return Pattern(lambda b, q_idx, k_idx: keep[k_idx], lambda: masks.key_padding(keep.expand(batch, -1)))


def padded(batch: int, length: int, device: torch.device) -> Pattern:
    """Right padding, with lengths that rise evenly over the batch."""
    lengths = (torch.arange(1, batch + 1, device=device) * length // batch).clamp_min(1)
    return _by_key(torch.arange(length, device=device) < lengths[:, None])


def causal_padded(batch: int, length: int, device: torch.device) -> Pattern:
    """Causal, with left padding of none, an eighth, a quarter and half of the length in turn."""
    starts = torch.tensor([(0, 1, 2, 4)[row % 4] * length // 8 for row in range(batch)], device=device)
    keep = torch.arange(length, device=device) >= starts[:, None]
    return Pattern(
        lambda b, q_idx, k_idx: keep[b, k_idx] & (k_idx <= q_idx),
        lambda: masks.key_padding(keep) & masks.causal(),
    )


def packed(batch: int, length: int, device: torch.device) -> Pattern:
    """Eight equal causal documents."""
    ids = torch.arange(length, device=device) * 8 // length
    return Pattern(
        lambda b, q_idx, k_idx: (ids[q_idx] == ids[k_idx]) & (k_idx <= q_idx),
        lambda: masks.documents(ids.expand(batch, -1)) & masks.causal(),
    )


def window(batch: int, length: int, device: torch.device) -> Pattern:
    """A causal window of 1,024 keys."""
    return Pattern(
        lambda b, q_idx, k_idx: (k_idx <= q_idx) & (k_idx > q_idx - 1024), lambda: masks.sliding_window(1023)
    )


def _by_key(keep: torch.Tensor) -> Pattern:
    return Pattern(lambda b, q_idx, k_idx: keep[b, k_idx], lambda: masks.key_padding(keep))


def _ragged_keys(batch: int, length: int, device: torch.device) -> torch.Tensor:
    lengths = torch.linspace(length, 0.6 * length, batch, device=device).ceil()
    return torch.arange(length, device=device) < lengths[:, None]


def ragged(batch: int, length: int, device: torch.device) -> Pattern:
    """Right padding of up to two fifths."""
    return _by_key(_ragged_keys(batch, length, device))


def left_ragged(batch: int, length: int, device: torch.device) -> Pattern:
    return _by_key(_ragged_keys(batch, length, device).flip(1))


def all_kept(batch: int, length: int, device: torch.device) -> Pattern:
    return _by_key(torch.ones(batch, length, dtype=torch.bool, device=device))


def first_quarter(batch: int, length: int, device: torch.device) -> Pattern:
    """A static cache that is a quarter full."""
    return _by_key((4 * torch.arange(length, device=device) < length).expand(batch, -1))


PATTERNS = {
    hyphenated(one.__name__): one
    for one in (
        causal,
        hole,
        padded,
        causal_padded,
        packed,
        window,
        ragged,
        left_ragged,
        all_kept,
        first_quarter,
    )
}
