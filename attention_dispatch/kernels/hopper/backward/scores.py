"""Biases and masks on the backward's transposed tiles: half a tile of keys by a tile of rows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attention_dispatch.kernels.hopper.backward.layout import HALF, KEYS, ROWS, Shape
from attention_dispatch.kernels.hopper.scores import BIASED, HIDDEN, MASKED, SLOT_SHIFT
from attention_dispatch.kernels.runtime.signature import Int64, Unaligned


class Bias(NamedTuple):
    start: Unaligned
    batch_stride: Int64
    head_stride: Int64
    key_stride: Int64


class Rules(NamedTuple):
    """All but the first two may be None; `bias_row_stride` is where all rows share one bias."""

    shape: Shape
    scale: gl.tensor
    bits: gl.tensor
    bias: Bias
    bias_row_stride: gl.tensor
    softcap: gl.tensor
    grad_gain: gl.tensor


@gluon.jit
def _load_bias(
    rules: Rules, batch: gl.tensor, head: gl.tensor, row: gl.tensor, key: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    bias, shape = rules.bias, rules.shape
    keys = gl.minimum(key + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT)), shape.k_len - 1)
    at = bias.start + batch * bias.batch_stride + head * bias.head_stride + keys * bias.key_stride
    if rules.bias_row_stride is None:
        return gl.load(at)[:, None]
    else:
        rows = row + gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
        return gl.load(at[:, None] + rows * rules.bias_row_stride, rows < shape.q_len, 0.0)


@gluon.jit
def adjust(
    scores: gl.tensor,
    rules: Rules,
    batch: gl.tensor,
    key: gl.tensor,
    note: gl.tuple,
    GROUP: gl.constexpr,
    UNIT: gl.constexpr,
) -> gl.tensor:
    """Adds the bias to logits times `UNIT`, and hides those that don't count. `key` is this group's first."""
    LAYOUT: gl.constexpr = scores.type.layout
    row, state, _, head_and_edge = note
    shape = rules.shape
    keys = gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))[:, None]
    rows = gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
    if rules.bias is not None and state & BIASED != 0:
        bias = _load_bias(rules, batch, head_and_edge >> 1, row, key, LAYOUT)
        scores += bias.to(gl.float32) * UNIT
    if rules.bits is not None and state & MASKED != 0:
        words = rules.bits + (state >> SLOT_SHIFT).to(gl.int64) * (ROWS * KEYS // 32) + GROUP * HALF // 32
        words = gl.load(words + keys // 32 + rows * (KEYS // 32))
        scores = gl.where(words & (1 << keys % 32) != 0, scores, HIDDEN)
    if head_and_edge & 1 != 0:
        # Only bits 1 and 2 of a row depend on the thread. Without them, rows are compared as constants.
        fixed, shift = rows & ~6, row + (rows & 6)
        least = key + keys - shape.upper - shift
        most = gl.where(key + keys < shape.k_len, key + keys - shape.lower, -1) - shift
        scores = gl.where((fixed >= least) & (fixed <= most), scores, HIDDEN)
    return scores
