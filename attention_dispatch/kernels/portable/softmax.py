"""Softmax a block of keys at a time: the running form, its end, and its replay in backward."""

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.call import INFINITY, LN_2, LOG2_E, Call
from attention_dispatch.kernels.portable.scores import in_base2


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """A row that has seen no key tops out at -inf. Subtracting 0 instead gives it zeros, not NaN."""
    return tl.where(top == -INFINITY, 0.0, top)


@triton.jit
def begin(ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's top score and the total of its weights, before any key."""
    return tl.full((ROWS,), -INFINITY, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def advance(
    scores: tl.tensor, top: tl.tensor, total: tl.tensor, call: Call, CONFIG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The block's weights, the factor by which earlier sums shrink, and each row's new top and total."""
    new_top = tl.maximum(top, in_base2(tl.max(scores, 1), call, CONFIG))
    level = finite(new_top)
    weights = tl.exp2(in_base2(scores, call, CONFIG) - level[:, None])
    shrink = tl.exp2(top - level)
    return weights, shrink, new_top, total * shrink + tl.sum(weights, 1)


@triton.jit
def finish(
    top: tl.tensor, total: tl.tensor, sinks: tl.tensor | None, head: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that normalises each row's output, and its log-sum-exp in natural log."""
    shrink = 1.0
    if sinks is not None:
        sink = tl.load(sinks + head) * LOG2_E
        new_top = tl.maximum(top, sink)
        shrink = tl.exp2(top - finite(new_top))
        total = total * shrink + tl.exp2(sink - finite(new_top))
        top = new_top
    total = tl.where(total == 0, 1.0, total)  # An empty row: its output is zero and its top is -inf.
    return shrink / total, (top + tl.log2(total)) * LN_2


@triton.jit
def lse_for_replay(lse: tl.tensor) -> tl.tensor:
    """In base 2. Empty rows get +inf, so that `replay` gives them no weight."""
    return tl.where(lse == -INFINITY, INFINITY, lse * LOG2_E)


@triton.jit
def replay(scores: tl.tensor, lse_base2: tl.tensor, call: Call, CONFIG: tl.constexpr) -> tl.tensor:
    """The forward's normalised weights."""
    exponents = in_base2(scores, call, CONFIG) - lse_base2
    if call.bias is not None:
        # With a whole row near -1e9, the rounding of its log-sum-exp alone could overflow a weight.
        exponents = tl.minimum(exponents, 1.0)
    return tl.exp2(exponents)
