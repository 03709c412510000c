"""The constants of 8-bit attention, which the kernels and their PyTorch twin share."""

import math
from collections.abc import Sequence

import torch

from attention_dispatch.kernels.problem import TILE_ROWS
from attention_dispatch.masks.band import Band

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
INT8_MAX = 127.0
FP8_MAX = 448.0
TINY = 2.0**-100  # The least magnitude that sets a scale; its inverse must stay finite.
MEAN_SAMPLES = 32
# For the backward, a channel has an offset once its sample's mean is this many deviations from zero.
LEAST_OFFSET = 0.5
# Offsets are uneven once a sample of a tile's keys lies this many of its deviations from the head's mean.
# Each deviation adds about 0.025 to dQ's error.
TILE_SAMPLES = 8
MOST_DRIFT = 2.0
# Adding this leaves the nearest integer in a float's low bits, at a fraction of a conversion's cost.
ROUNDER = 1.5 * 2**23

# An e4m3 code is close to 8 * log2(value) + 56, so a probability's code needs no exponential. Decoded values
# average 4.06% above the true curve. Code 118 lies exactly that far above it, so measuring from there keeps
# the log-sum-exp unbiased for peaked and flat rows alike.
TOP_CODE = 118
TOP_VALUE = 224.0
CODES_PER_NAT = 8 / math.log(2)

# A tile's probabilities are measured from its maximum, or one dominant key would flush a long tail to zero.
# 24 octaves under the row's maximum they stop mattering, and following them could overflow the sums.
ANCHOR_SLACK = 24 * math.log(2)


def rows_differ(
    band: Band, tile_shape: Sequence[int] | None, biased: bool, q_len: int, kv_heads: int
) -> bool:
    """Whether the rows that share a key head may see different keys. A bias may hide any from any row.

    Then no row's result may pass through a mean or a scale that other keys had a part in. Each tile of keys
    is centred on its own mean, and is used in 8 bits only by a tile of rows that sees all of it.
    """
    if not band.is_open or biased:
        return True
    return tile_shape is not None and (tile_shape[2] > 1 or q_len <= TILE_ROWS or tile_shape[1] > kv_heads)


def keys_in_band(band: Band, q_len: int, k_len: int) -> tuple[int, int]:
    """The range of keys that some query may see. No other key may set a scale or the mean."""
    lower, upper = band.bounds(q_len, k_len)
    return max(lower, 0), min(q_len + upper, k_len)
