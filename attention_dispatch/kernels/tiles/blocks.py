"""A table of blocks as tiles, in time that follows the blocks. It is plain PyTorch, and never waits."""

from typing import NamedTuple

import torch
from torch import Tensor

from attention_dispatch.kernels.problem import EMPTY, FULL, MASKED, SLOT_SHIFT, TILE_KEYS, TILE_ROWS, TileMask
from attention_dispatch.kernels.tiles.storage import empty_bits
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.kinds import BlockSparse
from attention_dispatch.masks.tensors import moved

_MOST_CELLS = 8  # To a tile. Each of their 256 patterns has a slot.


class Cells(NamedTuple):
    """The largest rectangles that lie within one block and one tile."""

    rows: int
    keys: int

    @property
    def to_a_tile(self) -> int:
        return TILE_ROWS // self.rows * (TILE_KEYS // self.keys)


def cells_of(mask: Mask, alone: bool) -> Cells | None:
    """None unless `from_blocks` takes the mask. Tiles share its slots, which `intersect` can't take."""
    if not (type(mask) is BlockSparse or (type(mask) is FlexBlocks and mask.keeps_whole_blocks)):
        return None
    cells = Cells(_common_side(mask.block_rows, TILE_ROWS), _common_side(mask.block_keys, TILE_KEYS))
    return cells if cells.to_a_tile <= (_MOST_CELLS if alone else 1) else None


def _common_side(block: int, tile: int) -> int:
    while block % tile:  # `math.gcd` can't be traced on a dynamic size.
        tile //= 2
    return tile


def from_blocks(mask: Mask, cells: Cells, q_len: int, k_len: int, device: torch.device) -> TileMask:
    assert isinstance(mask, (BlockSparse, FlexBlocks))
    blocks = mask.blocks if isinstance(mask, BlockSparse) else torch.logical_or(*mask.tables(k_len))

    def blocks_of_cells(length: int, tile: int, cell: int, block: int, count: int) -> Tensor:
        # Past the length the last block repeats, which changes no tile's state.
        starts = torch.arange(0, (length + tile - 1) // tile * tile, cell, device=device)
        return (starts // block).clamp(max=(length - 1) // block).clamp(max=count - 1)

    rows = blocks_of_cells(q_len, TILE_ROWS, cells.rows, mask.block_rows, blocks.shape[2])
    keys = blocks_of_cells(k_len, TILE_KEYS, cells.keys, mask.block_keys, blocks.shape[3])
    kept = moved(blocks, device)[:, :, rows[:, None], keys].to(torch.int32).contiguous()
    if cells.to_a_tile == 1:
        return TileMask(kept * (FULL - EMPTY) + EMPTY, empty_bits(1, kept))

    # A tile's slot is the number whose bits are its cells.
    def count_to(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=device)

    down, across, patterns = TILE_ROWS // cells.rows, TILE_KEYS // cells.keys, 2**cells.to_a_tile
    by_tile = kept.unflatten(3, (-1, across)).unflatten(2, (-1, down))
    slots = (by_tile << count_to(down * across).view(down, 1, across)).sum((3, 5), dtype=torch.int32)
    states = torch.where(slots == patterns - 1, FULL, slots << SLOT_SHIFT | MASKED).masked_fill(
        slots == 0, EMPTY
    )
    cell_of = count_to(TILE_ROWS)[:, None] // cells.rows * across + count_to(TILE_KEYS) // cells.keys
    seen = count_to(patterns)[:, None, None] >> cell_of & 1
    return TileMask(states, (seen.unflatten(2, (-1, 32)) << count_to(32)).sum(3, dtype=torch.int32))
