"""Counts what a mask keeps, tile by tile, without ever holding the whole mask."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.kinds import Packed
from attention_dispatch.masks.parts import as_mask, is_causal_bias, split
from attention_dispatch.masks.tensors import as_4d, index_grid, look_up

EMPTY, PARTIAL, FULL = range(3)
DEFAULT_LENGTH = 1024
_CELLS = 512  # The picture's resolution, along each side.
_SCORES_AT_ONCE = 2**22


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
    inner = [_own_lengths(part) for part in _inner_masks(mask)]
    return (
        mask.q_len or max((q for q, _ in inner if q), default=None),
        mask.k_len or max((k for _, k in inner if k), default=None),
    )


def _inner_masks(mask: Mask) -> tuple[Mask, ...]:
    return (mask.mask,) if hasattr(mask, "mask") else getattr(mask, "parts", ())


def take_census(mask: Any, q_len: int, k_len: int, tile: tuple[int, int], batch: int, head: int) -> Census:
    """One head of one batch row. As in the kernels, a tile that needs its bias read is partial."""
    for name, size in (("q_len", q_len), ("k_len", k_len), ("tile", tile[0]), ("tile", tile[1])):
        if not isinstance(size, int) or size < 1:
            raise InvalidArguments(f"{name} holds {size!r}; pass a whole number of 1 or more")
    band, structure, keep, bias = split(mask, False, q_len, k_len)
    tables = [x.detach() for x in (keep, bias) if x is not None]
    _check_sizes(tables, structure, q_len, k_len, batch, head)
    held = tables + (structure.tensors() if structure is not None else [])
    b, h, q_idx, k_idx = index_grid(1, 1, q_len, k_len, held[0].device if held else "cpu")
    b, h = b + batch, h + head

    cell = (-(-q_len // _CELLS), -(-k_len // _CELLS))
    tiles_kept, tiles_plain, cells = (
        torch.zeros(-(-q_len // rows), -(-k_len // keys), dtype=torch.int64)
        for rows, keys in (tile, tile, cell)
    )
    for rows in q_idx.split(max(1, _SCORES_AT_ONCE // k_len), 2):
        kept = band.keeps(rows.int(), k_idx.int())
        if structure is not None:
            kept = kept & structure.keeps(b, h, rows, k_idx, q_len, k_len)
        if keep is not None:
            kept = kept & look_up(keep, b, h, rows, k_idx)
        if bias is not None:
            added = look_up(bias.detach(), b, h, rows, k_idx)
            kept = kept & (added.double() > _hiding_bias(added.dtype))
            _add_counts(tiles_plain, kept & (added == 0), rows, tile)
        _add_counts(tiles_kept, kept, rows, tile)
        _add_counts(cells, kept, rows, cell)

    is_full = (tiles_kept if bias is None else tiles_plain) == _areas(q_len, k_len, tile)
    tiles = torch.where(is_full, FULL, torch.where(tiles_kept == 0, EMPTY, PARTIAL))
    return Census(tiles, cells / _areas(q_len, k_len, cell), cell, int(cells.sum()))


def _hiding_bias(dtype: torch.dtype) -> float:
    """As in the kernels, a bias at or under this hides its key: models mask with the dtype's minimum."""
    return max(torch.finfo(dtype).min, -2e38)


def _check_sizes(
    tables: list[torch.Tensor], structure: Mask | None, q_len: int, k_len: int, batch: int, head: int
) -> None:
    for table in tables:
        if table.dim() > 4 or table.shape[2] not in (1, q_len) or table.shape[3] not in (1, k_len):
            raise InvalidArguments(
                f"the mask is {tuple(table.shape)}; pass one that broadcasts to {q_len} by {k_len}"
            )
    sizes = [(x.shape[0], x.shape[1]) for x in tables]
    sizes.append((1, 1) if structure is None else (structure.batch, structure.heads))
    for name, index, size in zip(
        ("batch", "head"), (batch, head), map(max, zip(*sizes, strict=True)), strict=True
    ):
        if index < 0 or 1 < size <= index:
            raise InvalidArguments(f"{name}={index} is out of range; pass a value from 0 to {size - 1}")


def _add_counts(counts: torch.Tensor, kept: torch.Tensor, rows: torch.Tensor, size: tuple[int, int]) -> None:
    kept = F.pad(kept[0, 0], (0, -kept.shape[3] % size[1]))
    by_row = kept.unflatten(1, (-1, size[1])).sum(2, dtype=torch.int32)
    counts.index_add_(0, rows.flatten().cpu() // size[0], by_row.cpu().long())


def _areas(q_len: int, k_len: int, size: tuple[int, int]) -> torch.Tensor:
    rows = (q_len - torch.arange(0, q_len, size[0])).clamp(max=size[0])
    keys = (k_len - torch.arange(0, k_len, size[1])).clamp(max=size[1])
    return rows[:, None] * keys
