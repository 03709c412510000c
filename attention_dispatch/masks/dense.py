"""The parts of a mask as one bool tensor, for backends that take nothing else."""

import torch

from attention_dispatch.masks.band import Band
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.tensors import index_grid

ALL_ROWS = slice(None)


def visible(
    band: Band,
    structure: Mask | None,
    keep: torch.Tensor | None,
    batch: int,
    heads: int,
    q_len: int,
    k_len: int,
    device: torch.device,
    rows: slice = ALL_ROWS,
) -> torch.Tensor | None:
    """4-D, with size 1 where it broadcasts, for the queries in `rows`. None if there is no mask at all."""
    if keep is not None and keep.shape[2] != 1:
        keep = keep[:, :, rows]
    if band.lower is None and band.upper is None and structure is None:
        return keep
    b, h, q_idx, k_idx = index_grid(batch, heads, q_len, k_len, device)
    q_idx = q_idx[:, :, rows]
    parts = [] if keep is None else [keep]
    if band.lower is not None:
        parts.append(k_idx >= q_idx + band.lower)
    if band.upper is not None:
        parts.append(k_idx <= q_idx + band.upper)
    if structure is not None:
        parts.append(structure.keeps(b, h, q_idx, k_idx, q_len, k_len))
    result = parts[0]
    for part in parts[1:]:
        result = result & part
    return result
