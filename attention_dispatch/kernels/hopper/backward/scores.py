"""Biases and masks on the backward's blocks: half a tile of keys, along `KEY_AXIS`, by a tile of rows."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attention_dispatch.kernels.hopper.backward.layout import HALF, KEYS, ROWS, Shape
from attention_dispatch.kernels.hopper.scores import BIASED, HIDDEN, MASKED, SLOT_SHIFT
from attention_dispatch.kernels.online_softmax import replay
from attention_dispatch.kernels.runtime.signature import Int64, Unaligned


class Bias(NamedTuple):
    """One at or under `hiding` hides its key. Where there are tiles, their bits say so."""

    start: Unaligned
    batch_stride: Int64
    head_stride: Int64
    key_stride: Int64
    hiding: float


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
    rules: Rules, batch: gl.tensor, head: gl.tensor, rows: gl.tensor, keys: gl.tensor
) -> gl.tensor:
    bias, shape = rules.bias, rules.shape
    keys = gl.minimum(keys, shape.k_len - 1)
    at = bias.start + batch * bias.batch_stride + head * bias.head_stride + keys * bias.key_stride
    if rules.bias_row_stride is None:
        return gl.load(at)
    else:
        return gl.load(at + rows * rules.bias_row_stride, rows < shape.q_len, 0.0)


@gluon.jit
def weights_of(
    products: gl.tensor,
    start: gl.tensor,
    rules: Rules,
    batch: gl.tensor,
    key: gl.tensor,
    note: gl.tuple,
    half: gl.tensor,
    UNIT: gl.constexpr,
    KEY_AXIS: gl.constexpr,
    bias_tile: gl.shared_memory_descriptor = None,
) -> gl.tuple:
    """Probabilities, and their slopes against the scores, with any `grad_gain`.

    `key` is the first of this `half` of a tile. The bias comes from `bias_tile`, if it was loaded there.
    """
    LAYOUT: gl.constexpr = products.type.layout
    row, state, _, head_and_edge = note
    shape = rules.shape
    if rules.softcap is None:
        scores = products * (rules.scale * UNIT) + start
    else:
        ratio = products * gl.fdiv(rules.scale, rules.softcap)
        tanh = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [ratio], gl.float32, True, 1)
        scores = tanh * (rules.softcap * UNIT) + start

    keys = gl.expand_dims(gl.arange(0, HALF, gl.SliceLayout(1 - KEY_AXIS, LAYOUT)), 1 - KEY_AXIS)
    rows = gl.expand_dims(gl.arange(0, ROWS, gl.SliceLayout(KEY_AXIS, LAYOUT)), KEY_AXIS)
    # With no tiles, every state is BIASED. The branch stays, since straight code spills.
    if rules.bias is not None and state & BIASED != 0:
        if bias_tile is None:
            bias = _load_bias(rules, batch, head_and_edge >> 1, row + rows, key + keys).to(gl.float32)
        else:
            bias = bias_tile.slice(half * HALF, HALF, 1).permute([1, 0]).load(LAYOUT).to(gl.float32)
        scores += bias * UNIT
        if rules.bits is None:
            scores = gl.where(bias <= rules.bias.hiding, HIDDEN, scores)
    if rules.bits is not None and state & MASKED != 0:
        words = rules.bits + (state >> SLOT_SHIFT).to(gl.int64) * (ROWS * KEYS // 32) + half * HALF // 32
        words = gl.load(words + keys // 32 + rows * (KEYS // 32))
        scores = gl.where(words & (1 << keys % 32) != 0, scores, HIDDEN)
    if head_and_edge & 1 != 0:
        # Of a column's index, only bits 1 and 2 depend on the thread. The rest are compared as constants.
        if KEY_AXIS == 0:
            fixed, shift = rows & ~6, row + (rows & 6)
            least = key + keys - shape.upper - shift
            most = gl.where(key + keys < shape.k_len, key + keys - shape.lower, -1) - shift
        else:
            fixed, shift = keys & ~6, key + (keys & 6)
            least = row + rows + shape.lower - shift
            most = gl.minimum(row + rows + shape.upper, shape.k_len - 1) - shift
        scores = gl.where((fixed >= least) & (fixed <= most), scores, HIDDEN)

    weights = replay(scores, UNIT)
    slopes = weights if rules.softcap is None else weights * (1 - tanh * tanh)
    return weights, slopes if rules.grad_gain is None else slopes * rules.grad_gain
