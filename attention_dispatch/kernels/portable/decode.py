"""The forward of a few queries on many keys, which is bound by reading them.

A block's rows are those of all the query heads that share a key head, so keys are read once. Where that
leaves too few programs, they take the blocks of keys in turn, and a second kernel combines their results.
In turn, and not in runs, because a static cache's visible keys lie together.
"""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import FLOAT32_MIN, INFINITY, log_row_sum
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.portable.arguments import Scoring, Sizes, config_of, scoring_of
from attention_dispatch.kernels.portable.block_info import Place, Walk, band_walk, own_block, whole_stop
from attention_dispatch.kernels.portable.products import (
    add_product,
    load_head_rows,
    load_value_rows,
    scaled,
    store,
    times_transposed,
    value_zeros,
)
from attention_dispatch.kernels.portable.scores import load_masks, scores_of, unit_of
from attention_dispatch.kernels.portable.softmax import advance, begin, finish
from attention_dispatch.kernels.portable.tiling import blocks_in
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.regimes import compact
from attention_dispatch.kernels.runtime.driver import multiprocessors
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, gathered, locate, matrix, view

PROGRAMS_PER_MULTIPROCESSOR = 2
LEAST_STEPS = 2  # Of a split.
_UNSPLIT_STEPS = 4  # These take no longer than a second launch.
# After its output, a split's row has its top logit and the rest of its log-sum-exp, padded to 16 bytes.
_EXTRA_COLUMNS = 4


def fill(problem: Problem, out: torch.Tensor, lse: torch.Tensor) -> None:
    query, tiles = problem.query, tiling.choose_decode(problem)
    batch, heads, q_len, value_dim = out.shape
    _, kv_heads, k_len, _ = problem.key.shape
    programs = batch * kv_heads * blocks_in(heads // kv_heads * q_len, tiles.rows)
    lower, upper = problem.band.bounds(q_len, k_len)
    steps = blocks_in(min(q_len + upper, k_len) - max(lower, 0), tiles.keys)
    room = PROGRAMS_PER_MULTIPROCESSOR * (multiprocessors(query.device) if query.is_cuda else 8)
    splits = 1 if steps <= _UNSPLIT_STEPS else max(min(room // programs, steps // LEAST_STEPS), 1)
    parts = lse if splits == 1 else lse.new_empty((batch, heads, q_len * splits, value_dim + _EXTRA_COLUMNS))
    masks = [x for x in (problem.keep, problem.bias) if x is not None]
    overlaps = tiling.on_hopper(query.get_device())
    launch(
        _decode,
        (programs, splits),
        *map(view, (*problem[:3], out, lse, parts)),
        problem.sinks,
        scoring_of(problem, aligned=False),
        CONFIG=config_of(problem, tiles, aligned=False),
        BY_HEAD=problem.slopes is not None or any([compact(mask).shape[1] > 1 for mask in masks]),
        OVERLAPS=overlaps,
        **tiles.options,
    )
    if splits > 1:
        launch(
            _combine_splits,
            (batch * heads * q_len,),
            *(view(parts), view(out), view(lse), problem.sinks, heads, q_len, splits),
            DIM=value_dim,
            WIDTH=tiling.padded(value_dim),
            OVERLAPS=overlaps,
            launch_pdl=overlaps,
        )


@triton.jit
def _visible_steps(
    scoring: Scoring, sizes: Sizes, batch: tl.tensor, walk: Walk, stride: tl.tensor, CONFIG: tl.constexpr
) -> Walk:
    """From the first step in which the mask shows a key to any row, to the last."""
    AT_ONCE: tl.constexpr = 16
    BY_ROW: tl.constexpr = CONFIG.bias_by_row if scoring.keep is None else CONFIG.keep_by_row
    firsts, ends = tl.zeros((AT_ONCE, 1), tl.int32) + walk.steps, tl.zeros((AT_ONCE, 1), tl.int32)
    for start in range(0, walk.steps, AT_ONCE):
        steps = start + tl.arange(0, AT_ONCE)[:, None]
        keys = walk.origin + steps * stride + tl.arange(0, CONFIG.keys)[None, :]
        inside = (steps < walk.steps) & (keys < sizes.k_len)
        shown = tl.zeros_like(inside)
        for row in tl.range(sizes.q_len if BY_ROW else 1, loop_unroll_factor=4 if BY_ROW else 1):
            if scoring.keep is None:
                bias = tl.load(locate(scoring.bias, batch, 0, row) + keys, inside, -INFINITY)
                shown |= ~(bias.to(tl.float32) <= CONFIG.hiding)
            else:
                shown |= tl.load(locate(scoring.keep, batch, 0, row) + keys, inside, 0)
        firsts = tl.minimum(firsts, tl.where(shown, steps, walk.steps).min(1, keep_dims=True))
        ends = tl.maximum(ends, tl.where(shown, steps + 1, 0).max(1, keep_dims=True))
    first = tl.min(firsts)
    return Walk(tl.max(ends) - first, walk.origin + first * stride)


@triton.jit
def _decode(
    query: View,
    key: View,
    value: View,
    out: View,
    lse: View,
    parts: View,
    sinks: tl.tensor | None,
    scoring: Scoring,
    CONFIG: tl.constexpr,
    BY_HEAD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    sizes, split, splits = scoring.sizes, tl.program_id(1), tl.num_programs(1)
    lines = sizes.group * sizes.q_len
    batch, kv_head, first_line = own_block(sizes.heads // sizes.group, lines, CONFIG.rows, LAST_FIRST=False)
    line = tl.minimum(first_line + tl.arange(0, CONFIG.rows), lines - 1)
    heads, rows = kv_head * sizes.group + line // sizes.q_len, line % sizes.q_len
    count, zero = lines - first_line, tl.zeros_like(batch)
    keys, values = matrix(key, batch, kv_head, sizes.k_len), matrix(value, batch, kv_head, sizes.k_len)
    q = load_head_rows(gathered(query, batch, heads, rows, count), zero, CONFIG.rows, CONFIG)

    band = band_walk(sizes.lower, tl.minimum(sizes.q_len + sizes.upper, sizes.k_len), CONFIG.keys)
    if scoring.spans is not None:  # A cache may hold NaN outside them, so no key there is loaded.
        firsts = tl.load(locate(scoring.spans, batch, 0, rows))
        ends = tl.load(locate(scoring.spans, batch, 1, rows))
        first = tl.min(tl.where(firsts < ends, firsts, sizes.k_len))
        end = tl.max(tl.where(firsts < ends, ends, 0))
        band = Walk(tl.cdiv(tl.maximum(end - first, 0), CONFIG.keys), first)
        keys, values = matrix(key, batch, kv_head, end), matrix(value, batch, kv_head, end)
    walk = Walk(tl.cdiv(tl.maximum(band.steps - split, 0), splits), band.origin + split * CONFIG.keys)
    stride = splits * CONFIG.keys
    if not BY_HEAD and (scoring.keep is not None or CONFIG.bias_by_key):
        walk = _visible_steps(scoring, sizes, batch, walk, stride, CONFIG)

    unit = unit_of(scoring, CONFIG)
    running, mixed = begin(unit, CONFIG.rows), value_zeros(CONFIG.rows, CONFIG)
    if walk.steps > 0:  # See `Walk`.
        for step in tl.range(walk.steps, num_stages=CONFIG.stages):
            stop = whole_stop(walk.origin + step * stride)
            k = load_head_rows(keys, stop.first, CONFIG.keys, CONFIG)
            v = load_value_rows(values, stop.first, CONFIG.keys, CONFIG)
            columns = stop.first + tl.arange(0, CONFIG.keys)[None, :]
            head = heads[:, None] if BY_HEAD else zero
            place = Place(batch, head, zero, stop.first, rows[:, None], columns, stop[1], stop[2])
            masks = load_masks(scoring, sizes, place, CONFIG)
            scores, _ = scores_of(times_transposed(q, k, CONFIG), scoring, sizes, place, CONFIG, masks=masks)
            weights, row_scale, running = advance(scores, running, unit)
            mixed = add_product(scaled(mixed, row_scale[:, None]), weights, v, CONFIG)

    row_max, excess, row_sum = running
    log_sum, inside = log_row_sum(row_sum, excess), tl.arange(0, CONFIG.rows) < count
    if splits == 1:
        normaliser, row_lse = finish(row_max * unit, row_sum, log_sum, sinks, heads)
        outs = gathered(out, batch, heads, rows, count)
        store(outs, zero, scaled(mixed, normaliser[:, None]), CONFIG.value_dim)
        tl.store(locate(lse, batch, heads, rows), row_lse, inside)
    else:
        slots, inverse = rows * splits + split, tl.where(row_sum == 0, 0.0, 1 / row_sum)
        own = gathered(parts, batch, heads, slots, count)
        store(own, zero, scaled(mixed, inverse[:, None]), CONFIG.value_dim)
        tl.store(locate(parts, batch, heads, slots) + CONFIG.value_dim, row_max * unit, inside)
        tl.store(locate(parts, batch, heads, slots) + CONFIG.value_dim + 1, log_sum, inside)


@triton.jit
def _combine_splits(
    parts: View,
    out: View,
    lse: View,
    sinks: tl.tensor | None,
    heads: tl.int32,
    q_len: tl.int32,
    splits: tl.int32,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program for each row."""
    AT_ONCE: tl.constexpr = 64 if WIDTH <= 128 else 16
    plane, row, columns = tl.program_id(0) // q_len, tl.program_id(0) % q_len, tl.arange(0, WIDTH)
    batch, head = plane // heads, plane % heads
    row_max, row_sum = tl.full((), FLOAT32_MIN, tl.float32), tl.zeros((), tl.float32)
    mixed = tl.zeros((WIDTH,), tl.float32)
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)
        starts, live = (
            gathered(parts, batch, head, row * splits + split, splits).start,
            split[:, None] < splits,
        )
        maxima, log_sums = tl.load(starts + DIM, live, -INFINITY), tl.load(starts + DIM + 1, live, -INFINITY)
        block = tl.load(starts + columns[None, :], live & (columns[None, :] < DIM), 0.0)
        new_max = tl.maximum(row_max, tl.max(maxima))
        row_scale, weights = tl.exp(row_max - new_max), tl.exp(maxima - new_max + log_sums)
        mixed = mixed * row_scale + tl.sum(block * weights, 0)
        row_max, row_sum = new_max, row_sum * row_scale + tl.sum(weights)
    normaliser, row_lse = finish(row_max, row_sum, tl.log(row_sum), sinks, head)
    result = (mixed * normaliser).to(out.start.dtype.element_ty)
    tl.store(locate(out, batch, head, row) + columns, result, columns < DIM)
    tl.store(locate(lse, batch, head, row), row_lse)
