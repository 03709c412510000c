"""What the 16-bit backward reads after an 8-bit forward.

The forward's output carries its rounding, so a row's score gradients don't quite sum to zero, and dQ would
gain that sum times any offset of the keys. So the backward's keys are centred, and its log-sum-exp moves with
them. They are also rounded as the forward's were, so that the two agree, unless some of its tiles were exact.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.launch import launch
from attention_dispatch.kernels.layout import empty_like_rows, padded_width
from attention_dispatch.kernels.problem import TILE_KEYS, Problem
from attention_dispatch.kernels.quantise import (
    SOURCE_NUMBERS,
    Source,
    load_keys,
    magnitudes,
    round_keys,
    round_queries,
    round_values,
    rows_differ,
    sampled_mean,
    source_arguments,
)
from attention_dispatch.kernels.tiles.visible import visible_keys

_KEYS = tl.constexpr(TILE_KEYS)
_ROWS = 32


class Centred(NamedTuple):
    """`mean` is float32 (batch, kv_heads, head_dim). It was taken off the keys, and its logits off `lse`."""

    problem: Problem
    lse: torch.Tensor
    mean: torch.Tensor


def centred(problem: Problem, lse: torch.Tensor, qk: str, repair_tau: float) -> Centred:
    query, width = problem.query, padded_width(problem)
    (batch, heads, q_len, head_dim), (_, kv_heads, k_len, value_dim) = query.shape, problem.value.shape
    rounds = repair_tau < 0 and not rows_differ(problem)
    options = {"WIDTH": width, "ROUND": rounds, "INT8": qk == "int8" or not rounds}
    key, value = problem.key.new_empty(problem.key.shape), problem.value.new_empty(problem.value.shape)
    mean = lse.new_empty((batch, kv_heads, head_dim))
    launch(
        _centre_keys,
        (2 * batch * kv_heads * -(-k_len // TILE_KEYS),),
        *(key, value, mean, *source_arguments(problem, visible_keys(problem))),
        K_DIM=head_dim,
        V_DIM=value_dim,
        **options,
        num_warps=8 if width == 64 else 16,
        maxnreg=64 if width < 256 else 128,
    )
    new_query, new_lse = empty_like_rows(query, head_dim) if rounds else query, lse.new_empty(lse.shape)
    launch(
        _centre_rows,
        (batch * heads * -(-q_len // _ROWS),),
        *(query, new_query, lse, new_lse, mean, float(problem.scale)),
        *(stride // 8 for x in (query, new_query) for stride in x.stride()[:3]),
        *(heads, heads // kv_heads, q_len),
        DIM=head_dim,
        ROWS=_ROWS,
        **options,
    )
    return Centred(problem._replace(query=new_query, key=key, value=value), new_lse, mean)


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


@triton.jit(do_not_specialize=SOURCE_NUMBERS)
def _centre_keys(
    k_out: tl.tensor,
    v_out: tl.tensor,
    means: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    seen: tl.tensor,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int64,
    seen_batch: tl.int64,
    seen_head: tl.int64,
    kv_heads: tl.int32,
    k_len: tl.int32,
    first: tl.int32,
    end: tl.int32,
    samples: tl.int32,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUND: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    tiles = tl.cdiv(k_len, _KEYS)
    tile, flat_head = tl.program_id(0) // 2 % tiles, tl.program_id(0) // 2 // tiles
    batch, head = flat_head // kv_heads, flat_head % kv_heads
    if seen is not None:
        seen += batch * seen_batch + head * seen_head
    keys, dims = tile * _KEYS + tl.arange(0, _KEYS), tl.arange(0, WIDTH)
    if tl.program_id(0) % 2 == 0:
        source = Source(k_ptr + (batch * k_batch + head * k_head) * 8, k_row, seen, first, end)
        mean = sampled_mean(source, samples, K_DIM, WIDTH)
        k, live = load_keys(source, keys, K_DIM, WIDTH)
        k = tl.where(live, k - mean[None, :], 0.0)
        if ROUND:
            k8, scale = round_keys(k, INT8)
            k = k8.to(tl.float32) * scale
        _store_tile(k_out, k, flat_head, keys, k_len, K_DIM)
        tl.store(means + flat_head.to(tl.int64) * K_DIM + dims, mean, (dims < K_DIM) & (tile == 0))
    else:
        source = Source(v_ptr + (batch * v_batch + head * v_head) * 8, v_row, seen, first, end)
        if ROUND:
            # An offset adds to a channel's rounding error and nothing to the gradients, which it would drown.
            offset = sampled_mean(source, samples, V_DIM, WIDTH)[None, :] != 0
        v = load_keys(source, keys, V_DIM, WIDTH)[0]
        if ROUND:
            v8, scale = round_values(v, tl.max(magnitudes(v)))
            v = tl.where(offset, v, v8.to(tl.float32) * scale)
        _store_tile(v_out, v, flat_head, keys, k_len, V_DIM)


@triton.jit(
    do_not_specialize=["heads", "group", "q_len"]
    + [f"{x}_{dim}" for x in ("q", "out") for dim in ("batch", "head", "row")],
    do_not_specialize_on_alignment=["lse"],
)
def _centre_rows(
    q_ptr: tl.tensor,
    q_out: tl.tensor,
    lse: tl.tensor,
    lse_out: tl.tensor,
    means: tl.tensor,
    scale: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int64,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_row: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    q_len: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROUND: tl.constexpr,
    INT8: tl.constexpr,
) -> None:
    blocks = tl.cdiv(q_len, ROWS)
    flat_head = (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    rows, dims = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inside = (rows < q_len)[:, None] & (dims < DIM)
    at = q_ptr + (batch * q_batch + head * q_head + rows[:, None] * q_row) * 8 + dims
    q = tl.load(at, inside, 0.0).to(tl.float32)
    mean = tl.load(means + (tl.program_id(0) // blocks // group).to(tl.int64) * DIM + dims, dims < DIM, 0.0)
    row_lse = tl.load(lse + flat_head * q_len + rows, rows < q_len)
    tl.store(lse_out + flat_head * q_len + rows, row_lse - tl.sum(q * mean, 1) * scale, rows < q_len)
    if ROUND:
        q8, q_scale = round_queries(q, INT8)
        at = q_out + (batch * out_batch + head * out_head + rows[:, None] * out_row) * 8 + dims
        tl.store(at, q8.to(tl.float32) * q_scale[:, None], inside)
