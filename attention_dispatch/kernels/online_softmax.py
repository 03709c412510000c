"""The arithmetic of the exact softmax that both families share: its running form, and its replay in backward.

A logit is a score times a positive `unit`. Scores keep their own unit until the exponential, where one
multiply-add scales them and takes off the row's maximum.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
INFINITY = tl.constexpr(math.inf)
FLOAT32_MIN = tl.constexpr(torch.finfo(torch.float32).min)

# In base 2. Up to here the rounding of a row's level is at most 4 octaves, which float16 weights can carry.
_FINE_LEVELS = tl.constexpr(2.0**27)
# Past this, float32 holds a log-sum-exp to no better than an eighth.
_FINE_LSE = tl.constexpr(2.0**20)


class Level(NamedTuple):
    """A row's weights are `exp2(score * slope - height)`. That of `row_max`, its top, is `2**excess`."""

    row_max: Any
    slope: Any
    height: Any
    excess: Any


@triton.jit
def power_of_two_under(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def lowest_score(unit: tl.tensor) -> tl.tensor:
    """Where running maxima start. Its height is finite, so that rows with no key subtract without NaN."""
    return tl.where(unit >= 2, 0.5 / unit, 1.0) * FLOAT32_MIN


@triton.jit
def raise_level(row_max: tl.tensor, excess: tl.tensor, tile_max: tl.tensor, unit: tl.tensor) -> tl.tuple:
    """The `Level` once a tile is seen, and the factor by which earlier sums shrink.

    The height is rounded, and the multiply-add is not. What that leaves cancels in the output, until it
    overflows. From there on the slope is a power of two, which leaves nothing. That flattens no row that
    float32 could resolve: neighbouring scores are then 8 octaves or more apart.
    """
    slope = unit * LOG2_E
    new_max = tl.maximum(row_max, tile_max)
    slopes = tl.where(tl.abs(new_max) > (1 / slope) * _FINE_LEVELS, power_of_two_under(unit), slope)
    height = new_max * slopes
    row_scale = tl.exp2(tl.fma(row_max, slopes, -height) - excess)
    return Level(new_max, slopes, height, tl.fma(new_max, slopes, -height)), row_scale


@triton.jit
def weights_at(scores: tl.tensor, slope: tl.tensor, height: tl.tensor) -> tl.tensor:
    return tl.exp2(tl.fma(scores, slope[:, None], -height[:, None]))


@triton.jit
def log_row_sum(row_sum: tl.tensor, excess: tl.tensor) -> tl.tensor:
    """What the log-sum-exp has over the row's top logit."""
    return (tl.log2(row_sum) - excess) * LN_2


@triton.jit
def add_sink(row_max: tl.tensor, log_sum: tl.tensor, sink: tl.tensor) -> tl.tuple:
    """The share of a row's weight that its keys keep beside a sink, and its new `row_max` and `log_sum`."""
    new_max = tl.maximum(tl.maximum(row_max, sink), FLOAT32_MIN)
    # A bare difference could be fused with the product that made `row_max`, and keep its rounding.
    keys = tl.exp(tl.where(row_max == new_max, 0.0, row_max - new_max) + log_sum)
    row_sum = keys + tl.exp(sink - new_max)
    return tl.where(row_sum == 0, 0.0, keys / row_sum), new_max, tl.log(row_sum)


def replay_unit(dtype: torch.dtype) -> float:
    """What backward multiplies logits by. Base 2 spares an instruction, and rounds the log-sum-exp again."""
    return LOG2_E.value if dtype == torch.bfloat16 else 1.0


@triton.jit
def replay_start(lse: tl.tensor, biased: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """What backward adds to a row's logits, in `replay_unit`. It is -inf where the row gets no gradient.

    That is a row with no key, or under a bias so low that the log-sum-exp has lost the count of its keys.
    Any other huge row is lifted by its rounding error, so that its top score reaches the cap in `replay`.
    """
    lifted = tl.where(tl.abs(lse) > _FINE_LSE, tl.abs(lse) * 2.0**-21 - lse, -lse)
    return tl.where(lse <= tl.where(biased, -_FINE_LSE, -INFINITY), -INFINITY, lifted * unit)


@triton.jit
def replay(exponents: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """The forward's probabilities. Rounding, of a huge score or to 8 bits, must not take one past 1."""
    return tl.exp2(tl.minimum(exponents, 0.0, tl.PropagateNan.ALL) * (LOG2_E / UNIT))


def grad_scores_gain(dtype: torch.dtype, scale: float) -> float | None:
    """The part of the scale that is applied to the scores' gradient before it is rounded to 16 bits.

    SDPA applies it all, and a loss scale that it can carry would otherwise overflow float16.
    """
    return min(max(abs(scale), 1 / 16), 1.0) if dtype == torch.float16 else None
