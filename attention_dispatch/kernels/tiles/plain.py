"""Tiles in plain PyTorch, for where no kernel runs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels.problem import (
    BIASED,
    EMPTY,
    FULL,
    MASKED,
    SLOT_SHIFT,
    TILE_KEYS,
    TILE_ROWS,
    SequenceTiles,
    TileMask,
)
from attention_dispatch.masks.tensors import hiding_bias
from attention_dispatch.masks.varlen import Sequences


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


def fill_sequences(
    mask: Sequences, q_len: int, k_len: int, device: torch.device, found: SequenceTiles
) -> None:
    """As `sequences.from_sequences`, through a dense mask."""
    b, rows = torch.arange(mask.batch, device=device)[:, None], torch.arange(q_len, device=device)[None]
    first, end, diagonal, index = torch.broadcast_tensors(*mask.span(b, rows, q_len, k_len))
    if found.spans is not None:
        found.spans.copy_(torch.stack([first, end, diagonal], 1))
    if found.slopes is not None and mask.slopes is not None:
        found.slopes.copy_(mask.slopes[:, None] if mask.slopes.dim() == 1 else mask.slopes[index].mT)
    if found.states is None or found.bits is None or found.ends is None:
        return
    for side, (offsets, length) in enumerate(zip(mask.vectors, (q_len, k_len), strict=False)):
        found.ends[side] = length if offsets is None else offsets.max().clamp(0, length)
    _, _, q_tiles, k_tiles = found.states.shape
    rows = torch.arange(q_tiles * TILE_ROWS, device=device).clamp(max=q_len - 1).view(-1, 1, TILE_ROWS, 1)
    keys = torch.arange(k_tiles * TILE_KEYS, device=device).clamp(max=k_len - 1).view(-1, 1, TILE_KEYS)
    keep = ((keys >= first[:, rows]) & (keys < end[:, rows])).reshape(-1, TILE_ROWS * TILE_KEYS)
    whole = keep.all(1)
    partial = keep.any(1) & ~whole
    states = torch.where(partial, partial.cumsum(0) << SLOT_SHIFT | MASKED, torch.where(whole, FULL, EMPTY))
    found.states.copy_(states.view(found.states.shape))
    keep = keep[partial].view(-1, TILE_ROWS, TILE_KEYS // 32, 32)
    found.bits[1 : 1 + keep.shape[0]] = sum(keep[..., bit].int() << bit for bit in range(32))


def keep_of_tiles(tiles: TileMask, rows: Tensor, keys: Tensor) -> Tensor:
    """For a column of row indices and a row of key indices."""
    states, bits = tiles
    state = states[:, :, rows // TILE_ROWS % states.shape[2], keys // TILE_KEYS]
    masked = (state != EMPTY) & (state & MASKED != 0)
    words = bits[torch.where(masked, state >> SLOT_SHIFT, 0), rows % TILE_ROWS, keys % TILE_KEYS // 32]
    return torch.where(masked, words >> (keys % 32).int() & 1 != 0, state != EMPTY)
