"""What the 16-bit backward reads after an 8-bit forward.

The forward's output carries its rounding, so a row's score gradients don't quite sum to zero, and dQ would
gain that sum times any offset of the keys. So the backward's keys are centred, and its log-sum-exp moves with
them. They are also rounded as the forward's were, so that the two agree, unless some of its tiles were exact.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.fp8 import constants
from attention_dispatch.kernels.fp8.quantise import (
    Source,
    Sources,
    head_of,
    load_keys,
    round_keys,
    round_queries,
    round_values,
    rows_differ,
    sample,
    seen_of,
    sources_of,
)
from attention_dispatch.kernels.layout import empty_like_rows, padded_width
from attention_dispatch.kernels.online_softmax import INFINITY
from attention_dispatch.kernels.portable.block_info import own_block
from attention_dispatch.kernels.portable.uneven_offsets import is_uneven
from attention_dispatch.kernels.problem import TILE_KEYS, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, load_rows, locate, matrix, store_rows, view

_KEYS = tl.constexpr(TILE_KEYS)
_LEAST_OFFSET = tl.constexpr(constants.LEAST_OFFSET)
_ROWS = 32


class Centred(NamedTuple):
    """`means` is float32 (batch, kv_heads, 2, width): what the keys have lost, and the values' offsets.

    Where rows differ, `uneven` is int32 (batch, kv_heads): 1 where no mean suits all keys, so none was taken.
    """

    problem: Problem
    lse: torch.Tensor
    means: torch.Tensor
    uneven: torch.Tensor | None


def centred(problem: Problem, lse: torch.Tensor, qk: str, repair_tau: float) -> Centred:
    query, width = problem.query, padded_width(problem)
    (batch, heads, q_len, head_dim), (_, kv_heads, k_len, value_dim) = query.shape, problem.value.shape
    rounds = repair_tau < 0 and not rows_differ(problem)
    options = {"WIDTH": width, "ROUND": rounds, "INT8": qk == "int8" or not rounds}
    key, value = problem.key.new_empty(problem.key.shape), problem.value.new_empty(problem.value.shape)
    means = lse.new_empty((batch, kv_heads, 2, width))
    uneven = lse.new_empty((batch, kv_heads), dtype=torch.int32) if rows_differ(problem) else None
    arguments = key, value, means, uneven, sources_of(problem), seen_of(problem)
    options_of_keys = {"K_DIM": head_dim, "V_DIM": value_dim, **options, "num_warps": 4 if width == 64 else 8}
    for tiles, means_only in ((1, True), (-(-k_len // TILE_KEYS), False)):
        launch(
            _centre_keys,
            (2 * batch * kv_heads * tiles,),
            *arguments,
            MEANS_ONLY=means_only,
            maxnreg=255 if means_only or width == 256 else 128,  # Or one program would fill a multiprocessor.
            **options_of_keys,
        )
    new_query, new_lse = empty_like_rows(query, head_dim) if rounds else query, lse.new_empty(lse.shape)
    launch(
        _centre_rows,
        (batch * heads * -(-q_len // _ROWS),),
        *(*map(view, (query, new_query, lse, new_lse, means)), float(problem.scale)),
        *(heads, heads // kv_heads, q_len),
        DIM=head_dim,
        ROWS=_ROWS,
        **options,
    )
    return Centred(problem._replace(query=new_query, key=key, value=value), new_lse, means, uneven)


def add_means(
    grad_query: torch.Tensor, grad_shift: torch.Tensor, lse: torch.Tensor, means: torch.Tensor, scale: float
) -> None:
    """Gives dQ the keys' mean back, times `grad_shift`: what a row's score gradients truly sum to.

    That is not zero with sinks, or where the log-sum-exp has a gradient.
    """
    batch, heads, q_len, head_dim = grad_query.shape
    launch(
        _add_means,
        (batch * heads * -(-q_len // _ROWS),),
        *(view(grad_query), view(grad_shift), view(lse), view(means), float(scale)),
        *(heads, heads // means.shape[1], q_len),
        DIM=head_dim,
        WIDTH=means.shape[3],
        ROWS=_ROWS,
    )


@triton.jit
def _add_means(
    grad_query: View,
    grad_shift: View,
    lse: View,
    means: View,
    scale: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    batch, head, first = own_block(heads, q_len, ROWS, LAST_FIRST=False)
    rows, grads = first + tl.arange(0, ROWS), matrix(grad_query, batch, head, q_len)
    has_keys = tl.load(locate(lse, batch, head, rows), rows < q_len, -INFINITY) != -INFINITY
    shift = tl.load(locate(grad_shift, batch, head, rows), has_keys, 0.0) * scale
    mean = tl.load(locate(means, batch, head // group, 0) + tl.arange(0, WIDTH))
    store_rows(grads, first, load_rows(grads, first, ROWS, DIM, WIDTH) + shift[:, None] * mean[None, :], DIM)


@triton.jit
def _store_tile(
    out: tl.tensor,
    tile: tl.tensor,
    flat_head: tl.tensor,
    keys: tl.tensor,
    k_len: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, tile.shape[1])[None, :]
    at = (flat_head.to(tl.int64) * k_len + keys)[:, None] * DIM + dims
    tl.store(out + at, tile, (keys < k_len)[:, None] & (dims < DIM))


@triton.jit
def _sampled_mean(
    source: Source, samples: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr, ONLY_OFFSETS: tl.constexpr
) -> tl.tensor:
    picked, count = sample(source, samples, DIM, WIDTH)
    mean = tl.sum(picked, 0) / count
    if ONLY_OFFSETS:
        variance = tl.sum(picked * picked, 0) / count - mean * mean
        mean = tl.where(mean * mean > variance * _LEAST_OFFSET * _LEAST_OFFSET, mean, 0.0)
    return mean


@triton.jit
def _centre_keys(
    k_out: tl.tensor,
    v_out: tl.tensor,
    means: tl.tensor,
    uneven: tl.tensor | None,
    sources: Sources,
    seen: View | None,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUND: tl.constexpr,
    INT8: tl.constexpr,
    MEANS_ONLY: tl.constexpr,
) -> None:
    """A first launch finds the means, which would cost each tile's program as much as its own work."""
    key, value, kv_heads, k_len, first, end, samples = sources
    tiles = 1 if MEANS_ONLY else tl.cdiv(k_len, _KEYS)
    tile, flat_head = tl.program_id(0) // 2 % tiles, tl.program_id(0) // 2 // tiles
    batch, head = flat_head // kv_heads, flat_head % kv_heads
    if seen is not None:
        seen = locate(seen, batch, head, 0)
    keys, dims = tile * _KEYS + tl.arange(0, _KEYS), tl.arange(0, WIDTH)
    own_mean = means + (flat_head.to(tl.int64) * 2 + tl.program_id(0) % 2) * WIDTH + dims
    if tl.program_id(0) % 2 == 0:
        source = Source(head_of(key, batch, head), key.row_stride, seen, first, end)
        if MEANS_ONLY:  # Where rows differ, one loud document's noise must not become the others' offset.
            mean = _sampled_mean(source, samples, K_DIM, WIDTH, not ROUND)
            if uneven is not None:
                found = is_uneven(source, mean, K_DIM, WIDTH)
                tl.store(uneven + flat_head, found)
                mean = tl.where(found == 0, mean, 0.0)
            tl.store(own_mean, mean)
        else:
            k, live = load_keys(source, keys, K_DIM, WIDTH)
            k = tl.where(live, k - tl.load(own_mean)[None, :], 0.0)
            if ROUND:
                k8, scale = round_keys(k, INT8)
                k = k8.to(tl.float32) * scale
            _store_tile(k_out, k, flat_head, keys, k_len, K_DIM)
    else:
        source = Source(head_of(value, batch, head), value.row_stride, seen, first, end)
        if MEANS_ONLY:
            tl.store(own_mean, _sampled_mean(source, samples, V_DIM, WIDTH, True))
        else:
            v = load_keys(source, keys, V_DIM, WIDTH)[0]
            if ROUND:
                v8, scale = round_values(v)
                # An offset adds to a channel's rounding error, and nothing to the gradients.
                v = tl.where(tl.load(own_mean)[None, :] != 0, v, v8.to(tl.float32) * scale)
            _store_tile(v_out, v, flat_head, keys, k_len, V_DIM)


@triton.jit
def _centre_rows(
    query: View,
    new_query: View,
    lse: View,
    new_lse: View,
    means: View,
    scale: tl.tensor,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUND: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    batch, head, first = own_block(heads, q_len, ROWS, LAST_FIRST=False)
    rows = first + tl.arange(0, ROWS)
    q = load_rows(matrix(query, batch, head, q_len), first, ROWS, DIM, WIDTH).to(tl.float32)
    row_lse = tl.load(locate(lse, batch, head, rows), rows < q_len)
    mean = tl.load(matrix(means, batch, head // group, 1).start + tl.arange(0, WIDTH))
    tl.store(locate(new_lse, batch, head, rows), row_lse - tl.sum(q * mean[None, :], 1) * scale, rows < q_len)
    if ROUND:
        q8, q_scale = round_queries(q, INT8)
        store_rows(matrix(new_query, batch, head, q_len), first, q8.to(tl.float32) * q_scale[:, None], DIM)
