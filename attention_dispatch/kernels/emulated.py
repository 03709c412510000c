"""The arithmetic of the 8-bit kernels in plain PyTorch, one tile of keys at a time."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F

from attention_dispatch.kernels import eight_bit
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS

LOG2_E = math.log2(math.e)
_LOWEST = -1e30  # Finite, so that a row with no key yet subtracts without NaN.


def _round(x: torch.Tensor, dims: tuple[int, ...], kind: str) -> torch.Tensor:
    """`x` after a trip through 8 bits, with one scale over `dims`."""
    top = x.abs().amax(dims, keepdim=True)
    limit = eight_bit.INT8_MAX if kind == "int8" else eight_bit.FP8_MAX
    scale = torch.where(top == 0, 1.0, top.clamp_min(eight_bit.TINY)) / limit
    codes = (x / scale).round() if kind == "int8" else (x / scale).to(torch.float8_e4m3fn).float()
    return codes * scale


def _round_tiles(x: torch.Tensor, kind: str) -> torch.Tensor:
    tiles = F.pad(x, (0, 0, 0, -x.shape[2] % TILE_KEYS)).unflatten(2, (-1, TILE_KEYS))
    return _round(tiles, (3, 4), kind).flatten(2, 3)[:, :, : x.shape[2]]


def round_inputs(
    qkv: tuple[torch.Tensor, ...], qk: str, seen: torch.Tensor, key_range: tuple[int, int], centre: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Query, key and value in float32, as 8 bits hold them. `seen` marks the keys that some query sees."""
    query, key, value = (x.detach().float() for x in qkv)
    seen = seen[..., None]
    key, value = torch.where(seen, key, 0), torch.where(seen, value, 0)
    first, end = key_range
    mean = torch.zeros_like(key[:, :, :1])
    if centre and first < end:
        picks = torch.arange(eight_bit.MEAN_SAMPLES, device=key.device) * (end - first)
        picks = first + picks // eight_bit.MEAN_SAMPLES
        mean = key[:, :, picks].sum(2, keepdim=True) / seen[:, :, picks].sum(2, keepdim=True).clamp_min(1)
    key = _round_tiles(torch.where(seen, key - mean, 0), qk) + mean
    return _round(query, (3,), qk), key, _round_tiles(value, "fp8")


def _any_in_row_tile(flags: torch.Tensor) -> torch.Tensor:
    tiles = F.pad(flags, (0, 0, 0, -flags.shape[2] % TILE_ROWS)).unflatten(2, (-1, TILE_ROWS))
    return tiles.any(3, keepdim=True).expand_as(tiles).flatten(2, 3)[:, :, : flags.shape[2]]


def attend(
    exact: tuple[torch.Tensor, ...],
    rounded: tuple[torch.Tensor, ...],
    finish: Callable[[torch.Tensor, slice], torch.Tensor],
    repair_tau: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns float32 (out, lse). `finish` scales, caps, biases and masks the products with a slice of keys.

    With `repair_tau` at 0 or above, a tile is computed from `exact` if it holds a probability that high,
    measured against the keys up to its end. That overestimates, so no such probability is missed.
    """

    def tile_of(qkv: tuple[torch.Tensor, ...], keys: slice) -> tuple[torch.Tensor, torch.Tensor]:
        query, key, value = qkv
        key, value = (
            x[:, :, keys].float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in qkv[1:]
        )
        return finish(query.float() @ key.mT, keys) * LOG2_E, value

    query, key, value = rounded
    top = query.new_full((*query.shape[:3], 1), _LOWEST)
    total, total_8bit = torch.zeros_like(top), torch.zeros_like(top)
    acc = query.new_zeros((*query.shape[:3], value.shape[3]))
    for start in range(0, key.shape[2], TILE_KEYS):
        keys = slice(start, start + TILE_KEYS)
        scores, values = tile_of(rounded, keys)
        tile_top = scores.amax(3, keepdim=True)
        old_top, top = top, torch.maximum(top, tile_top)
        anchor = torch.maximum(tile_top, top - eight_bit.ANCHOR_SLACK)
        codes = (8 * (scores - anchor) + eight_bit.TOP_CODE).round().clamp_min(0).to(torch.uint8)
        weights = codes.view(torch.float8_e4m3fn).float() * (torch.exp2(anchor - top) / eight_bit.TOP_VALUE)
        part, part_total = weights @ values, weights.sum(3, keepdim=True)
        shrink = torch.exp2(old_top - top)
        if repair_tau >= 0:
            total_8bit = total_8bit * shrink + part_total
            repair = _any_in_row_tile(
                (torch.exp2(anchor - top) >= repair_tau * total_8bit) & (part_total > 0)
            )
            scores, values = tile_of(exact, keys)
            weights = torch.exp2(scores - top)
            part = torch.where(repair, weights @ values, part)
            part_total = torch.where(repair, weights.sum(3, keepdim=True), part_total)
        acc, total = acc * shrink + part, total * shrink + part_total
    out = torch.where(total == 0, 0, acc / total)
    return out, ((top + total.log2()) / LOG2_E)[..., 0]
