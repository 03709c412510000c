"""Tiles in plain PyTorch, for where no kernel runs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels.problem import (
    BIASED,
    EMPTY,
    MASKED,
    SLOT_SHIFT,
    TILE_KEYS,
    TILE_ROWS,
    TileMask,
)
from attention_dispatch.masks.tensors import hiding_bias


def fill(keep: Tensor | None, bias: Tensor | None, tiles: TileMask) -> TileMask:
    """As `analyse.from_dense`, but every tile counts as partial."""
    states, bits = tiles
    if bias is not None:
        shown = ~(bias <= hiding_bias(bias.dtype))
        keep = shown if keep is None else keep & shown
    assert keep is not None
    batch, heads, q_tiles, k_tiles = states.shape
    height, width = q_tiles * TILE_ROWS, k_tiles * TILE_KEYS
    keep = keep[:batch, :heads, : height if keep.shape[2] <= height else 1]  # Less what `expand` repeated.
    keep = keep.expand(
        batch, heads, height if keep.shape[2] == 1 else -1, width if keep.shape[3] == 1 else -1
    )
    keep = F.pad(keep, (0, width - keep.shape[3], 0, height - keep.shape[2]))
    keep = keep.reshape(-1, TILE_ROWS, k_tiles, TILE_KEYS // 32, 32).transpose(1, 2).flatten(0, 1)
    bits.copy_(sum(keep[..., bit].int() << bit for bit in range(32)))  # type: ignore[arg-type]
    slots = torch.arange(states.numel(), device=states.device).view(states.shape)
    states.copy_(slots << SLOT_SHIFT | MASKED | (0 if bias is None else BIASED))
    return tiles


def keep_of_tiles(tiles: TileMask, rows: Tensor, keys: Tensor) -> Tensor:
    """For a column of row indices and a row of key indices."""
    states, bits = tiles
    state = states[:, :, rows // TILE_ROWS % states.shape[2], keys // TILE_KEYS]
    masked = (state != EMPTY) & (state & MASKED != 0)
    words = bits[torch.where(masked, state >> SLOT_SHIFT, 0), rows % TILE_ROWS, keys % TILE_KEYS // 32]
    return torch.where(masked, words >> (keys % 32).int() & 1 != 0, state != EMPTY)
