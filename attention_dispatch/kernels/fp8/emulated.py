"""The arithmetic of the 8-bit kernels in plain PyTorch. It needs no 8-bit type, so any device will do."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels.fp8 import constants
from attention_dispatch.kernels.problem import FAINT_BIAS, TILE_KEYS, TILE_ROWS


def round_to_e4m3(x: Tensor) -> Tensor:
    """Three bits after the leading one, and fixed steps below 2**-6. `x` is float32, and within range."""
    leading = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
    step = leading.clamp_min(2**-6) / 8
    return (x / step).round() * step


def decode_e4m3(codes: Tensor) -> Tensor:
    """Moved to a half's exponent and mantissa, a code's bits give 2**-8 of its value."""
    return (codes.to(torch.int16) * 128).view(torch.float16).float() * 256


def _round(x: Tensor, dims: tuple[int, ...], kind: str) -> Tensor:
    """`x` after a trip through 8 bits, with one scale over `dims`. All are NaN where one is not finite."""
    amax = x.abs().amax(dims, keepdim=True)
    limit = constants.INT8_MAX if kind == "int8" else constants.FP8_MAX
    scale = torch.where(amax == 0, 1.0, amax.clamp_min(constants.TINY)) * (1 / limit)
    if kind == "values":  # The next power of two.
        scale = (scale.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    codes = x * (1 / scale)
    return (codes.round() if kind == "int8" else round_to_e4m3(codes)) * scale + (amax - amax)


def _in_tiles(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, -x.shape[2] % TILE_KEYS)).unflatten(2, (-1, TILE_KEYS))


def _round_tiles(x: Tensor, kind: str) -> Tensor:
    return _round(_in_tiles(x), (3, 4), kind).flatten(2, 3)[:, :, : x.shape[2]]


def sampled_mean(x: Tensor, seen: Tensor, key_range: tuple[int, int], only_offsets: bool) -> Tensor:
    """Of evenly spaced keys or values from `key_range`. With `only_offsets`, zero where it may be noise.

    `seen`, (batch or 1, kv_heads or 1, k_len, 1), marks the keys that some query sees. `x` is zero elsewhere.
    """
    first, end = key_range
    steps = torch.arange(constants.MEAN_SAMPLES, device=x.device) * (end - first)
    picks = (first + steps // constants.MEAN_SAMPLES).clamp(0, x.shape[2] - 1)
    count = seen[:, :, picks].sum(2, keepdim=True).clamp_min(1)
    mean, square = (power.sum(2, keepdim=True) / count for power in (x[:, :, picks], x[:, :, picks] ** 2))
    is_offset = mean**2 > constants.LEAST_OFFSET**2 * (square - mean**2)
    return torch.where(is_offset, mean, 0) if only_offsets else mean


def is_uneven(key: Tensor, seen: Tensor, mean: Tensor) -> Tensor:
    """For each head, as (batch, kv_heads, 1, 1): see `kernels/portable/uneven_offsets.py`."""
    picks, live = (_in_tiles(x)[:, :, :, :: TILE_KEYS // constants.TILE_SAMPLES] for x in (key - mean, seen))
    drift = picks.mean(3).square().sum(3, keepdim=True)
    variance = picks.square().mean(3).sum(3, keepdim=True) - drift
    return (live.all(3) & (drift > variance * constants.MOST_DRIFT**2)).any(2, keepdim=True)


def tile_means(key: Tensor, dtype: torch.dtype) -> Tensor:
    counts = _in_tiles(torch.ones_like(key[:1, :1, :, :1])).sum(3)
    return (_in_tiles(key).sum(3) / counts).to(dtype).float()


def round_inputs(qkv: tuple[Tensor, ...], qk: str, seen: Tensor, means: Tensor) -> tuple[Tensor, ...]:
    """float32 inputs as 8 bits hold them. The keys have `means` taken off, one for each tile.

    There is one scale for each query, and for each tile of keys and of values.
    """
    query, key, value = qkv
    centred = torch.where(seen, key - means.repeat_interleave(TILE_KEYS, 2)[:, :, : key.shape[2]], 0)
    return _round(query, (3,), qk), _round_tiles(centred, qk), _round_tiles(value, "values")


def in_partial_tiles(keep: Tensor, bias: Tensor | None) -> Tensor:
    """Which scores lie in a tile that its rows see only in part. The first row starts a tile."""
    if bias is None:
        return _any_in_tile(~keep)
    faint = (bias.float() <= FAINT_BIAS).expand(-1, -1, *keep.shape[2:])
    return _any_in_tile(~keep) | _any_in_tile(faint) & _any_in_tile(~faint)


def round_scores(scores: Tensor, repair_tau: float) -> tuple[Tensor, Tensor | None]:
    """The logarithms of the 8-bit weights that stand for `scores`, and which of them are to be repaired.

    `scores` holds all keys, and rows from the start of a tile. A tile is repaired if it holds a probability
    of `repair_tau`, measured against the keys up to its end. That overestimates, so none so high is missed.
    """
    k_len = scores.shape[3]
    tiles = F.pad(scores, (0, -k_len % TILE_KEYS), value=-math.inf).unflatten(3, (-1, TILE_KEYS))
    tile_maxima = tiles.amax(4)
    anchors = torch.maximum(tile_maxima, tile_maxima.cummax(3).values - constants.ANCHOR_SLACK)
    anchors = anchors.masked_fill(anchors == -math.inf, 0)
    codes = ((tiles - anchors[..., None]) * constants.CODES_PER_NAT + constants.TOP_CODE).clamp_min(0).round()
    weights = decode_e4m3(codes) / constants.TOP_VALUE
    rounded = (weights.log() + anchors[..., None]).flatten(3)[..., :k_len]
    if repair_tau < 0:
        return rounded, None
    sums = weights.sum(4)
    peaks = (anchors - (sums.log() + anchors).logcumsumexp(3)).exp()
    repaired = _any_in_row_tile((peaks >= repair_tau) & (sums > 0))
    return rounded, repaired[..., None].expand_as(tiles).flatten(3)[..., :k_len]


def _any_in_tile(flags: Tensor) -> Tensor:
    k_len = flags.shape[3]
    by_row = F.pad(flags, (0, -k_len % TILE_KEYS)).unflatten(3, (-1, TILE_KEYS)).any(4)
    return _any_in_row_tile(by_row).repeat_interleave(TILE_KEYS, 3)[..., :k_len]


def _any_in_row_tile(flags: Tensor) -> Tensor:
    tiles = F.pad(flags, (0, 0, 0, -flags.shape[2] % TILE_ROWS)).unflatten(2, (-1, TILE_ROWS))
    return tiles.any(3, keepdim=True).expand_as(tiles).flatten(2, 3)[:, :, : flags.shape[2]]
