"""Rounds keys and values to 8 bits in one pass, with one scale for each tile of keys."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.fp8 import constants
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.problem import TILE_KEYS, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.signature import Int32
from attention_dispatch.kernels.tiles.visible import visible_keys
from attention_dispatch.kernels.views import Rows, View, locate, rows_of, view

_KEYS = tl.constexpr(TILE_KEYS)
_SAMPLES = tl.constexpr(constants.MEAN_SAMPLES)
_TINY = tl.constexpr(constants.TINY)
_ROUNDER = tl.constexpr(constants.ROUNDER)
_READ_ONCE = tl.constexpr("evict_first")  # So that the 8-bit forms stay in L2 instead.
_INT8_MAX = tl.constexpr(constants.INT8_MAX)
_FP8_MAX = tl.constexpr(constants.FP8_MAX)


class Quantised(NamedTuple):
    """Keys and values in 8 bits; `width` is the head size padded to 64, 128 or 256. Hidden keys are zero.

    `keys` is (batch, kv_heads, tiles * TILE_KEYS, width), with `mean` taken off.
    `values` is (batch, kv_heads, tiles * width, TILE_KEYS): each tile transposed. With `interleave`, keys are
    reordered within 16, so that Hopper's score accumulator is already the next product's operand.
    `stats` is float32 (batch, kv_heads, width + 2 * tiles): the key mean, then each tile's two scales. A tile
    that holds NaN or infinity has a scale of NaN.

    Where `rows_differ`, no key counts as hidden, and the mean in `stats` is zero. Instead there are
    `tile_means`, (batch, kv_heads, tiles, width) in the keys' dtype. A tile whose values' scale is NaN then
    has `values` of zero, and an entry in `spoilt`, float32 (batch, kv_heads, tiles * TILE_KEYS): NaN for each
    value that is not finite, and else 0.
    """

    keys: torch.Tensor
    values: torch.Tensor
    stats: torch.Tensor
    tile_means: torch.Tensor | None
    spoilt: torch.Tensor | None


class Source(NamedTuple):
    """One head of keys or values. Those from `first` to `end` may be `seen`. The stride counts eights."""

    start: Any
    stride: Any
    seen: Any
    first: Any
    end: Any


def rows_differ(problem: Problem) -> bool:
    shape = None if problem.tiles is None else problem.tiles.states.shape
    sizes = problem.query.shape[2], problem.key.shape[1]
    return constants.rows_differ(problem.band, shape, problem.bias is not None, *sizes)


@triton.jit
def larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def largest_in_rows(x: tl.tensor) -> tl.tensor:
    return tl.reduce(tl.abs(x), 1, larger_or_nan)


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    return tl.reduce(tl.abs(x), None, larger_or_nan)


@triton.jit
def scale_for(amax: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """The scale that maps `amax` to `LIMIT`. Zeros take an ordinary one, so that ratios stay finite.

    It is NaN if `amax` is not finite, since an integer can't carry that.
    """
    return tl.where(amax == 0, 1.0, tl.maximum(amax, _TINY)) * (1 / LIMIT) + (amax - amax)


@triton.jit
def _to_8_bits(x: tl.tensor, INT8: tl.constexpr) -> tl.tensor:
    return (x + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8) if INT8 else x.to(tl.float8e4nv)


@triton.jit
def round_queries(q: tl.tensor, INT8: tl.constexpr) -> tl.tuple:
    """Codes, and a scale for each row."""
    scale = scale_for(largest_in_rows(q), _INT8_MAX if INT8 else _FP8_MAX)
    return _to_8_bits(q * (1 / scale)[:, None], INT8), scale


@triton.jit
def round_keys(k: tl.tensor, INT8: tl.constexpr) -> tl.tuple:
    scale = scale_for(largest(k), _INT8_MAX if INT8 else _FP8_MAX)
    return _to_8_bits(k * (1 / scale), INT8), scale


@triton.jit
def round_values(v: tl.tensor) -> tl.tuple:
    """The scale is a power of two, so that sums pass from one tile's to the next's with no rounding."""
    amax = largest(v)
    bits = scale_for(amax, _FP8_MAX).to(tl.int32, bitcast=True)
    scale = (bits + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True) + (amax - amax)
    return _to_8_bits(v * (1 / scale), False), scale


@triton.jit
def load_keys(
    source: Source,
    keys: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr = _READ_ONCE,
) -> tl.tuple:
    """These keys or values in float32, with zeros for the hidden ones, and which are not hidden."""
    live, dims = (keys >= source.first) & (keys < source.end), tl.arange(0, WIDTH)[None, :]
    if source.seen is not None:
        live &= tl.load(source.seen + keys, mask=live, other=0) != 0
    at = source.start + (keys.to(tl.int64) * source.stride * 8)[:, None] + dims
    block = tl.load(at, mask=live[:, None] & (dims < DIM), other=0.0, eviction_policy=EVICTION)
    return block.to(tl.float32), live[:, None]


@triton.jit
def sample(source: Source, samples: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Evenly spaced keys, and their count. Softmax ignores any shift of all keys, so their mean will do."""
    picks, span = tl.arange(0, _SAMPLES), (source.end - source.first).to(tl.int64)
    keys = tl.where(picks < samples, source.first + picks * span // _SAMPLES, -1)
    block, picked = load_keys(source, keys, DIM, WIDTH, "")
    return block, tl.maximum(tl.sum(picked.to(tl.float32)), 1.0)


class Sources(NamedTuple):
    """Keys and values of every head. No query sees those before `first`, or from `end` on."""

    key: Rows
    value: Rows
    kv_heads: Int32
    k_len: Int32
    first: Int32
    end: Int32
    samples: Int32


def sources_of(problem: Problem) -> Sources:
    _, kv_heads, k_len, _ = problem.key.shape
    span = constants.keys_in_band(problem.band, problem.query.shape[2], k_len)
    samples = (
        constants.MEAN_SAMPLES if problem.softcap is None else 0
    )  # A soft cap does see a shift of the keys.
    return Sources(rows_of(problem.key), rows_of(problem.value), kv_heads, k_len, *span, samples)


def seen_of(problem: Problem) -> View | None:
    seen = visible_keys(problem)
    return None if seen is None else view(seen)


@triton.jit
def head_of(rows: Rows, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return rows.start + (batch * rows.batch_stride + head * rows.head_stride) * 8


@triton.jit
def _quantise(
    k_out: tl.tensor,
    v_out: tl.tensor,
    stats: tl.tensor,
    tile_means: tl.tensor,
    spoilt: tl.tensor,
    key_means: tl.tensor,
    value_means: tl.tensor,
    log_counts: tl.tensor,
    sources: Sources,
    seen: View | None,
    K_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    INTERLEAVE: tl.constexpr,
) -> None:
    if INTERLEAVE:  # Hopper's attention kernel may set itself up while the last tiles are rounded.
        tl.extra.cuda.gdc_launch_dependents()
    key, value, kv_heads, k_len, first, end, samples = sources
    tiles = tl.cdiv(k_len, _KEYS)
    tile, flat_head = tl.program_id(0) // 2 % tiles, tl.program_id(0) // 2 // tiles
    batch, head = flat_head // kv_heads, flat_head % kv_heads
    if seen is not None:
        seen = locate(seen, batch, head, 0)
    stats += flat_head.to(tl.int64) * (WIDTH + 2 * tiles)
    within, dims = tl.arange(0, _KEYS), tl.arange(0, WIDTH)
    flat_tile = flat_head.to(tl.int64) * tiles + tile
    if tile_means is not None:
        first, end = 0, k_len
    if tl.program_id(0) % 2 == 0:
        source = Source(head_of(key, batch, head), key.row_stride, seen, first, end)
        if tile_means is None:
            picked, count = sample(source, samples, K_DIM, WIDTH)
        k, live = load_keys(source, tile * _KEYS + within, K_DIM, WIDTH)
        own_mean = tl.sum(k, 0) / tl.minimum(k_len - tile * _KEYS, _KEYS)
        if key_means is not None:
            tl.store(key_means + flat_tile * WIDTH + dims, own_mean)
        if tile_means is None:
            mean = tl.sum(picked, 0) / count
        else:
            mean = tl.where(samples > 0, own_mean, 0.0).to(tile_means.dtype.element_ty)
            tl.store(tile_means + flat_tile * WIDTH + dims, mean)
        k8, scale = round_keys(tl.where(live, k - mean[None, :], 0.0), k_out.dtype.element_ty == tl.int8)
        tl.store(k_out + flat_tile * (_KEYS * WIDTH) + within[:, None] * WIDTH + dims[None, :], k8)
        tl.store(stats + WIDTH + 2 * tile, scale)
        if tile == 0:
            tl.store(stats + dims, mean if tile_means is None else 0.0)
    else:
        source = Source(head_of(value, batch, head), value.row_stride, seen, first, end)
        keys = within
        if INTERLEAVE:
            keys = (keys & ~15) | ((keys & 2) << 2) | ((keys & 12) >> 1) | (keys & 1)
        v = load_keys(source, tile * _KEYS + keys, V_DIM, WIDTH)[0]
        if value_means is not None:
            count = tl.minimum(k_len - tile * _KEYS, _KEYS).to(tl.float32)
            value_mean = tl.sum(v, 0) / count
            unsound = tl.sum(value_mean - value_mean)
            tl.store(value_means + flat_tile * WIDTH + dims, tl.where(unsound == 0, value_mean, 0.0))
            tl.store(log_counts + flat_tile, tl.log(count) + unsound)
        v8, scale = round_values(v)
        at = v_out + flat_tile * (_KEYS * WIDTH) + dims[None, :] * _KEYS + within[:, None]
        if spoilt is None or scale == scale:
            tl.store(at, v8)
        else:
            tl.store(at.to(tl.pointer_type(tl.int8)), 0)
            # Loaded again, or `v` would keep its registers.
            again = load_keys(source, tile * _KEYS + within, V_DIM, WIDTH)[0]
            tl.store(spoilt + flat_tile * _KEYS + within, tl.sum(again * 0, 1))
        tl.store(stats + WIDTH + 2 * tile + 1, scale)


def quantise(
    problem: Problem, qk: str, *, interleave: bool, pooled: tuple[torch.Tensor, ...] | None = None
) -> Quantised:
    """`pooled` receives the `key`, `value` and `log_counts` of sparse attention's `Means`."""
    key, by_tile = problem.key, rows_differ(problem)
    batch, kv_heads, k_len, k_dim = key.shape
    tiles, width = -(-k_len // TILE_KEYS), padded_width(problem)
    quantised = Quantised(
        key.new_empty((batch, kv_heads, tiles * TILE_KEYS, width), dtype=constants.DTYPES[qk]),
        key.new_empty((batch, kv_heads, tiles * width, TILE_KEYS), dtype=torch.float8_e4m3fn),
        key.new_empty((batch, kv_heads, width + 2 * tiles), dtype=torch.float32),
        key.new_empty((batch, kv_heads, tiles, width)) if by_tile else None,
        key.new_empty((batch, kv_heads, tiles * TILE_KEYS), dtype=torch.float32) if by_tile else None,
    )
    launch(
        _quantise,
        (2 * batch * kv_heads * tiles,),
        *quantised,
        *(pooled or (None, None, None)),
        sources_of(problem),
        None if by_tile else seen_of(problem),
        K_DIM=k_dim,
        V_DIM=problem.value.shape[3],
        WIDTH=width,
        INTERLEAVE=interleave,
        num_warps=4 if width == 64 else 8,
        maxnreg=128 if pooled else None,  # Or only one program fits a multiprocessor.
    )
    return quantised
