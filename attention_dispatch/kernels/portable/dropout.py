"""Dropout. A weight's fate depends on the seed and its place alone, so backward can replay it.

Its draw is a product, modulo 2**32, of four random odd numbers: one each for its row's and its key's run of
32, and for their places within those runs. Among any two or three draws, one has a factor that the others
lack, so they are independent. That costs one multiplication a weight, whichever way round a block is held,
where Philox for every weight would cost more than the softmax.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.signature import Int32

RUN = tl.constexpr(32)
_WORD = 2**32 - 1


class Dropout(NamedTuple):
    """A weight is kept, and multiplied by `gain`, when its draw exceeds `threshold`, an unsigned word."""

    seed: Any
    threshold: Int32
    gain: float


def dropout_of(problem: Problem) -> Dropout | None:
    if problem.dropout_p == 0:
        return None
    threshold, gain = _threshold_and_gain(problem.dropout_p)
    return Dropout(problem.seed, threshold - (threshold >> 31 << 32), gain)


def _threshold_and_gain(dropout_p: float) -> tuple[int, float]:
    return round(dropout_p * _WORD), 1 / (1 - dropout_p) if dropout_p < 1 else 0.0


@triton.jit
def salts_of(dropout: Dropout | None, batch: tl.tensor, head: tl.tensor) -> tl.tuple:
    """Four random words for one head of one batch. Each seeds one kind of factor."""
    if dropout is None:
        salts = (batch, batch, batch, batch)  # Never read, but a kernel's function can't return None.
    else:
        salts = tl.philox(tl.load(dropout.seed), batch, head, batch * 0, batch * 0)
    return salts


@triton.jit
def _random_odd(salt: tl.tensor, index: tl.tensor) -> tl.tensor:
    """A Weyl sequence through MurmurHash3's finaliser."""
    word = salt + index.to(tl.uint32) * 0x9E3779B9
    word = (word ^ (word >> 16)) * 0x85EBCA6B
    word = (word ^ (word >> 13)) * 0xC2B2AE35
    return (word ^ (word >> 16)) | 1


@triton.jit
def _factors(
    run_salt: tl.tensor, place_salt: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, NEW_AXIS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Written so that the compiler sees which factors are alike, and which stay the same all through a loop.
    offsets = tl.expand_dims(tl.arange(0, SIZE), NEW_AXIS)
    places = offsets + first % RUN if SIZE < RUN else offsets % RUN
    return _random_odd(run_salt, first // RUN + offsets // RUN), _random_odd(place_salt, places)


@triton.jit
def kept(
    dropout: Dropout,
    salts: tl.tuple,
    first_row: tl.tensor,
    first_key: tl.tensor,
    CONFIG: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """Which weights of a block survive."""
    row_run, row_place = _factors(salts[0], salts[1], first_row, CONFIG.rows, 0 if TRANSPOSED else 1)
    key_run, key_place = _factors(salts[2], salts[3], first_key, CONFIG.keys, 1 if TRANSPOSED else 0)
    if TRANSPOSED:
        draws = key_run * key_place * row_run * row_place
    else:
        draws = row_run * row_place * key_run * key_place
    return draws > dropout.threshold.to(tl.uint32, bitcast=True)


@triton.jit
def drop(weights: tl.tensor, keep: tl.tensor, dropout: Dropout) -> tl.tensor:
    # LLVM would move a choice of a literal zero past the rounding to 16 bits, where it costs twice as much.
    return tl.where(keep, weights, dropout.gain * 0)


def survivors(seed: Tensor, dropout_p: float, batch: int, heads: int, rows: Tensor, keys: Tensor) -> Tensor:
    """What dropout multiplies each weight by, in plain PyTorch. The low 32 bits of an int64 are a word."""
    c0, c1 = (torch.arange(size, device=seed.device)[:, None, None] for size in (batch, heads))
    c0, c2, c3, k0, k1 = c0[..., None], 0 * seed, 0 * seed, seed, seed >> 32
    for _ in range(10):  # Philox, as Triton has it.
        a, b = (c0 & _WORD) * 0xD2511F53, (c2 & _WORD) * 0xCD9E8D57
        c0, c1, c2, c3, k0, k1 = b >> 32 ^ c1 ^ k0, b, a >> 32 ^ c3 ^ k1, a, k0 + 0x9E3779B9, k1 + 0xBB67AE85

    def odd(salt: Tensor, index: Tensor) -> Tensor:
        word = salt + index * 0x9E3779B9 & _WORD
        word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
        word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
        return word ^ word >> 16 | 1

    run, (threshold, gain) = RUN.value, _threshold_and_gain(dropout_p)
    draws = (odd(c0, rows // run) * odd(c1, rows % run)) * (
        odd(c2, keys // run) * odd(c3, keys % run)
    ) & _WORD
    return torch.where(draws > threshold, gain, 0.0)
