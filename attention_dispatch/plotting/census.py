"""Counts what a mask keeps, tile by tile, without ever holding the whole mask."""

from typing import Any, NamedTuple

import torch

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import AllOf, Dense, Mask
from attention_dispatch.masks.kinds import Packed, Window
from attention_dispatch.masks.parts import as_mask, is_causal_bias, split
from attention_dispatch.masks.tensors import as_4d, hiding_bias
from attention_dispatch.plotting.counting import Axis, block_sizes, count

EMPTY, PARTIAL, FULL = range(3)
DEFAULT_LENGTH = 1024
MAX_LENGTH, MAX_TILES = 2**20, 2**24
_CELLS = 512  # The picture's resolution, along each side.
_MOST_BLOCKS = 4096  # Along a side. Cutting at the edges of more would cost more than it saves.


class Census(NamedTuple):
    """`tiles` holds EMPTY, PARTIAL or FULL. `density` is the share kept of each `cell` of (rows, keys)."""

    tiles: torch.Tensor
    density: torch.Tensor
    cell: tuple[int, int]
    kept: int

    def count(self, kind: int) -> int:
        return int((self.tiles == kind).sum())

    @property
    def skipped(self) -> float:
        return self.count(EMPTY) / self.tiles.numel()


def lengths(mask: Any, q_len: int | None = None, k_len: int | None = None) -> tuple[int, int]:
    """The lengths given, else the mask's own, else a square."""
    own_q, own_k = _own_lengths(mask)
    q_len, k_len = own_q if q_len is None else q_len, own_k if k_len is None else k_len
    square = next((n for n in (q_len, k_len) if n is not None), DEFAULT_LENGTH)
    return square if q_len is None else q_len, square if k_len is None else k_len


def _own_lengths(mask: Any) -> tuple[int | None, int | None]:
    if isinstance(mask, torch.Tensor):
        if is_causal_bias(mask):
            return mask.seq_len_q, mask.seq_len_kv  # type: ignore[attr-defined]
        q_len, k_len = as_4d(mask).shape[-2:]
        return None if q_len == 1 else q_len, None if k_len == 1 else k_len
    mask = as_mask(mask)
    if isinstance(mask, Packed):
        return int(mask.cu_seqlens[-1]), int(mask.key_cu_seqlens[-1])
    if mask.q_len and mask.k_len:
        return mask.q_len, mask.k_len
    parts = (mask.mask,) if hasattr(mask, "mask") else getattr(mask, "parts", ())
    inner = [_own_lengths(part) for part in parts]
    longest_q = mask.q_len or max((q for q, _ in inner if q), default=None)
    longest_k = mask.k_len or max((k for _, k in inner if k), default=None)
    return longest_q, longest_k


def take_census(mask: Any, q_len: int, k_len: int, tile: tuple[int, int], batch: int, head: int) -> Census:
    """One head of one batch row. As in the kernels, a tile that needs its bias read is partial."""
    _check_limits(q_len, k_len, tile)
    band, structure, keep, bias = split(mask, False, q_len, k_len)
    tables = [x.detach() for x in (keep, bias) if x is not None]
    _check_sizes(tables, structure, q_len, k_len, batch, head)
    held = tables + (structure.tensors() if structure is not None else [])
    device = held[0].device if held else torch.device("cpu")

    def drawn(table: torch.Tensor) -> torch.Tensor:
        return table.detach()[batch % table.shape[0], head % table.shape[1], None, None]

    parts = [] if structure is None else [structure]
    if keep is not None:
        parts.append(Dense(drawn(keep)))
    if bias is not None:
        parts.append(Dense(~_hides(drawn(bias))))
    if not band.is_open or not parts:
        parts.append(Window(None if band.lower is None else -band.lower, band.upper))
    whole = parts[0] if len(parts) == 1 else AllOf(*parts)

    cell = (-(-q_len // _CELLS), -(-k_len // _CELLS))
    blocks = [size for size in block_sizes(whole) if max(q_len / size[0], k_len / size[1]) <= _MOST_BLOCKS]
    row_steps, key_steps = zip(tile, cell, *sorted(blocks)[:1], strict=True)
    rows, keys = Axis.cut(q_len, row_steps, device), Axis.cut(k_len, key_steps, device)
    counts = count(whole, rows, keys, batch, head)
    tiles_kept, cells = _summed(counts, rows, keys, tile), _summed(counts, rows, keys, cell)
    is_full = tiles_kept == _areas(q_len, k_len, tile)
    if bias is not None:
        is_full &= _summed(count(Dense(drawn(bias) == 0), rows, keys, 0, 0), rows, keys, tile) == tiles_kept
    tiles = torch.where(is_full, FULL, torch.where(tiles_kept == 0, EMPTY, PARTIAL))
    return Census(tiles, cells / _areas(q_len, k_len, cell), cell, int(cells.sum()))


def _hides(bias: torch.Tensor) -> torch.Tensor:
    return bias <= hiding_bias(bias.dtype)


def _check_limits(q_len: int, k_len: int, tile: tuple[int, int]) -> None:
    for name, size in (("q_len", q_len), ("k_len", k_len), ("tile", tile[0]), ("tile", tile[1])):
        if not isinstance(size, int) or not 1 <= size <= MAX_LENGTH:
            raise InvalidArguments(f"{name} holds {size!r}; pass a whole number from 1 to {MAX_LENGTH:,}")
    tiles = -(-q_len // tile[0]) * -(-k_len // tile[1])
    if tiles > MAX_TILES:
        raise InvalidArguments(
            f"{q_len} by {k_len} scores make {tiles:,} tiles, and the limit is {MAX_TILES:,}; "
            f"pass shorter lengths, or a larger tile than {tile[0]} by {tile[1]}"
        )


def _check_sizes(
    tables: list[torch.Tensor], structure: Mask | None, q_len: int, k_len: int, batch: int, head: int
) -> None:
    for table in tables:
        if table.dim() > 4 or table.shape[2] not in (1, q_len) or table.shape[3] not in (1, k_len):
            raise InvalidArguments(
                f"the mask is {tuple(table.shape)}; pass one that broadcasts to {q_len} by {k_len}"
            )
    sizes = [x.shape[:2] for x in tables]
    built_for = (1, 1) if structure is None else (structure.batch, structure.heads)
    for dim, (name, index) in enumerate((("batch", batch), ("head", head))):
        size = max(own[dim] for own in (built_for, *sizes))
        if index < 0 or 1 < size <= index:
            raise InvalidArguments(f"{name}={index} is out of range; pass a value from 0 to {size - 1}")


def _summed(counts: torch.Tensor, rows: Axis, keys: Axis, size: tuple[int, int]) -> torch.Tensor:
    """The patches' counts, added up over each rectangle of `size`."""
    counts = counts.long()
    for axis, step in zip((rows, keys), size, strict=True):
        sums = counts.new_zeros(-(-len(axis.positions) // step), counts.shape[1])
        counts = sums.index_add_(0, axis.starts // step, counts).T.contiguous()
    return counts.cpu()


def _areas(q_len: int, k_len: int, size: tuple[int, int]) -> torch.Tensor:
    rows = (q_len - torch.arange(0, q_len, size[0])).clamp(max=size[0])
    keys = (k_len - torch.arange(0, k_len, size[1])).clamp(max=size[1])
    return rows[:, None] * keys
