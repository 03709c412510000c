"""Tiles for masks that only Python can evaluate, such as flex's: a batch of doubtful tiles at a time."""

import torch

from attention_dispatch.kernels.problem import EMPTY, FULL, MASKED, SLOT_SHIFT, TILE_KEYS, TILE_ROWS, TileMask
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.storage import count_tiles, current_queue, empty_bits
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.flex import FlexBlocks

_TILES_AT_ONCE = 512  # A mask's int64 temporaries then take 32 MiB each.


def by_evaluating(mask: Mask, q_len: int, k_len: int, device: torch.device) -> TileMask:
    """It waits for the GPU. A CUDA graph can't, so there every tile is evaluated and has a slot."""
    shape = (mask.batch, mask.heads, *count_tiles(q_len, k_len))
    may_wait = current_queue(device) is not None
    states = torch.full(shape, MASKED, dtype=torch.int32, device=device)
    if may_wait and isinstance(mask, FlexBlocks):
        states.copy_(_settled_by_blocks(mask, q_len, k_len))
    flat = states.view(-1)
    doubtful = (flat == MASKED).nonzero()[:, 0] if may_wait else torch.arange(flat.numel(), device=device)

    rows, keys = torch.arange(TILE_ROWS, device=device)[:, None], torch.arange(TILE_KEYS, device=device)
    _, heads, q_tiles, k_tiles = shape
    slots, bits = 0, []
    for start in range(0, doubtful.shape[0], _TILES_AT_ONCE):
        chosen = doubtful[start : start + _TILES_AT_ONCE]
        tile = chosen[:, None, None]
        strip = tile // k_tiles
        # Past the lengths, the last row and key repeat, which changes no tile's state.
        q_idx = (strip % q_tiles * TILE_ROWS + rows).clamp(max=q_len - 1)
        k_idx = (tile % k_tiles * TILE_KEYS + keys).clamp(max=k_len - 1)
        keep = mask.keeps(strip // q_tiles // heads, strip // q_tiles % heads, q_idx, k_idx, q_len, k_len)
        keep = keep.expand(chosen.shape[0], TILE_ROWS, TILE_KEYS).contiguous()
        found = from_dense(keep[:, None], None, TILE_ROWS, TILE_KEYS)
        state = found.states.view(-1)
        masked = state > FULL
        needs_slot = masked if may_wait else torch.ones_like(masked)
        slot = (slots - 1 + needs_slot.cumsum(0)).int()
        flat[chosen] = torch.where(masked, slot << SLOT_SHIFT | MASKED, state)
        bits.append(found.bits[masked] if may_wait else found.bits)
        slots += bits[-1].shape[0]
    return TileMask(states, torch.cat(bits) if slots else empty_bits(1, states))


def _settled_by_blocks(mask: FlexBlocks, q_len: int, k_len: int) -> torch.Tensor:
    """EMPTY or FULL where all the blocks that a tile touches are, and else MASKED."""
    partial, full = mask.tables(k_len)

    def touches(blocks: torch.Tensor) -> torch.Tensor:
        blocks = _any_in_tiles(blocks, 2, mask.block_rows, TILE_ROWS, q_len)
        return _any_in_tiles(blocks, 3, mask.block_keys, TILE_KEYS, k_len)

    return torch.where(touches(partial | full), touches(~full).int() * MASKED, EMPTY)


def _any_in_tiles(blocks: torch.Tensor, dim: int, block: int, tile: int, length: int) -> torch.Tensor:
    starts = torch.arange(0, length, tile, device=blocks.device)
    first, last = starts // block, (starts + tile - 1).clamp(max=length - 1) // block
    so_far = blocks.cumsum(dim, dtype=torch.int32)
    return blocks.index_select(dim, first) | (
        so_far.index_select(dim, last) > so_far.index_select(dim, first)
    )
