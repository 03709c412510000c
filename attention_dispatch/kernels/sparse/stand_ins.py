"""Adds each skipped block to its rows' result, as its mean key and value, once for each of its keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.online_softmax import INFINITY, LN_2, LOG2_E
from attention_dispatch.kernels.portable import tiling as portable_tiling
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.sparse.pool import BLOCK, Means
from attention_dispatch.kernels.sparse.select import PITCH, Choice
from attention_dispatch.kernels.views import View, load_rows, matrix, store_rows, view


class Tiling(NamedTuple):
    """A program takes `rows` queries of one block, and `keys` means at a time.

    On Hopper it has at most `registers`, so that one program's loads overlap another's products.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


# By padded head size. Every program reads all its head's means, so rows come in whole blocks if they fit.
TILINGS = {64: Tiling(128, 64, 8, 2, 128), 128: Tiling(128, 32, 8, 3, 128), 256: Tiling(64, 32, 8, 1)}


def add_stand_ins(
    problem: Problem, means: Means, choice: Choice, out: torch.Tensor, lse: torch.Tensor
) -> None:
    batch, heads, q_len, head_dim = problem.query.shape
    _, pooled_heads, k_blocks, width = means.key.shape
    tiling = TILINGS[padded_width(problem)]
    launch(
        _add_stand_ins,
        (batch * heads * -(-q_len // tiling.rows),),
        *(
            view(problem.query),
            view(means.key),
            view(means.value),
            view(out),
            lse,
            choice.skipped,
            choice.ends,
        ),
        *(float(problem.scale), heads, heads // pooled_heads, q_len, k_blocks),
        HEAD_DIM=head_dim,
        VALUE_DIM=out.shape[3],
        WIDTH=width,
        ROWS=tiling.rows,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        maxnreg=tiling.registers if portable_tiling.on_hopper(out.get_device()) else None,
    )


@triton.jit
def _add_stand_ins(
    query: View,
    key_means: View,
    value_means: View,
    out: View,
    lse: tl.tensor,
    skipped: tl.tensor,
    ends: tl.tensor,
    scale: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    k_blocks: tl.int32,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """An online softmax in base 2, in which the kept blocks together are the first key.

    Rows that skip a block keep a heavier one, so their log-sum-exp is never -inf.
    """
    strips = tl.cdiv(q_len, ROWS)
    plane, first = tl.program_id(0) // strips, tl.program_id(0) % strips * ROWS
    batch, head = plane // heads, plane % heads
    block = plane.to(tl.int64) * tl.cdiv(q_len, BLOCK) + first // BLOCK
    end = tl.load(ends + block)
    if end > 0:
        q = load_rows(matrix(query, batch, head, q_len), first, ROWS, HEAD_DIM, WIDTH)
        keys = matrix(key_means, batch, head // group, k_blocks)
        values = matrix(value_means, batch, head // group, k_blocks)
        log_counts = skipped + block * (tl.cdiv(k_blocks, PITCH) * PITCH) + tl.arange(0, KEYS)
        rows = first + tl.arange(0, ROWS)
        own_lse = lse + plane.to(tl.int64) * q_len + rows
        outs = matrix(out, batch, head, q_len)
        row_max, row_sum = tl.load(own_lse, rows < q_len, 0.0) * LOG2_E, tl.full((ROWS,), 1.0, tl.float32)
        acc = load_rows(outs, first, ROWS, VALUE_DIM, WIDTH).to(tl.float32)
        for start in range(0, end, KEYS):
            k, v = load_rows(keys, start, KEYS, WIDTH, WIDTH), load_rows(values, start, KEYS, WIDTH, WIDTH)
            counts = tl.load(log_counts + start)[None, :] * LOG2_E
            # Adding -inf would not hide a product that has overflowed.
            scores = tl.where(
                counts == -INFINITY, -INFINITY, tl.dot(q, tl.trans(k)) * (scale * LOG2_E) + counts
            )
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            row_scale, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
            row_max, row_sum = new_max, row_sum * row_scale + tl.sum(weights, 1)
            acc = tl.dot(weights.to(v.dtype), v, acc * row_scale[:, None])
        store_rows(outs, first, acc * (1 / row_sum)[:, None], VALUE_DIM)
        tl.store(own_lse, (row_max + tl.log2(row_sum)) * LN_2, rows < q_len)
