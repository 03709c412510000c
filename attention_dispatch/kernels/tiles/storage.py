"""Allocation of tile masks, and what may be kept with one between calls."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from attention_dispatch.compat.torch_names import is_capturing, raw_stream
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, TileMask

SLOT_BYTES = TILE_ROWS * TILE_KEYS // 8
_LEAST_BUDGET = 2**23  # Every tile of one 8,192 x 8,192 mask.


class KeyTiles(TileMask):
    """Tiles made from a bool key mask alone. `keys` is that mask, (batch or 1, 1, 1, k_len)."""

    keys: torch.Tensor


class KeptTiles(TileMask):
    """Tiles that outlive a call, with the lists and programs made from them on the stream `queue`."""

    queue: Hashable
    budget: int
    derived: dict[Hashable, Any]
    programs: dict[Hashable, Any]


def count_tiles(q_len: int, k_len: int) -> tuple[int, int]:
    return -(-q_len // TILE_ROWS), -(-k_len // TILE_KEYS)


def tile_shape(
    keep: torch.Tensor | None, bias: torch.Tensor | None, q_len: int, k_len: int
) -> tuple[int, ...]:
    """The shape of `states`, or () with no mask. A dimension that both broadcast, or expand, has size 1."""
    if keep is None and bias is None:
        return ()
    batch = heads = q_tiles = 1
    for mask in (keep, bias):
        if mask is not None:
            shape, strides = mask.shape, mask.stride()
            batch = shape[0] if shape[0] != 1 and strides[0] != 0 else batch
            heads = shape[1] if shape[1] != 1 and strides[1] != 0 else heads
            q_tiles = (q_len + TILE_ROWS - 1) // TILE_ROWS if shape[2] != 1 and strides[2] != 0 else q_tiles
    return batch, heads, q_tiles, (k_len + TILE_KEYS - 1) // TILE_KEYS


def stand_in_layouts(mask: Any, q_len: int, k_len: int) -> tuple[Any, ...]:
    """Of tiles that need the same kernels as those of this structured mask."""
    shapes = (mask.batch, mask.heads, *count_tiles(q_len, k_len)), (1, TILE_ROWS, TILE_KEYS // 32)
    return tuple([(shape, None, torch.int32, 0) for shape in shapes])


def budget_for(query: torch.Tensor) -> int:
    """The bytes that may be set aside for tiles before they are counted. It keeps memory linear in length."""
    return max(query.nbytes, _LEAST_BUDGET)


def empty_bits(slots: int, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty((slots, TILE_ROWS, TILE_KEYS // 32), dtype=torch.int32)


def empty_flat(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """A dense mask's bits and then states. A graph would be specialised on each count of tiles being 1."""
    return like.new_empty((math.prod(shape) * (SLOT_BYTES // 4 + 1),), dtype=torch.int32)


def unflattened(flat: torch.Tensor, shape: Sequence[int]) -> TileMask:
    slots = math.prod(shape)
    words = slots * SLOT_BYTES // 4
    states, bits = flat.narrow(0, words, slots), flat.narrow(0, 0, words)
    return TileMask(states.view(shape), bits.view((slots, TILE_ROWS, TILE_KEYS // 32)))


def current_queue(device: torch.device) -> Hashable | None:
    """Names the stream that work now goes to. None while a CUDA graph is captured.

    Results are reused only on the stream that made them, which orders the reads after the writes. A graph
    uses none and leaves none: its buffers are empty until replay, and it may outlive ours.
    """
    if device.type != "cuda":
        return device.type
    if is_capturing():
        return None
    return device.index, raw_stream(device.index)


def derived_from(tiles: TileMask) -> dict[Hashable, Any] | None:
    """Where results computed from `tiles` may be kept and found, if anywhere."""
    if isinstance(tiles, KeptTiles) and tiles.queue == current_queue(tiles.states.device):
        return tiles.derived
    return None
