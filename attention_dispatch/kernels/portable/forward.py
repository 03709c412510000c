"""The exact forward: each program owns a block of query rows and walks the keys that they see."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.online_softmax import log_row_sum
from attention_dispatch.kernels.portable import decode, tiling
from attention_dispatch.kernels.portable.arguments import Scoring, config_of, scoring_of
from attention_dispatch.kernels.portable.block_info import (
    Lists,
    key_lists,
    key_stop,
    lengths_in_use,
    own_block,
    place_of,
    walk_keys,
)
from attention_dispatch.kernels.portable.dropout import drop, kept, salts_of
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
from attention_dispatch.kernels.portable.split import split
from attention_dispatch.kernels.portable.tiling import blocks_in
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, locate, matrix, view


def decline(problem: Problem) -> str | None:
    return tiling.decline(problem)


def forward(problem: Problem, want_lse: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    query = problem.query
    batch, heads, q_len, _ = query.shape
    out = empty_like_rows(query, problem.value.shape[3])
    lse = query.new_empty((batch, heads, q_len), dtype=torch.float32)  # Always: one compile serves both.
    (decode.fill if tiling.decodes(problem) else fill)(problem, out, lse)
    return out, lse if want_lse else None


def fill(problem: Problem, out: torch.Tensor, lse: torch.Tensor, only: torch.Tensor | None = None) -> None:
    """`only`, contiguous (batch, kv_heads), is zero for the heads to leave as they are."""
    batch, heads, q_len, _ = problem.query.shape
    tiles = tiling.choose_forward(problem) if only is None else tiling.choose(problem).forward
    qkv = split(*problem[:3]) if tiling.splits(problem) else problem[:3]
    launch(
        _forward,
        (batch * heads * blocks_in(q_len, tiles.rows),),
        *map(view, (*qkv, out, lse)),
        problem.sinks,
        only,
        scoring_of(problem),
        key_lists(problem, tiles),
        CONFIG=config_of(problem, tiles),
        **tiles.options,
    )


@triton.jit
def _forward(
    query: View,
    key: View,
    value: View,
    out: View,
    lse: View,
    sinks: tl.tensor | None,
    only: tl.tensor | None,
    scoring: Scoring,
    lists: Lists | None,
    CONFIG: tl.constexpr,
) -> None:
    sizes = scoring.sizes
    batch, head, first_row = own_block(sizes.heads, sizes.q_len, CONFIG.rows, LAST_FIRST=True)
    if only is not None:  # noqa: SIM102
        if tl.load(only + (batch * sizes.heads + head) // sizes.group) == 0:
            return
    k_used = lengths_in_use(scoring)[1]
    queries = matrix(query, batch, head, sizes.q_len)
    keys = matrix(key, batch, head // sizes.group, k_used)
    values = matrix(value, batch, head // sizes.group, k_used)
    q = load_head_rows(queries, first_row, CONFIG.rows, CONFIG)

    salts = salts_of(scoring.dropout, batch, head)
    unit = unit_of(scoring, CONFIG)
    running = begin(unit, CONFIG.rows)
    mixed = value_zeros(CONFIG.rows, CONFIG)
    walk = walk_keys(lists, sizes, batch, head, first_row, CONFIG)
    if walk.steps > 0:  # See `Walk`.
        stop = key_stop(walk, 0, CONFIG)
        for step in tl.range(walk.steps, num_stages=CONFIG.stages):
            k = load_head_rows(keys, stop.first, CONFIG.keys, CONFIG)
            v = load_value_rows(values, stop.first, CONFIG.keys, CONFIG)
            place = place_of(batch, head, first_row, stop.first, stop, CONFIG)
            masks = load_masks(scoring, sizes, place, CONFIG)
            products = times_transposed(q, k, CONFIG)
            scores, _ = scores_of(products, scoring, sizes, place, CONFIG, masks=masks)
            weights, row_scale, running = advance(scores, running, unit)
            if scoring.dropout is not None:
                weights = drop(
                    weights, kept(scoring.dropout, salts, first_row, stop.first, CONFIG), scoring.dropout
                )
            mixed = add_product(scaled(mixed, row_scale[:, None]), weights, v, CONFIG)
            stop = key_stop(walk, step + 1, CONFIG)

    row_max, excess, row_sum = running
    normaliser, row_lse = finish(row_max * unit, row_sum, log_row_sum(row_sum, excess), sinks, head)
    if scoring.dropout is not None:
        normaliser *= scoring.dropout.gain
    outs = matrix(out, batch, head, sizes.q_len)
    store(outs, first_row, scaled(mixed, normaliser[:, None]), CONFIG.value_dim)
    rows = first_row + tl.arange(0, CONFIG.rows)
    tl.store(locate(lse, batch, head, rows), row_lse, rows < sizes.q_len)
