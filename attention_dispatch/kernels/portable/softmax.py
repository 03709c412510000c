"""The online softmax, a block of keys at a time."""

import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import add_sink, lowest_score, raise_level, weights_at


@triton.jit
def begin(unit: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """Each row's maximum, excess and sum, before any key."""
    zeros = tl.zeros((ROWS,), tl.float32)
    return zeros + lowest_score(unit), zeros, zeros


@triton.jit
def advance(scores: tl.tensor, running: tl.tuple, unit: tl.tensor) -> tl.tuple:
    """The block's weights, the factor by which earlier sums shrink, and what was `running`, updated."""
    row_max, excess, row_sum = running
    level, row_scale = raise_level(row_max, excess, tl.max(scores, 1), unit)
    weights = weights_at(scores, level.slope, level.height)
    return weights, row_scale, (level.row_max, level.excess, row_sum * row_scale + tl.sum(weights, 1))


@triton.jit
def finish(
    row_max: tl.tensor, row_sum: tl.tensor, log_sum: tl.tensor, sinks: tl.tensor | None, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises each row's output, and its log-sum-exp. Its keys' is `row_max + log_sum`."""
    normaliser = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    if sinks is not None:
        share, row_max, log_sum = add_sink(row_max, log_sum, tl.load(sinks + head))
        normaliser *= share
    return normaliser, row_max + log_sum
