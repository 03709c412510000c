"""The mean of each block of queries, keys and values, in one pass. `plain.pool` is its twin."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.fp8.quantise import Quantised, quantise
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.online_softmax import INFINITY
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.sparse import sparsity
from attention_dispatch.kernels.sparse.sparsity import count_blocks
from attention_dispatch.kernels.views import View, broadcast_strides, load_rows, locate, matrix, view

BLOCK = tl.constexpr(sparsity.BLOCK)
WARPS = {64: 4, 128: 8, 256: 8}  # By padded head size.


class Means(NamedTuple):
    """Contiguous (batch, heads, blocks, padded head size), in the inputs' dtype. See `plain.Pooled`.

    Keys have their own number of heads, unless the mask has one for each query head.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    log_counts: torch.Tensor


def pool(problem: Problem, keep: torch.Tensor | None) -> Means:
    heads = problem.query.shape[1] if keep is not None and keep.shape[1] > 1 else problem.key.shape[1]
    means = _empty_means(problem, heads)
    _launch(problem, keep, means, means.key.shape[0] * heads * means.key.shape[2])
    return means


def pool_and_quantise(problem: Problem, qk: str) -> tuple[Means, Quantised]:
    """With no key mask, the quantiser takes the means of keys and values, and so they are read once.

    A mean key that is not finite stays so, which keeps its block just as a count of NaN does.
    """
    means = _empty_means(problem, problem.key.shape[1])
    quantised = quantise(problem, qk, interleave=True, pooled=means[1:])
    _launch(problem, None, means, 0)
    return means, quantised


def _empty_means(problem: Problem, pooled_heads: int) -> Means:
    query, width = problem.query, padded_width(problem)
    (batch, heads, q_len, _), k_blocks = query.shape, count_blocks(problem.key.shape[2])
    return Means(
        query.new_empty((batch, heads, count_blocks(q_len), width)),
        query.new_empty((batch, pooled_heads, k_blocks, width)),
        query.new_empty((batch, pooled_heads, k_blocks, width)),
        query.new_empty((batch, pooled_heads, k_blocks), dtype=torch.float32),
    )


def _launch(problem: Problem, keep: torch.Tensor | None, means: Means, key_programs: int) -> None:
    query, key, value, width = *problem[:3], padded_width(problem)
    (batch, heads, q_len, head_dim), (_, kv_heads, k_len, value_dim) = query.shape, value.shape
    query_programs, pooled_heads = batch * heads * count_blocks(q_len), means.key.shape[1]
    by_key = None
    if keep is not None:
        batch_stride, head_stride, _, key_stride = broadcast_strides(keep)
        by_key = View(keep, batch_stride, head_stride, key_stride)
    launch(
        _pool,
        (query_programs + key_programs,),
        *(view(query), view(key), view(value), by_key, *means),
        *(query_programs, heads, pooled_heads, pooled_heads // kv_heads, q_len, k_len),
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        WIDTH=width,
        num_warps=WARPS[width],
    )


@triton.jit
def _place(index: tl.tensor, heads: tl.tensor, length: tl.tensor) -> tl.tuple:
    blocks = tl.cdiv(length, BLOCK)
    return index // blocks // heads, index // blocks % heads, index % blocks * BLOCK


@triton.jit
def _pool(
    query: View,
    key: View,
    value: View,
    keep: View | None,
    query_means: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    log_counts: tl.tensor,
    query_programs: tl.int32,
    heads: tl.int32,
    pooled_heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Keys come last, so that the quantiser finds some of them in L2."""
    index, dims = tl.program_id(0), tl.arange(0, WIDTH)
    if index < query_programs:
        batch, head, first = _place(index, heads, q_len)
        q = load_rows(matrix(query, batch, head, q_len), first, BLOCK, HEAD_DIM, WIDTH)
        mean = tl.sum(q.to(tl.float32), 0) / tl.minimum(q_len - first, BLOCK)
        tl.store(query_means + index.to(tl.int64) * WIDTH + dims, mean.to(q.dtype))
    else:
        index -= query_programs
        batch, head, first = _place(index, pooled_heads, k_len)
        k = load_rows(matrix(key, batch, head // group, k_len), first, BLOCK, HEAD_DIM, WIDTH)
        v = load_rows(matrix(value, batch, head // group, k_len), first, BLOCK, VALUE_DIM, WIDTH)
        count = tl.minimum(k_len - first, BLOCK).to(tl.float32)
        if keep is not None:
            keys = first + tl.arange(0, BLOCK)[:, None]
            shown = tl.load(locate(keep, batch, head, keys), keys < k_len, 0) != 0
            k, v = tl.where(shown, k, tl.zeros_like(k)), tl.where(shown, v, tl.zeros_like(v))
            count = tl.sum(shown.to(tl.float32))
        key_mean = tl.sum(k.to(tl.float32), 0) / tl.maximum(count, 1.0)
        value_mean = tl.sum(v.to(tl.float32), 0) / tl.maximum(count, 1.0)
        sound = tl.min(((tl.abs(key_mean) < INFINITY) & (tl.abs(value_mean) < INFINITY)).to(tl.int32)) != 0
        at = index.to(tl.int64) * WIDTH + dims
        tl.store(key_means + at, tl.where(sound, key_mean, 0.0).to(k.dtype))
        tl.store(value_means + at, tl.where(sound, value_mean, 0.0).to(v.dtype))
        tl.store(log_counts + index, tl.where(sound, tl.log(count), float("nan")))
