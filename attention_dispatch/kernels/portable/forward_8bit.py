"""The 8-bit forward for sm89 and later: INT8 or FP8 scores, FP8 values. `emulated.py` is its plain twin."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels import eight_bit, repair
from attention_dispatch.kernels.launch import launch
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.portable import forward as exact
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.portable.call import INFINITY, LOG2_E, Call, call_of, config_of, sizes_of
from attention_dispatch.kernels.portable.dropout import kept, salts_of
from attention_dispatch.kernels.portable.scores import scores_of
from attention_dispatch.kernels.portable.softmax import begin, finish, finite
from attention_dispatch.kernels.portable.tiling import blocks_in
from attention_dispatch.kernels.portable.views import View, load_rows, locate, matrix, view, zeros
from attention_dispatch.kernels.portable.walk import (
    TILE_KEYS,
    TILE_ROWS,
    Lists,
    key_lists,
    key_stop,
    own_block,
    place_of,
    walk_keys,
)
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.quantise import quantise, scale_for, to_8_bits

INT8_MAX = tl.constexpr(eight_bit.INT8_MAX)
FP8_MAX = tl.constexpr(eight_bit.FP8_MAX)
TOP_CODE = tl.constexpr(eight_bit.TOP_CODE)
TOP_VALUE = tl.constexpr(eight_bit.TOP_VALUE)
ANCHOR_SLACK = tl.constexpr(eight_bit.ANCHOR_SLACK)
CODE_OF_ONE = tl.constexpr(0x38)
ROUNDER = tl.constexpr(1.5 * 2**23)  # Added to a float32, it leaves the nearest integer in the low bits.
NEGLIGIBLE = tl.constexpr(1e-30)

# A tile's sum and the running sum both live in registers, so wider values are shared between programs.
MAX_COLUMNS = 128


def serves(problem: Problem) -> bool:
    return tiling.covers(problem) and problem.query.dtype != torch.float32


def forward(
    problem: Problem, want_lse: bool, qk: str, repair_tau: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return repair.forward(attend, exact.forward, problem, want_lse, qk, repair_tau)


def attend(
    problem: Problem, want_lse: bool, qk: str, tau: float, repairs: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """With `repairs`, a tile that holds a probability of `tau` is left out, and its state stored there."""
    query, value_dim = problem.query, problem.value.shape[3]
    batch, heads, q_len, _ = query.shape
    quantised = quantise(problem, qk, interleave=False)
    width = quantised.keys.shape[3]
    columns = min(width, MAX_COLUMNS)
    out = empty_like_rows(query, value_dim)
    lse = query.new_empty(batch, heads, q_len, dtype=torch.float32)
    tiles = tiling.choose_8bit(problem)
    launch(
        _forward_8bit,
        (batch * heads * blocks_in(q_len, tiles.rows), blocks_in(value_dim, columns)),
        *map(view, (query, *quantised, out, lse)),
        problem.sinks,
        None if repairs is None else view(repairs),
        float(tau),
        call_of(problem),
        key_lists(problem, tiles),
        CONFIG=config_of(problem, tiles),
        WIDTH=width,
        COLUMNS=columns,
        **tiles.options,
    )
    return out, lse if want_lse else None


@triton.jit
def _encode(scores: tl.tensor, unit: tl.tensor, top: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """FP8 codes of the weights, the score in base 2 that TOP_CODE stands for, and each row's new top.

    A score times its row's `unit` is in base 2.
    """
    tile_top = tl.max(scores, 1)
    top = tl.maximum(top, tile_top * unit)
    floor = top - ANCHOR_SLACK
    gaps = scores - finite(tl.maximum(tile_top, floor / unit))[:, None]
    codes = tl.maximum(gaps * (8 * unit)[:, None] + (ROUNDER + TOP_CODE), ROUNDER)
    return codes.to(tl.int32, bitcast=True).to(tl.int8), tl.maximum(tile_top * unit, floor), top


@triton.jit
def _row_sums(codes: tl.tensor) -> tl.tensor:
    """A product with ones adds the decoded weights on the tensor cores, far faster than decoding them."""
    ones = tl.full((TILE_KEYS, 16), CODE_OF_ONE, tl.int8).to(tl.float8e4nv, bitcast=True)
    return tl.max(tl.dot(codes.to(tl.float8e4nv, bitcast=True), ones), 1)


@triton.jit
def _forward_8bit(
    query: View,
    key: View,
    value: View,
    stats: View,
    out: View,
    lse: View,
    sinks: tl.tensor | None,
    repairs: View | None,
    tau: tl.tensor,
    call: Call,
    lists: Lists | None,
    CONFIG: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    INT8: tl.constexpr = key.start.dtype.element_ty == tl.int8
    sizes = sizes_of(call)
    batch, head, first_row = own_block(sizes.heads, sizes.q_len, TILE_ROWS, LAST_FIRST=True)
    first_column = tl.program_id(1) * COLUMNS
    rows = first_row + tl.arange(0, TILE_ROWS)
    k_tiles = tl.cdiv(sizes.k_len, TILE_KEYS)
    keys = matrix(key, batch, head // sizes.group, k_tiles * TILE_KEYS)
    values = matrix(value, batch, head // sizes.group, k_tiles * WIDTH)
    key_mean = locate(stats, batch, head // sizes.group, 0)
    tile_scales = key_mean + WIDTH

    q = load_rows(matrix(query, batch, head, sizes.q_len), first_row, TILE_ROWS, CONFIG.head_dim, WIDTH)
    q = q.to(tl.float32)
    q_scale = scale_for(tl.max(tl.abs(q), 1), INT8_MAX if INT8 else FP8_MAX)
    q8 = to_8_bits(q * (1 / q_scale)[:, None], INT8)
    if repairs is None:  # Otherwise the sums must merge with the exact kernel's, which sees the true query.
        q = q8.to(tl.float32) * q_scale[:, None]
    mean_score = tl.sum(q * tl.load(key_mean + tl.arange(0, WIDTH))[None, :], 1) * (call.scale * LOG2_E)

    salts = salts_of(call.dropout, batch, head)
    top, total = begin(TILE_ROWS)
    total_with_repairs = total
    mixed = zeros(TILE_ROWS, COLUMNS)
    walk = walk_keys(lists, sizes, batch, head, first_row, CONFIG)
    stop = key_stop(walk, 0, CONFIG)
    for step in range(walk.steps):
        tile = stop.first // TILE_KEYS
        k8 = load_rows(keys, stop.first, TILE_KEYS, WIDTH, WIDTH)
        v8 = load_rows(values, tile * WIDTH + first_column, COLUMNS, TILE_KEYS, TILE_KEYS)
        k_scale, v_scale = tl.load(tile_scales + 2 * tile), tl.load(tile_scales + 2 * tile + 1)
        place = place_of(batch, head, first_row, stop.first, stop, CONFIG)
        products = tl.dot(q8, tl.trans(k8), out_dtype=tl.int32 if INT8 else tl.float32).to(tl.float32)
        if CONFIG.late_scale:
            unit = tl.maximum(q_scale * k_scale * (call.scale * LOG2_E), NEGLIGIBLE)
        else:
            products *= (q_scale * k_scale)[:, None]
            unit = tl.full((TILE_ROWS,), 1.0, tl.float32)
        scores, _ = scores_of(products, call, sizes, place, CONFIG)
        codes, anchor, new_top = _encode(scores, unit, top)
        shrink, peak = tl.exp2(top - finite(new_top)), tl.exp2(anchor - finite(new_top))
        top = new_top
        gain, code_sums = peak * (1 / TOP_VALUE), _row_sums(codes)
        if repairs is not None:
            total_with_repairs = total_with_repairs * shrink + code_sums * gain
            votes = (peak >= tau * total_with_repairs) & (code_sums > 0) & (rows < sizes.q_len)
            repaired = tl.max(votes.to(tl.int32)) != 0
            tl.store(locate(repairs, batch, head, first_row // TILE_ROWS) + tile, stop.top_state, repaired)
            gain = tl.where(repaired, 0.0, gain)
        if call.dropout is not None:
            codes = tl.where(kept(call.dropout, salts, first_row, stop.first, CONFIG), codes, 0)
        # 8-bit tensor cores truncate as they add, so each tile is summed alone, and added in float32.
        part = tl.dot(codes.to(tl.float8e4nv, bitcast=True), tl.trans(v8))
        mixed = mixed * shrink[:, None] + part * (gain * v_scale)[:, None]
        total = total * shrink + code_sums * gain
        stop = key_stop(walk, step + 1, CONFIG)

    empty = total < NEGLIGIBLE  # As when repairs took all of a row's weight, but left its top.
    top, total = tl.where(empty, -INFINITY, top + mean_score), tl.where(empty, 0.0, total)
    normaliser, row_lse = finish(top, total, sinks, head)
    if call.dropout is not None:
        normaliser *= call.dropout.gain
    outs = matrix(out, batch, head, sizes.q_len)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (rows[:, None] < sizes.q_len) & (columns < CONFIG.value_dim)
    tl.store(outs.start + rows[:, None] * outs.row_stride + columns, mixed * normaliser[:, None], inside)
    tl.store(locate(lse, batch, head, rows), row_lse, rows < sizes.q_len)
