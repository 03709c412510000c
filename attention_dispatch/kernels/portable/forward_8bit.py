"""The 8-bit forward for sm89 and later: INT8 or FP8 scores, FP8 values. `emulated.py` is its plain twin."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.fp8 import constants, repair
from attention_dispatch.kernels.fp8.quantise import quantise, round_queries
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.online_softmax import FLOAT32_MIN, INFINITY
from attention_dispatch.kernels.portable import forward as exact
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.portable.arguments import Scoring, Sizes, config_of, scoring_of
from attention_dispatch.kernels.portable.block_info import (
    TILE_KEYS,
    TILE_ROWS,
    Walk,
    key_lists,
    key_stop,
    own_block,
    partial_and_whole_lists,
    place_of,
    walk_keys,
)
from attention_dispatch.kernels.portable.dropout import drop, kept, salts_of
from attention_dispatch.kernels.portable.scores import scores_of, unit_of
from attention_dispatch.kernels.portable.softmax import advance, begin, finish
from attention_dispatch.kernels.portable.tiling import blocks_in
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, load_rows, locate, matrix, view, zeros

TOP_CODE = tl.constexpr(constants.TOP_CODE)
TOP_VALUE = tl.constexpr(constants.TOP_VALUE)
ANCHOR_SLACK = tl.constexpr(constants.ANCHOR_SLACK)
CODES_PER_NAT = tl.constexpr(constants.CODES_PER_NAT)
CODE_OF_ONE = tl.constexpr(0x38)
ROUNDER = tl.constexpr(1.5 * 2**23)  # Added to a float32, it leaves the nearest integer in the low bits.
NEGLIGIBLE = tl.constexpr(1e-30)

# A tile's sum and the running sum both live in registers, so wider values are shared between programs.
MAX_COLUMNS = 128
PARTIAL_KEYS = 32  # A step of the 16-bit tiles, which must fit in the same shared memory.


def decline(problem: Problem) -> str | None:
    return "it has no float32" if problem.query.dtype == torch.float32 else tiling.decline(problem)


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
    lse = query.new_empty((batch, heads, q_len), dtype=torch.float32)
    tiles = tiling.choose_8bit(problem)
    launch(
        _forward_8bit,
        (batch * heads * blocks_in(q_len, tiles.rows), blocks_in(value_dim, columns)),
        *(None if x is None else view(x) for x in (query, problem.key, problem.value, *quantised, out, lse)),
        problem.sinks,
        None if repairs is None else view(repairs),
        float(tau),
        scoring_of(problem),
        key_lists(problem, tiles) if quantised.tile_means is None else partial_and_whole_lists(problem),
        CONFIG=config_of(problem, tiles),
        PARTIAL_CONFIG=config_of(problem, tiles._replace(keys=PARTIAL_KEYS)),
        WIDTH=width,
        COLUMNS=columns,
        **tiles.options,
    )
    return out, lse if want_lse else None


@triton.jit
def _encode(scores: tl.tensor, unit: tl.tensor, offset: tl.tensor, row_max: tl.tensor) -> tl.tuple:
    """FP8 codes of the weights, the logit that TOP_CODE stands for, and each row's new maximum.

    A logit is a score times its row's `unit`, plus `offset`. A row's NaN becomes a maximum of infinity.
    """
    maxima = tl.max(scores, 1)
    hidden = maxima == -INFINITY
    maxima = tl.where(hidden, 0.0, maxima)
    tile_max = maxima * unit + offset
    tile_max = tl.where(hidden, -INFINITY, tl.where(tile_max == tile_max, tile_max, INFINITY))
    row_max = tl.maximum(row_max, tile_max)
    anchor = tl.maximum(tile_max, row_max - ANCHOR_SLACK)
    start = (tile_max - anchor) * CODES_PER_NAT + (ROUNDER + TOP_CODE)
    codes = tl.maximum((scores - maxima[:, None]) * (unit * CODES_PER_NAT)[:, None] + start[:, None], ROUNDER)
    return codes.to(tl.int32, bitcast=True).to(tl.int8), anchor, row_max


@triton.jit
def _attend_partial(
    q: tl.tensor,
    sources: tl.tuple,
    walk: Walk,
    where: tl.tuple,
    scoring: Scoring,
    sizes: Sizes,
    salts: tl.tuple,
    CONFIG: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """The tiles that these rows see in part, in 16 bits: the rows' maxima, sums and weighted values."""
    key, value, spoilt, tile_scales = sources
    batch, head, first_row, first_column = where
    keys = matrix(key, batch, head // sizes.group, sizes.k_len)
    values = matrix(value, batch, head // sizes.group, sizes.k_len)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    unit = unit_of(scoring, CONFIG)
    running, mixed = begin(unit, TILE_ROWS), zeros(TILE_ROWS, COLUMNS)
    for step in tl.range(walk.steps, num_stages=1):
        stop = key_stop(walk, step, CONFIG)
        own = stop.first + tl.arange(0, CONFIG.keys)
        # A weight of zero would not hide a NaN. The rows that see it get it through their scores instead.
        v_scale = tl.load(tile_scales + 2 * (stop.first // TILE_KEYS) + 1)
        nans = tl.load(locate(spoilt, batch, head // sizes.group, own), v_scale != v_scale, 0.0)
        sound = ((own < sizes.k_len) & (nans == 0))[:, None] & (columns < CONFIG.value_dim)
        v = tl.load(values.start + own[:, None] * values.row_stride + columns, sound, 0.0)
        k = load_rows(keys, stop.first, CONFIG.keys, CONFIG.head_dim, q.shape[1])
        place = place_of(batch, head, first_row, stop.first, stop, CONFIG)
        scores, _ = scores_of(tl.dot(q, tl.trans(k)) + nans[None, :], scoring, sizes, place, CONFIG)
        weights, row_scale, running = advance(scores, running, unit)
        if scoring.dropout is not None:
            weights = drop(
                weights, kept(scoring.dropout, salts, first_row, stop.first, CONFIG), scoring.dropout
            )
        mixed = tl.dot(weights.to(v.dtype), v, mixed * row_scale[:, None])
    row_max, excess, row_sum = running
    gain = tl.exp2(-excess)
    return tl.where(row_sum == 0, FLOAT32_MIN, row_max * unit), row_sum * gain, mixed * gain[:, None]


@triton.jit
def _row_sums(codes: tl.tensor) -> tl.tensor:
    """A product with ones adds the decoded weights on the tensor cores, far faster than decoding them."""
    ones = tl.full((TILE_KEYS, 16), CODE_OF_ONE, tl.int8).to(tl.float8e4nv, bitcast=True)
    return tl.max(tl.dot(codes.to(tl.float8e4nv, bitcast=True), ones), 1)


@triton.jit
def _forward_8bit(
    query: View,
    key_16bit: View,
    value_16bit: View,
    key: View,
    value: View,
    stats: View,
    tile_means: View | None,
    spoilt: View | None,
    out: View,
    lse: View,
    sinks: tl.tensor | None,
    repairs: View | None,
    tau: tl.tensor,
    scoring: Scoring,
    lists: tl.tuple,  # `Lists`, `SplitLists` where rows differ, or None.
    CONFIG: tl.constexpr,
    PARTIAL_CONFIG: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    INT8: tl.constexpr = key.start.dtype.element_ty == tl.int8
    sizes = scoring.sizes
    batch, head, first_row = own_block(sizes.heads, sizes.q_len, TILE_ROWS, LAST_FIRST=True)
    first_column = tl.program_id(1) * COLUMNS
    rows = first_row + tl.arange(0, TILE_ROWS)
    k_tiles = tl.cdiv(sizes.k_len, TILE_KEYS)
    keys = matrix(key, batch, head // sizes.group, k_tiles * TILE_KEYS)
    values = matrix(value, batch, head // sizes.group, k_tiles * WIDTH)
    key_mean = locate(stats, batch, head // sizes.group, 0)
    tile_scales = key_mean + WIDTH

    q = load_rows(matrix(query, batch, head, sizes.q_len), first_row, TILE_ROWS, CONFIG.head_dim, WIDTH)
    q8, q_scale = round_queries(q.to(tl.float32), INT8)
    mean_score = tl.sum(q * tl.load(key_mean + tl.arange(0, WIDTH))[None, :], 1) * scoring.scale

    salts = salts_of(scoring.dropout, batch, head)
    row_max, row_sum = tl.full((TILE_ROWS,), FLOAT32_MIN, tl.float32), tl.zeros((TILE_ROWS,), tl.float32)
    sum_with_repairs = row_sum
    mixed = zeros(TILE_ROWS, COLUMNS)
    walk = walk_keys(lists, sizes, batch, head, first_row, CONFIG)
    if tile_means is not None:
        partial = tl.load(locate(lists.partial_counts, batch, head, first_row // TILE_ROWS))
        if repairs is None:
            row_max, row_sum, mixed = _attend_partial(
                q,
                (key_16bit, value_16bit, spoilt, tile_scales),
                Walk(partial * (TILE_KEYS // PARTIAL_CONFIG.keys), walk.origin),
                (batch, head, first_row, first_column),
                scoring,
                sizes,
                salts,
                PARTIAL_CONFIG,
                COLUMNS,
            )
        else:  # The exact pass takes them, so that no row's keys have a vote on another row's tiles.
            for index in range(partial):
                left = key_stop(walk, index, CONFIG)
                tl.store(
                    locate(repairs, batch, head, first_row // TILE_ROWS) + left.first // TILE_KEYS,
                    left.top_state,
                )
        walk = Walk(walk.steps - partial, walk.origin + 2 * partial)
    stop = key_stop(walk, 0, CONFIG)
    for step in range(walk.steps):
        tile = stop.first // TILE_KEYS
        k8 = load_rows(keys, stop.first, TILE_KEYS, WIDTH, WIDTH)
        v8 = load_rows(values, tile * WIDTH + first_column, COLUMNS, TILE_KEYS, TILE_KEYS)
        k_scale, v_scale = tl.load(tile_scales + 2 * tile), tl.load(tile_scales + 2 * tile + 1)
        place = place_of(batch, head, first_row, stop.first, stop, CONFIG)
        products = tl.dot(q8, tl.trans(k8), out_dtype=tl.int32 if INT8 else tl.float32).to(tl.float32)
        if CONFIG.late_scale:
            unit = tl.maximum(q_scale * k_scale * scoring.scale, NEGLIGIBLE, tl.PropagateNan.ALL)
        else:
            products *= (q_scale * k_scale)[:, None]
            unit = tl.full((TILE_ROWS,), 1.0, tl.float32)
        scores, _ = scores_of(products, scoring, sizes, place, CONFIG)
        if not CONFIG.late_scale:  # A maximum would pass over a NaN.
            scores = tl.where(scores == scores, scores, INFINITY)
        offset = tl.zeros_like(row_max)
        if tile_means is not None:  # On the tensor cores, whose products have at least 16 columns.
            mean = tl.load(locate(tile_means, batch, head // sizes.group, tile) + tl.arange(0, WIDTH))
            offset = tl.sum(tl.dot(q, mean[:, None].broadcast_to(WIDTH, 16)), 1) * (scoring.scale / 16)
        codes, anchor, new_max = _encode(scores, unit, offset, row_max)
        row_scale, peak = tl.exp(row_max - new_max), tl.exp(anchor - new_max)
        row_max = new_max
        gain, code_sums = peak * (1 / TOP_VALUE), _row_sums(codes)
        if repairs is not None:
            sum_with_repairs = sum_with_repairs * row_scale + code_sums * gain
            votes = (peak >= tau * sum_with_repairs) & (code_sums > 0) & (rows < sizes.q_len)
            repaired = tl.max(votes.to(tl.int32)) != 0
            tl.store(locate(repairs, batch, head, first_row // TILE_ROWS) + tile, stop.top_state, repaired)
            gain = tl.where(repaired, 0.0, gain)
        if scoring.dropout is not None:
            codes = tl.where(kept(scoring.dropout, salts, first_row, stop.first, CONFIG), codes, 0)
        # 8-bit tensor cores truncate as they add, so each tile is summed alone, and added in float32.
        part = tl.dot(codes.to(tl.float8e4nv, bitcast=True), tl.trans(v8))
        mixed = mixed * row_scale[:, None] + part * (gain * v_scale)[:, None]
        row_sum = row_sum * row_scale + code_sums * gain
        stop = key_stop(walk, step + 1, CONFIG)

    row_sum = tl.where(row_sum < NEGLIGIBLE, 0.0, row_sum)  # As when repairs took all of a row's weight.
    normaliser, row_lse = finish(row_max + mean_score, row_sum, tl.log(row_sum), sinks, head)
    if scoring.dropout is not None:
        normaliser *= scoring.dropout.gain
    outs = matrix(out, batch, head, sizes.q_len)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    inside = (rows[:, None] < sizes.q_len) & (columns < CONFIG.value_dim)
    tl.store(outs.start + rows[:, None] * outs.row_stride + columns, mixed * normaliser[:, None], inside)
    tl.store(locate(lse, batch, head, rows), row_lse, rows < sizes.q_len)
