"""Dropout by Philox. A weight's fate depends on the seed and its place alone, so backward can replay it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.views import pack, unpack
from attention_dispatch.kernels.problem import Problem

ROUNDS = tl.constexpr(7)  # As in FlashAttention.


class Dropout(NamedTuple):
    """A weight is kept, and multiplied by `gain`, when its 16 random bits reach `threshold` (packed)."""

    seed: Any
    threshold: Any
    gain: float


def dropout_of(problem: Problem) -> Dropout | None:
    if problem.dropout_p == 0:
        return None
    gain = 1 / (1 - problem.dropout_p) if problem.dropout_p < 1 else 0.0
    return Dropout(problem.seed, pack(round(problem.dropout_p * 2**16)), gain)


@triton.jit
def kept(
    dropout: Dropout,
    batch: tl.tensor,
    head: tl.tensor,
    first_row: tl.tensor,
    first_key: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Which weights of a (ROWS, KEYS) block survive. KEYS and `first_key` are multiples of 32."""
    zeros = tl.zeros((ROWS, KEYS // 8), tl.int32)
    rows = first_row + tl.arange(0, ROWS)[:, None]
    draws = first_key // 8 + tl.arange(0, KEYS // 8)[None, :]
    seed = tl.load(dropout.seed)
    a, b, c, d = tl.philox(seed, zeros + draws, zeros + rows, zeros + head, zeros + batch, ROUNDS)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    halves = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
    # Of each 32 keys, one draw serves the 8 that a single thread holds after a matrix product.
    halves = halves.reshape(ROWS, KEYS // 32, 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, KEYS)
    return halves >= unpack(dropout.threshold).to(tl.int32)
