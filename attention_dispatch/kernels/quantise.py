"""Rounds keys and values to 8 bits in one pass, with one scale for each tile of keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels import eight_bit
from attention_dispatch.kernels.launch import launch
from attention_dispatch.kernels.layout import empty_like_rows, padded_width
from attention_dispatch.kernels.problem import TILE_KEYS, Problem
from attention_dispatch.kernels.tiles.visible import visible_keys

_KEYS = tl.constexpr(TILE_KEYS)
_SAMPLES = tl.constexpr(eight_bit.MEAN_SAMPLES)
_TINY = tl.constexpr(eight_bit.TINY)
_ROUNDER = tl.constexpr(eight_bit.ROUNDER)
_READ_ONCE = tl.constexpr("evict_first")  # So that the 8-bit forms stay in L2 instead.
_INT8_MAX = tl.constexpr(eight_bit.INT8_MAX)
_FP8_MAX = tl.constexpr(eight_bit.FP8_MAX)


class Quantised(NamedTuple):
    """Keys and values in 8 bits; `width` is the head size padded to 64, 128 or 256. Hidden keys are zero.

    `keys` is (batch, kv_heads, tiles * TILE_KEYS, width), with `mean` taken off.
    `values` is (batch, kv_heads, tiles * width, TILE_KEYS): each tile transposed. With `interleave`, keys are
    reordered within 16, so that Hopper's score accumulator is already the next product's operand.
    `stats` is float32 (batch, kv_heads, width + 2 * tiles): the key mean, then each tile's two scales.
    """

    keys: torch.Tensor
    values: torch.Tensor
    stats: torch.Tensor


@triton.jit
def scale_for(top: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """The scale that maps `top` to `LIMIT`. Zeros take an ordinary one, so that ratios stay finite."""
    return tl.where(top == 0, 1.0, tl.maximum(top, _TINY)) * (1 / LIMIT)


@triton.jit
def to_8_bits(x: tl.tensor, INT8: tl.constexpr) -> tl.tensor:
    return (x + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8) if INT8 else x.to(tl.float8e4nv)


@triton.jit
def _load_keys(
    base: tl.tensor,
    stride: tl.tensor,
    keys: tl.tensor,
    dims: tl.tensor,
    DIM: tl.constexpr,
    seen: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    EVICTION: tl.constexpr,
) -> tl.tuple:
    live = (keys >= first) & (keys < end)
    if seen is not None:
        live &= tl.load(seen + keys, mask=live, other=0) != 0
    at = base + (keys.to(tl.int64) * stride * 8)[:, None] + dims[None, :]
    return tl.load(at, mask=live[:, None] & (dims < DIM)[None, :], other=0.0, eviction_policy=EVICTION), live


@triton.jit(
    do_not_specialize=["kv_heads", "k_len", "first", "end", "seen_batch", "seen_head", "samples"]
    + [f"{x}_{dim}" for x in "kv" for dim in ("batch", "head", "row")]
)
def _quantise(
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    k_out: tl.tensor,
    v_out: tl.tensor,
    stats: tl.tensor,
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
    INT8: tl.constexpr,
    INTERLEAVE: tl.constexpr,
    RESTORE: tl.constexpr,
) -> None:
    """Strides count 8 elements, so that loads are 16 bytes wide with no recompile for a new length."""
    if INTERLEAVE:  # Hopper's attention kernel may set itself up while the last tiles are rounded.
        tl.extra.cuda.gdc_launch_dependents()
    tiles = tl.cdiv(k_len, _KEYS)
    tile, flat_head = tl.program_id(0) // 2 % tiles, tl.program_id(0) // 2 // tiles
    batch, head = flat_head // kv_heads, flat_head % kv_heads
    if seen is not None:
        seen += batch * seen_batch + head * seen_head
    stats += flat_head.to(tl.int64) * (WIDTH + 2 * tiles)
    within, dims = tl.arange(0, _KEYS), tl.arange(0, WIDTH)
    keys = tile * _KEYS + within
    packed_at = (flat_head.to(tl.int64) * tiles + tile) * (_KEYS * WIDTH)
    if tl.program_id(0) % 2 == 0:
        k_ptr += (batch * k_batch + head * k_head) * 8
        # Softmax ignores a vector taken off every key, so a sampled mean does, and saves a whole pass.
        picks = tl.arange(0, _SAMPLES)
        picks = tl.where(picks < samples, first + picks * (end - first).to(tl.int64) // _SAMPLES, -1)
        sample, picked = _load_keys(k_ptr, k_row, picks, dims, K_DIM, seen, first, end, "")
        k, live = _load_keys(k_ptr, k_row, keys, dims, K_DIM, seen, first, end, _READ_ONCE)
        mean = tl.sum(sample.to(tl.float32), 0) / tl.maximum(tl.sum(picked.to(tl.float32)), 1.0)
        centred = tl.where(live[:, None], k.to(tl.float32) - mean[None, :], 0.0)
        scale = scale_for(tl.max(tl.abs(centred)), _INT8_MAX if INT8 else _FP8_MAX)
        k8 = to_8_bits(centred * (1 / scale), INT8)
        if RESTORE:
            at = (flat_head.to(tl.int64) * k_len + keys)[:, None] * K_DIM + dims[None, :]
            inside = (keys < k_len)[:, None] & (dims < K_DIM)[None, :]
            tl.store(k_out + at, k8.to(tl.float32) * scale + mean[None, :], mask=inside)
        else:
            tl.store(k_out + packed_at + within[:, None] * WIDTH + dims[None, :], k8)
            tl.store(stats + WIDTH + 2 * tile, scale)
            if tile == 0:
                tl.store(stats + dims, mean)
    else:
        v_ptr += (batch * v_batch + head * v_head) * 8
        if INTERLEAVE:
            keys = (keys & ~15) | ((keys & 2) << 2) | ((keys & 12) >> 1) | (keys & 1)
        v = _load_keys(v_ptr, v_row, keys, dims, V_DIM, seen, first, end, _READ_ONCE)[0].to(tl.float32)
        scale = scale_for(tl.max(tl.abs(v)), _FP8_MAX)
        v8 = to_8_bits(v * (1 / scale), False)
        if RESTORE:
            at = (flat_head.to(tl.int64) * k_len + keys)[:, None] * V_DIM + dims[None, :]
            inside = (keys < k_len)[:, None] & (dims < V_DIM)[None, :]
            tl.store(v_out + at, v8.to(tl.float32) * scale, mask=inside)
        else:
            tl.store(v_out + packed_at + dims[None, :] * _KEYS + within[:, None], v8)
            tl.store(stats + WIDTH + 2 * tile + 1, scale)


def _run(
    problem: Problem, qk: str, outputs: tuple[torch.Tensor, ...], interleave: bool, restore: bool
) -> None:
    key, value = problem.key, problem.value
    batch, kv_heads, k_len, k_dim = key.shape
    seen = None if problem.tiles is None else visible_keys(problem)
    seen_strides = (0, 0) if seen is None else (seen.stride(i) * (seen.shape[i] > 1) for i in (0, 1))
    k_batch, k_head, k_row, _ = key.stride()
    v_batch, v_head, v_row, _ = value.stride()
    launch(
        _quantise,
        (2 * batch * kv_heads * -(-k_len // TILE_KEYS),),
        key,
        value,
        *outputs,
        seen,
        *(k_batch // 8, k_head // 8, k_row // 8, v_batch // 8, v_head // 8, v_row // 8),
        *seen_strides,
        kv_heads,
        k_len,
        *eight_bit.keys_in_band(problem.band, problem.query.shape[2], k_len),
        eight_bit.MEAN_SAMPLES if problem.softcap is None else 0,  # A soft cap does see a shift of the keys.
        K_DIM=k_dim,
        V_DIM=value.shape[3],
        WIDTH=padded_width(problem),
        INT8=qk == "int8",
        INTERLEAVE=interleave,
        RESTORE=restore,
        num_warps=4 if padded_width(problem) == 64 else 8,
    )


def quantise(problem: Problem, qk: str, *, interleave: bool) -> Quantised:
    key = problem.key
    batch, kv_heads, k_len, _ = key.shape
    tiles, width = -(-k_len // TILE_KEYS), padded_width(problem)
    quantised = Quantised(
        key.new_empty((batch, kv_heads, tiles * TILE_KEYS, width), dtype=eight_bit.DTYPES[qk]),
        key.new_empty((batch, kv_heads, tiles * width, TILE_KEYS), dtype=torch.float8_e4m3fn),
        key.new_empty((batch, kv_heads, width + 2 * tiles), dtype=torch.float32),
    )
    _run(problem, qk, quantised, interleave, restore=False)
    return quantised


@triton.jit(
    do_not_specialize=["heads", "q_len"]
    + [f"{x}_{dim}" for x in ("q", "out") for dim in ("batch", "head", "row")]
)
def _round_queries(
    q_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int64,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_row: tl.int64,
    heads: tl.int32,
    q_len: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    INT8: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    blocks = tl.cdiv(q_len, ROWS)
    batch, head = tl.program_id(0) // blocks // heads, tl.program_id(0) // blocks % heads
    rows, dims = (
        (tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS))[:, None],
        tl.arange(0, WIDTH)[None, :],
    )
    inside = (rows < q_len) & (dims < DIM)
    q = tl.load(q_ptr + (batch * q_batch + head * q_head + rows * q_row) * 8 + dims, inside, 0.0).to(
        tl.float32
    )
    scale = scale_for(tl.max(tl.abs(q), 1), _INT8_MAX if INT8 else _FP8_MAX)[:, None]
    q = to_8_bits(q * (1 / scale), INT8).to(tl.float32) * scale
    tl.store(out_ptr + (batch * out_batch + head * out_head + rows * out_row) * 8 + dims, q, inside)


def rounded(problem: Problem, qk: str) -> Problem:
    """The problem with its inputs as the 8-bit forward saw them, for a backward that agrees with it."""
    query = problem.query
    batch, heads, q_len, head_dim = query.shape
    new_query = empty_like_rows(query, head_dim)
    key, value = problem.key.new_empty(problem.key.shape), problem.value.new_empty(problem.value.shape)
    _run(problem, qk, (key, value, key), interleave=False, restore=True)
    rows = 32
    launch(
        _round_queries,
        (batch * heads * -(-q_len // rows),),
        query,
        new_query,
        *(stride // 8 for x in (query, new_query) for stride in x.stride()[:3]),
        heads,
        q_len,
        DIM=head_dim,
        WIDTH=padded_width(problem),
        INT8=qk == "int8",
        ROWS=rows,
    )
    return problem._replace(query=new_query, key=key, value=value)
