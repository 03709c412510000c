"""The gradient of a bias that varies by row and by key, and is shared by batches or heads.

Each program owns a block of the bias, and sums over the batches and heads that share it. That repeats two
products, but needs no atomic addition and no tensor of the scores' size.
"""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.portable.arguments import Scoring, config_of
from attention_dispatch.kernels.portable.block_info import TILE_KEYS, TILE_ROWS, Stop, place_of
from attention_dispatch.kernels.portable.dropout import salts_of
from attention_dispatch.kernels.portable.grad_scores import (
    KEY_PADDING,
    Saved,
    differentiate,
    load_by_row,
    store_grad_bias,
)
from attention_dispatch.kernels.portable.products import (
    load_head_rows,
    load_value_rows,
    times_transposed,
)
from attention_dispatch.kernels.portable.tiling import Tiling, blocks_in
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.tiles.words import EMPTY, FULL
from attention_dispatch.kernels.views import View, locate, matrix, view, zeros

# A small bias under a large batch (Swin's) is summed in parts, until about this many programs share the
# work. The parts take at most 8 MiB.
BUSY_GRID = 512
SHARERS_PER_PART = 8


def matrix_gradient(problem: Problem, saved: Saved, scoring: Scoring, tiles: Tiling) -> torch.Tensor:
    """Its parts, one after another along the batch."""
    bias, mask = problem.bias, problem.tiles
    assert bias is not None
    bias_batch, bias_heads, q_len, k_len = bias.shape
    blocks = bias_batch * bias_heads * blocks_in(q_len, tiles.rows) * blocks_in(k_len, tiles.keys)
    sharers = problem.query.shape[0] * problem.query.shape[1] // (bias_batch * bias_heads)
    parts = max(1, min(BUSY_GRID // blocks, sharers // SHARERS_PER_PART))
    shape = parts * bias_batch, bias_heads, q_len, k_len + -k_len % KEY_PADDING.value
    sums = bias.new_empty(shape, dtype=bias.dtype if parts == 1 else torch.float32)
    launch(
        _grad_bias,
        (blocks, parts),
        saved,
        None if mask is None else view(mask.states),
        view(sums),
        bias_batch,
        bias_heads,
        scoring,
        CONFIG=config_of(problem, tiles),
        **tiles.options,
    )
    return sums.narrow(3, 0, k_len)


@triton.jit
def _grad_bias(
    saved: Saved,
    states: View | None,
    sums: View,
    bias_batch: tl.int32,
    bias_heads: tl.int32,
    scoring: Scoring,
    CONFIG: tl.constexpr,
) -> None:
    sizes = scoring.sizes
    row_blocks, key_blocks = tl.cdiv(sizes.q_len, CONFIG.rows), tl.cdiv(sizes.k_len, CONFIG.keys)
    first_key = tl.program_id(0) % key_blocks * CONFIG.keys
    first_row = tl.program_id(0) // key_blocks % row_blocks * CONFIG.rows
    plane = tl.program_id(0) // key_blocks // row_blocks

    sharing_heads = sizes.heads // bias_heads
    diagonal = first_key - first_row
    in_band = (diagonal - CONFIG.rows < sizes.upper) & (diagonal + CONFIG.keys > sizes.lower)
    sharers = tl.where(in_band, sizes.batch // bias_batch * sharing_heads, 0)
    summed = zeros(CONFIG.rows, CONFIG.keys)
    for sharer in range(tl.program_id(1), sharers, tl.num_programs(1)):
        # In each sum, one term is zero: a dimension is either the bias's own or shared.
        batch = plane // bias_heads + sharer // sharing_heads
        head = plane % bias_heads + sharer % sharing_heads
        state = tl.full((), FULL, tl.int32)
        if states is not None:
            state = tl.load(locate(states, batch, head, first_row // TILE_ROWS) + first_key // TILE_KEYS)
        # An empty tile reads nothing.
        q_len, k_len = tl.where(state == EMPTY, 0, sizes.q_len), tl.where(state == EMPTY, 0, sizes.k_len)
        queries = matrix(saved.query, batch, head, q_len)
        grad_outs = matrix(saved.grad_out, batch, head, q_len)
        keys = matrix(saved.key, batch, head // sizes.group, k_len)
        values = matrix(saved.value, batch, head // sizes.group, k_len)
        q = load_head_rows(queries, first_row, CONFIG.rows, CONFIG)
        k = load_head_rows(keys, first_key, CONFIG.keys, CONFIG)
        grad_o = load_value_rows(grad_outs, first_row, CONFIG.rows, CONFIG)
        v = load_value_rows(values, first_key, CONFIG.keys, CONFIG)
        starts, delta = load_by_row(saved, sizes, batch, head, first_row, CONFIG.rows)
        place = place_of(batch, head, first_row, first_key, Stop(first_key, state, state), CONFIG)
        products = times_transposed(q, k, CONFIG)
        grad_weights = times_transposed(grad_o, v, CONFIG)
        salts = salts_of(scoring.dropout, batch, head)
        block = differentiate(products, grad_weights, starts, delta, scoring, sizes, place, salts, CONFIG)
        summed += block.grad_scores

    target = tl.program_id(1) * bias_batch + plane // bias_heads
    store_grad_bias(sums, sizes, target, plane % bias_heads, first_row, first_key, summed)
