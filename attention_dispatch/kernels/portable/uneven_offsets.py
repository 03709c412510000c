"""Heads whose keys' offset changes along the sequence, as from one document to the next.

No one mean takes such an offset away, and dQ would gain it times the rounding of the 8-bit output. So the
backward runs the forward again for these heads, in 16 bits. They are found on the device, with no wait.
"""

import triton
import triton.language as tl
from torch import Tensor

from attention_dispatch.kernels.fp8 import constants
from attention_dispatch.kernels.fp8.quantise import Source, load_keys
from attention_dispatch.kernels.layout import empty_like_rows, padded_width
from attention_dispatch.kernels.portable import forward
from attention_dispatch.kernels.portable.block_info import own_block
from attention_dispatch.kernels.problem import TILE_KEYS, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, load_rows, locate, matrix, view

_KEYS = tl.constexpr(TILE_KEYS)
_SAMPLES = tl.constexpr(constants.TILE_SAMPLES)
_MOST_DRIFT = tl.constexpr(constants.MOST_DRIFT)
_ROWS = 64


@triton.jit
def is_uneven(source: Source, mean: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Whether some tile's keys lie further from `mean` than their own spread explains."""
    TILES: tl.constexpr = 8
    picks = tl.arange(0, TILES * _SAMPLES) * (_KEYS // _SAMPLES)
    found = tl.zeros((TILES,), tl.int1)
    for start in range(0, source.end, TILES * _KEYS):
        keys, live = load_keys(source, start + picks, DIM, WIDTH, "")
        keys = tl.where(live, keys - mean[None, :], 0.0).reshape(TILES, _SAMPLES, WIDTH)
        count = tl.sum(live.to(tl.float32).reshape(TILES, _SAMPLES), 1)
        drift = tl.sum(keys, 1) / _SAMPLES
        drift = tl.sum(drift * drift, 1)
        variance = tl.sum(tl.sum(keys * keys, 1), 1) / _SAMPLES - drift
        found |= (count == _SAMPLES) & (drift > variance * _MOST_DRIFT * _MOST_DRIFT)
    return tl.max(found.to(tl.int32))


def redo(
    problem: Problem, uneven: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> Tensor:
    """Makes `lse` exact in the `uneven` (batch, kv_heads), and returns the backward's `grad_lse`.

    The backward reads `out` only as `sum(out * grad_out) - grad_lse`, so that carries the correction.
    """
    batch, heads, q_len, value_dim = out.shape
    exact, corrected = empty_like_rows(out, value_dim), lse.new_empty(lse.shape)
    forward.fill(problem, exact, lse, uneven)
    launch(
        _correct,
        (batch * heads * -(-q_len // _ROWS),),
        *map(view, (out, exact, grad_out, corrected)),
        *(None if grad_lse is None else view(grad_lse), uneven),
        *(heads, heads // uneven.shape[1], q_len),
        DIM=value_dim,
        WIDTH=padded_width(problem),
        ROWS=_ROWS,
    )
    return corrected


@triton.jit
def _correct(
    out: View,
    exact: View,
    grad_out: View,
    corrected: View,
    grad_lse: View | None,
    uneven: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch, head, first = own_block(heads, q_len, ROWS, LAST_FIRST=False)
    rows = first + tl.arange(0, ROWS)
    delta = tl.zeros((ROWS,), tl.float32)
    if grad_lse is not None:
        delta = tl.load(locate(grad_lse, batch, head, rows), rows < q_len)
    if tl.load(uneven + (batch * heads + head) // group) != 0:
        error = load_rows(matrix(out, batch, head, q_len), first, ROWS, DIM, WIDTH).to(tl.float32)
        error -= load_rows(matrix(exact, batch, head, q_len), first, ROWS, DIM, WIDTH).to(tl.float32)
        delta += tl.sum(error * load_rows(matrix(grad_out, batch, head, q_len), first, ROWS, DIM, WIDTH), 1)
    tl.store(locate(corrected, batch, head, rows), delta, rows < q_len)
