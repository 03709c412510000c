"""From a tile of raw products to masked scores and their row maxima."""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attention_dispatch.kernels import problem
from attention_dispatch.kernels.hopper.tile_scheduler import EMPTY, KEYS, ROWS, Lists, Shape, Work
from attention_dispatch.kernels.online_softmax import power_of_two_under
from attention_dispatch.kernels.runtime.signature import Int
from attention_dispatch.kernels.tiles.words import is_biased

MASKED = gl.constexpr(problem.MASKED)
BIASED = gl.constexpr(problem.BIASED)
SLOT_SHIFT = gl.constexpr(problem.SLOT_SHIFT)
HIDDEN = gl.constexpr(-math.inf)

HIDDEN_INTEGER = gl.constexpr(-(2**31))


class Bias(NamedTuple):
    """Without a `key_stride`, keys are adjacent, even in number, and the other strides count pairs."""

    start: gl.tensor
    batch_stride: Int
    head_stride: Int
    row_stride: Int
    key_stride: gl.tensor


class Rules(NamedTuple):
    """All that turns products into scores. `lists`, `bias.start` and `softcap` may be None."""

    shape: Shape
    lists: Lists
    bias: Bias
    scale: gl.tensor
    softcap: gl.tensor


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def quad_layout() -> gl.DistributedLinearLayout:
    """For (rows, 4): one column for each of the four threads that share a row of an accumulator."""
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def _larger(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    # Opaque to LLVM, which would turn each row's chain into a tree that ptxas has no registers to overlap.
    MAX: gl.constexpr = "max.s32 $0, $1, $2;" if a.dtype == gl.int32 else "max.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(MAX, "=r,r,r", [a, b], a.dtype, True, 1)


@gluon.jit
def row_max(x: gl.tensor) -> gl.tensor:
    return gl.reduce(x, 1, _larger)


@gluon.jit
def _afresh(x: gl.tensor) -> gl.tensor:
    """`x`, hidden from LLVM, which would always keep what a rare branch derives from it in registers."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def _bits_from(start: gl.tensor) -> gl.tensor:
    # PTX defines a shift by 32 or more as zero, which LLVM's own shift does not.
    return gl.inline_asm_elementwise("shl.b32 $0, -1, $1;", "=r,r", [gl.maximum(start, 0)], gl.int32, True, 1)


@gluon.jit
def _own_bits(word: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    """Of the 32 keys in a word a thread holds 8. They move to free places, so that four words fit in one."""
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, True, 1)
    return (word >> (lane & 3) * 2 & 0x03030303) << 2 * INDEX


@gluon.jit
def visible_bits(
    work: Work, entry: gl.tuple, rules: Rules, GROUP: gl.constexpr, LAYOUT: gl.constexpr, WHOLE: gl.constexpr
) -> gl.tensor:
    """For each row, a word with a bit for each key that this thread holds."""
    row, key, state = work.row + GROUP * ROWS, entry[0] * KEYS, entry[1]
    row, key = _afresh(row), _afresh(key)
    within = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    own = gl.zeros_like(within)
    if WHOLE:
        stop = gl.where(state == EMPTY, 0, rules.shape.k_len - key)
        for index in gl.static_range(KEYS // 32):
            own |= _own_bits(~_bits_from(stop - 32 * index), index)
    else:
        start = within + (row + rules.shape.lower - key)
        stop = gl.minimum(within + (row + rules.shape.upper + 1 - key), rules.shape.k_len - key)
        for index in gl.static_range(KEYS // 32):
            word = _bits_from(start - 32 * index) & ~_bits_from(stop - 32 * index)
            if rules.lists is not None:
                at = rules.lists.bits + (state >> SLOT_SHIFT).to(gl.int64) * (ROWS * KEYS // 32)
                has_bits = (state != EMPTY) & (state & MASKED != 0)
                word &= gl.load(at + within * (KEYS // 32) + index, has_bits, gl.where(state == EMPTY, 0, -1))
            own |= _own_bits(word, index)
    return own


@gluon.jit
def _hide(scores: gl.tensor, own: gl.tensor) -> gl.tensor:
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
    place = (columns & 25) | (columns >> 5 << 1)
    hidden: gl.constexpr = HIDDEN_INTEGER if scores.dtype == gl.int32 else HIDDEN
    return gl.where(own[:, None] & (1 << place)[None, :] != 0, scores, hidden)


@gluon.jit
def _bias_row(bias: Bias, work: Work, rows: gl.tensor) -> gl.tensor:
    offset = work.batch.to(gl.int64) * bias.batch_stride + work.head.to(gl.int64) * bias.head_stride
    if bias.row_stride is not None:
        offset = offset + rows.to(gl.int64) * bias.row_stride
    return bias.start + offset * (2 if bias.key_stride is None else 1)


@gluon.jit
def _load_bias(scores: gl.tensor, work: Work, row: gl.tensor, key: gl.tensor, rules: Rules) -> gl.tensor:
    LAYOUT: gl.constexpr = scores.type.layout
    bias, q_len, k_len = rules.bias, rules.shape.q_len, rules.shape.k_len
    rows = gl.minimum(row + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), q_len - 1)[:, None]
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))[None, :]
    # Only `own` depends on the thread. Apart from it, columns are constants, and take no registers.
    eights, own = columns // 8 * 8, columns // 2 % 4 * 2
    at = _bias_row(bias, work, rows)
    if bias.key_stride is not None:
        fixed = eights + columns % 2
        at += (key + own).to(gl.int64) * bias.key_stride
        return gl.load(at + fixed * bias.key_stride, fixed < k_len - key - own, 0.0)
    else:
        if bias.row_stride is not None:  # The next tile's lines, one for each thread, start for L2.
            thread = gl.arange(0, 2 * ROWS, gl.BlockedLayout([1], [32], [4], [0]))
            ahead = _bias_row(bias, work, gl.minimum(row + thread // 2, q_len - 1))
            ahead += gl.minimum(key + KEYS + thread % 2 * (KEYS // 2), k_len - 1)
            gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [ahead], gl.int32, False, 1)
        at += key // 2 * 2  # Which shows Triton that pairs are aligned.
        return gl.load(at + columns, eights < k_len - key - own, 0.0)


@gluon.jit
def unit_of(rules: Rules) -> gl.tensor:
    """The exact kernels' unit of scores.

    Beside a bias it lies between 1 and 2. No bias then overflows, and a tile that has none is only a power of
    two away, which takes no pass over its scores and no rounding.
    """
    unit = rules.scale if rules.softcap is None else rules.softcap
    if rules.bias.start is not None:
        unit = (unit.to(gl.int32, bitcast=True) & 0x7FFFFF | 0x3F800000).to(gl.float32, bitcast=True)
    return unit


@gluon.jit
def finish_scores(
    products: gl.tensor,
    scale: gl.tensor,
    work: Work,
    entry: gl.tuple,
    rules: Rules,
    GROUP: gl.constexpr,
    EXACT: gl.constexpr = True,
    WHOLE: gl.constexpr = False,
    visible: gl.tensor = None,
) -> gl.tuple:
    """Returns (scores, scale, maxima): `scores * scale` are the logits, and each row of scores has a maximum.

    `scale` is positive, one for each row. It is left to the caller, who folds it into a multiply-add. If
    `EXACT` and with a bias, it gives logits in `unit_of`. With `WHOLE`, the rows see all of its keys or
    none. A caller that knows the tile to be partial may have its `visible_bits` ready.
    """
    LAYOUT: gl.constexpr = products.type.layout
    tile, state = entry
    row, key, shape = work.row + GROUP * ROWS, tile * KEYS, rules.shape
    if rules.softcap is not None:
        ratio = products.to(gl.float32) * (scale * (1 / rules.softcap))[:, None]
        products = gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [ratio], gl.float32, True, 1)
        scale = gl.zeros_like(scale) + rules.softcap
    if visible is not None:
        partial: gl.constexpr = True
    elif WHOLE:
        partial = (state == EMPTY) | (key + KEYS > shape.k_len)
    else:
        # All but the last comparison is the same for every tile, and moves out of the loop.
        first_whole = gl.cdiv(gl.maximum(row + ROWS - 1 + shape.lower, 0), KEYS)
        whole = gl.maximum(gl.minimum(row + shape.upper + 1, shape.k_len) // KEYS - first_whole, 0)
        partial = (tile - first_whole).to(gl.uint32) >= whole.to(gl.uint32)
        if rules.lists is not None:
            partial |= state & MASKED != 0  # Which is so of EMPTY too.
    if rules.bias.start is not None:
        scores = products.to(gl.float32)
        if EXACT:
            scale = power_of_two_under(scale)
        if is_biased(state):
            bias = _load_bias(scores, work, _afresh(row), _afresh(key), rules)
            bias = bias.to(gl.float32) * (1 / unit_of(rules) if EXACT else 1.0)
            scores, scale = scores * scale[:, None] + bias, gl.full_like(scale, 1.0)
        if partial:
            scores = _hide(
                scores, visible_bits(work, entry, rules, GROUP, LAYOUT, WHOLE) if visible is None else visible
            )
        tile_max = row_max(scores)
    elif products.dtype == gl.int32:
        # Maxima and conversions run at half rate. After the branch, the caller's multiply-adds fill the gaps.
        if partial:
            products = _hide(
                products,
                visible_bits(work, entry, rules, GROUP, LAYOUT, WHOLE) if visible is None else visible,
            )
        largest = row_max(products)
        scores = products.to(gl.float32)
        tile_max = gl.where(largest == HIDDEN_INTEGER, HIDDEN, largest.to(gl.float32))
    elif partial:  # With the maxima inside the branch, ptxas can't move the caller's next wait above them.
        scores = _hide(
            products, visible_bits(work, entry, rules, GROUP, LAYOUT, WHOLE) if visible is None else visible
        )
        tile_max = row_max(scores)
    else:
        scores, tile_max = products, row_max(products)
    return scores, scale, tile_max
