"""Scores each pair of blocks by their means, and writes the choice as tiles. `plain.select` is its twin."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.online_softmax import INFINITY
from attention_dispatch.kernels.problem import Problem, TileMask
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.signature import Int32
from attention_dispatch.kernels.sparse.pool import BLOCK, Means
from attention_dispatch.kernels.sparse.sparsity import COUNT_SLACK, Sparsity
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.storage import count_tiles, empty_bits
from attention_dispatch.kernels.tiles.words import EMPTY, FULL, ROWS
from attention_dispatch.kernels.views import View, locate, view

PITCH = tl.constexpr(128)  # A row of blocks is padded to a multiple of this, so its loads need no mask.
_SCORED = tl.constexpr(64)  # Blocks a side, for one program.
_COUNT_SLACK = tl.constexpr(COUNT_SLACK)
_LEAST_SPAN = 256  # One binary serves up to 32,768 keys, and each further one twice as many.


class Choice(NamedTuple):
    """`skipped` is float32 (batch, heads, row blocks, padded key blocks): a skipped block's `log_counts`, and
    else -inf. `ends` is int32 (batch, heads, row blocks): one past the last skipped block, or 0.
    """

    tiles: TileMask
    skipped: torch.Tensor
    ends: torch.Tensor


class Geometry(NamedTuple):
    """Blocks outside the two ranges hold dense tokens."""

    heads: Int32
    group: Int32
    q_len: Int32
    k_len: Int32
    lower: Int32
    upper: Int32
    first_row: Int32
    end_row: Int32
    first_key: Int32
    end_key: Int32


def select(problem: Problem, keep: torch.Tensor | None, means: Means, sparsity: Sparsity) -> Choice:
    query, k_len = problem.query, problem.key.shape[2]
    (batch, heads, q_blocks, width), (_, pooled_heads, k_blocks, _) = means.query.shape, means.key.shape
    q_len, group, pitch = query.shape[2], heads // pooled_heads, -(-k_blocks // PITCH.value) * PITCH.value
    logits = query.new_empty((batch, heads, q_blocks, pitch), dtype=torch.float32)
    launch(
        _score,
        (batch * heads * -(-q_blocks // _SCORED.value), -(-k_blocks // _SCORED.value)),
        *(means.query, means.key, logits, float(problem.scale), group, q_blocks, k_blocks),
        WIDTH=width,
        num_warps=4,
    )

    shown = None if keep is None else from_dense(keep, None, q_len, k_len)
    states = query.new_empty((batch, heads, *count_tiles(q_len, k_len)), dtype=torch.int32)
    ends = query.new_empty((batch, heads, q_blocks), dtype=torch.int32)
    ranges = *sparsity.sparse_blocks(q_len), *sparsity.sparse_blocks(k_len)
    span = _LEAST_SPAN
    while span < k_blocks:
        span *= 2
    launch(
        _select,
        (batch * heads * q_blocks,),
        *(logits, means.log_counts, None if shown is None else view(shown.states), states, ends),
        *(None if share is None else 1.0 - share for share in (sparsity.top_p, sparsity.density)),
        Geometry(heads, group, q_len, k_len, *problem.band.bounds(q_len, k_len), *ranges),
        SPAN=span,
        num_warps=min(max(span // 512, 1), 16),
    )
    return Choice(TileMask(states, empty_bits(1, query) if shown is None else shown.bits), logits, ends)


@triton.jit
def _score(
    query_means: tl.tensor,
    key_means: tl.tensor,
    logits: tl.tensor,
    scale: tl.tensor,
    group: tl.int32,
    q_blocks: tl.int32,
    k_blocks: tl.int32,
    WIDTH: tl.constexpr,
) -> None:
    strips = tl.cdiv(q_blocks, _SCORED)
    plane, dims = (tl.program_id(0) // strips).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) % strips * _SCORED + tl.arange(0, _SCORED)[:, None]
    keys = tl.program_id(1) * _SCORED + tl.arange(0, _SCORED)
    q = tl.load(query_means + (plane * q_blocks + rows) * WIDTH + dims, rows < q_blocks, 0.0)
    own_keys = key_means + (plane // group * k_blocks + keys[:, None]) * WIDTH
    k = tl.load(own_keys + dims, keys[:, None] < k_blocks, 0.0)
    at = logits + (plane * q_blocks + rows) * (tl.cdiv(k_blocks, PITCH) * PITCH) + keys[None, :]
    tl.store(at, tl.dot(q, tl.trans(k)) * scale, rows < q_blocks)


@triton.jit
def _threshold(gaps: tl.tensor, weights: tl.tensor, budget: tl.tensor) -> tl.tensor:
    """The largest gap from which on the weights reach the budget, a bit at a time. That beats a sort."""
    found = tl.full((), 0, tl.int32)
    for step in range(31):
        tried = found | (0x40000000 >> step)
        found = tl.where(tl.sum(tl.where(gaps >= tried, weights, 0.0)) >= budget, tried, found)
    return found


@triton.jit
def _select(
    logits: tl.tensor,
    log_counts: tl.tensor,
    shown: View | None,
    states: tl.tensor,
    ends: tl.tensor,
    spare_mass: tl.tensor | None,
    spare_blocks: tl.tensor | None,
    geometry: Geometry,
    SPAN: tl.constexpr,
) -> None:
    """A program for each row of blocks. It leaves `Choice.skipped` in place of its logits."""
    heads, group, q_len, k_len, lower, upper, first_row, end_row, first_key, end_key = geometry
    q_blocks, k_blocks, index = tl.cdiv(q_len, BLOCK), tl.cdiv(k_len, BLOCK), tl.program_id(0)
    plane, block, keys = index // q_blocks, index % q_blocks, tl.arange(0, SPAN)
    inside, pitch = keys < k_blocks, tl.cdiv(k_blocks, PITCH) * PITCH
    row = logits + index.to(tl.int64) * pitch + keys
    counts = tl.load(log_counts + (plane // group).to(tl.int64) * k_blocks + keys, inside, -INFINITY)
    scores = tl.load(row, inside, 0.0) + counts

    least = keys * BLOCK - tl.minimum(block * BLOCK + BLOCK, q_len) + 1
    most = tl.minimum(keys * BLOCK + BLOCK, k_len) - 1 - block * BLOCK
    visible = (tl.maximum(least, lower) <= tl.minimum(most, upper)) & ~(counts == -INFINITY)  # NaN counts.
    judged = visible & (least >= lower) & (most <= upper) & (tl.abs(scores) < INFINITY)
    gaps = tl.where(judged, tl.max(tl.where(judged, scores, -INFINITY)) - scores, 0.0)

    optional = judged & (block >= first_row) & (block < end_row) & (keys >= first_key) & (keys < end_key)
    optional &= (keys != block) & (keys > tl.min(tl.where(visible, keys, SPAN)))
    optional &= ((keys - block + 2) * BLOCK <= upper + 1) | (upper >= k_len)
    if spare_mass is not None:
        weights = tl.where(judged, tl.exp(-gaps), 0.0)
        budget = spare_mass * tl.sum(weights)
    else:
        weights = visible.to(tl.float32)
        budget = spare_blocks * tl.sum(weights) + _COUNT_SLACK
    ranks = gaps.to(tl.int32, bitcast=True)  # Floats that are not negative have their bits' order.
    skipped = optional & (ranks > _threshold(ranks, tl.where(optional, weights, 0.0), budget))

    tl.store(row, tl.where(skipped, counts, -INFINITY), keys < pitch)
    tl.store(ends + index, tl.max(tl.where(skipped, keys + 1, 0)))
    state = tl.where(skipped, EMPTY, FULL)
    if shown is not None:
        state = tl.load(locate(shown, plane // heads, plane % heads, 0) + keys, inside & ~skipped, EMPTY)
    q_tiles = tl.cdiv(q_len, ROWS)
    for part in tl.static_range(BLOCK // ROWS):
        tile = block * (BLOCK // ROWS) + part
        tl.store(
            states + (plane.to(tl.int64) * q_tiles + tile) * k_blocks + keys, state, inside & (tile < q_tiles)
        )
