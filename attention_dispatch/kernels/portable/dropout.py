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

from attention_dispatch.kernels.portable.tiling import Tiling, blocks_in
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import pack, unpack

RUN = tl.constexpr(32)


class Dropout(NamedTuple):
    """A weight is kept, and multiplied by `gain`, when its draw exceeds `threshold` (packed)."""

    seed: Any
    threshold: Any
    gain: float


def dropout_of(problem: Problem) -> Dropout | None:
    if problem.dropout_p == 0:
        return None
    gain = 1 / (1 - problem.dropout_p) if problem.dropout_p < 1 else 0.0
    return Dropout(problem.seed, pack(round(problem.dropout_p * (2**32 - 1))), gain)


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
    return draws > unpack(dropout.threshold).to(tl.uint32)


@triton.jit
def drop(weights: tl.tensor, keep: tl.tensor, dropout: Dropout) -> tl.tensor:
    # LLVM would move a choice of a literal zero past the rounding to 16 bits, where it costs twice as much.
    return tl.where(keep, weights, dropout.gain * 0)


def survivors(problem: Problem) -> torch.Tensor:
    """What dropout multiplies each weight by."""
    (batch, heads, q_len, _), k_len = problem.query.shape, problem.key.shape[2]
    block = Tiling(rows=32, keys=32, warps=4, stages=1)
    row_blocks, key_blocks = blocks_in(q_len, block.rows), blocks_in(k_len, block.keys)
    shape = batch, heads, row_blocks * block.rows, key_blocks * block.keys
    factors = torch.empty(shape, dtype=torch.float32, device=problem.query.device)
    with torch.cuda.device_of(factors):
        grid = (batch * heads * row_blocks * key_blocks,)
        launch(
            _write_factors, grid, factors, dropout_of(problem), heads, row_blocks, key_blocks, CONFIG=block
        )
    return factors[:, :, :q_len, :k_len]


@triton.jit(do_not_specialize=["heads", "row_blocks", "key_blocks"])
def _write_factors(
    factors: tl.tensor,
    dropout: Dropout,
    heads: tl.int32,
    row_blocks: tl.int32,
    key_blocks: tl.int32,
    CONFIG: tl.constexpr,
) -> None:
    strip, first_key = tl.program_id(0) // key_blocks, tl.program_id(0) % key_blocks * CONFIG.keys
    salts = salts_of(dropout, strip // row_blocks // heads, strip // row_blocks % heads)
    keep = kept(dropout, salts, strip % row_blocks * CONFIG.rows, first_key, CONFIG)
    rows = strip.to(tl.int64) * CONFIG.rows + tl.arange(0, CONFIG.rows)[:, None]
    at = factors + rows * key_blocks * CONFIG.keys + first_key + tl.arange(0, CONFIG.keys)[None, :]
    tl.store(at, tl.where(keep, dropout.gain, 0.0))
