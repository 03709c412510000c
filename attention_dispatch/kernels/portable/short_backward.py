"""The backward in one launch, where a head's keys fit one block. Its program then owns every gradient."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.portable.arguments import Scoring, config_of, scoring_of
from attention_dispatch.kernels.portable.block_info import place_of, whole_stop
from attention_dispatch.kernels.portable.dropout import salts_of
from attention_dispatch.kernels.portable.fold import fold
from attention_dispatch.kernels.portable.grad_scores import Results, differentiate, remaining_scale, row_terms
from attention_dispatch.kernels.portable.products import (
    add_product,
    head_zeros,
    load_head_rows,
    load_value_rows,
    scaled,
    store,
    times_transposed,
    value_zeros,
)
from attention_dispatch.kernels.portable.tiling import Tiling
from attention_dispatch.kernels.problem import Gradients, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import View, locate, matrix, view


def backward(
    problem: Problem,
    tiles: Tiling,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    bias_grad: bool,
) -> Gradients:
    """`bias_grad` is for a bias that varies by row and by key."""
    batch, heads, q_len, _ = problem.query.shape
    _, kv_heads, k_len, _ = problem.key.shape
    grad_query, grad_key, grad_value = (empty_like_rows(x, x.shape[3]) for x in problem[:3])
    delta, bias = lse.new_empty(lse.shape), problem.bias if bias_grad else None
    grad_bias = None if bias is None else bias.new_empty((batch, heads, q_len, k_len))
    launch(
        _short_backward,
        (batch * kv_heads,),
        *map(view, (*problem[:3], grad_out)),
        Results(view(out), view(lse)),
        *(
            None if x is None else view(x)
            for x in (grad_lse, grad_query, grad_key, grad_value, delta, grad_bias)
        ),
        scoring_of(problem),
        CONFIG=config_of(problem, tiles),
        **tiles.options,
    )
    if bias is not None and grad_bias is not None and grad_bias.shape != bias.shape:
        grad_bias = fold(grad_bias, bias.new_empty(bias.shape))
    return Gradients(grad_query, grad_key, grad_value, delta, grad_bias)


@triton.jit
def _short_backward(
    query: View,
    key: View,
    value: View,
    grad_out: View,
    results: Results,
    grad_lse: View | None,
    grad_query: View,
    grad_key: View,
    grad_value: View,
    deltas: View,
    grad_scores: View | None,
    scoring: Scoring,
    CONFIG: tl.constexpr,
) -> None:
    sizes = scoring.sizes
    one = tl.full((), 1, tl.int32)
    group, blocks = (one, one) if CONFIG.once else (sizes.group, tl.cdiv(sizes.q_len, CONFIG.rows))
    kv_heads = sizes.heads // group
    batch, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    stop = whole_stop(tl.zeros_like(batch))
    k = load_head_rows(matrix(key, batch, kv_head, sizes.k_len), stop.first, CONFIG.keys, CONFIG)
    v = load_value_rows(matrix(value, batch, kv_head, sizes.k_len), stop.first, CONFIG.keys, CONFIG)
    grad_k, grad_v = head_zeros(CONFIG.keys, CONFIG), value_zeros(CONFIG.keys, CONFIG)
    if group * blocks > 0:  # See `Walk`.
        for step in tl.range(group * blocks, num_stages=CONFIG.stages):
            head, first_row = kv_head * group + step // blocks, step % blocks * CONFIG.rows
            q = load_head_rows(matrix(query, batch, head, sizes.q_len), first_row, CONFIG.rows, CONFIG)
            grad_o = load_value_rows(
                matrix(grad_out, batch, head, sizes.q_len), first_row, CONFIG.rows, CONFIG
            )
            starts, delta = row_terms(
                results, grad_o, grad_lse, scoring, sizes, batch, head, first_row, CONFIG
            )
            rows = first_row + tl.arange(0, CONFIG.rows)
            tl.store(locate(deltas, batch, head, rows), delta, rows < sizes.q_len)

            place = place_of(batch, head, first_row, stop.first, stop, CONFIG, TRANSPOSED=True)
            products, grad_weights = times_transposed(k, q, CONFIG), times_transposed(v, grad_o, CONFIG)
            salts = salts_of(scoring.dropout, batch, head)
            block = differentiate(
                products, grad_weights, starts, delta, scoring, sizes, place, salts, CONFIG, TRANSPOSED=True
            )
            if grad_scores is not None:
                inside = (place.rows < sizes.q_len) & (place.keys < sizes.k_len)
                rounded = block.grad_scores.to(grad_scores.start.dtype.element_ty)
                tl.store(locate(grad_scores, batch, head, place.rows) + place.keys, rounded, inside)
            grad_products = block.grad_products.to(k[0].dtype)
            grad_v = add_product(grad_v, block.weights, grad_o, CONFIG)
            grad_k = add_product(grad_k, grad_products, q, CONFIG)
            grad_q = add_product(head_zeros(CONFIG.rows, CONFIG), tl.trans(grad_products), k, CONFIG)
            grad_q = scaled(grad_q, remaining_scale(scoring))
            store(matrix(grad_query, batch, head, sizes.q_len), first_row, grad_q, CONFIG.head_dim)

    grad_k = scaled(grad_k, remaining_scale(scoring))
    store(matrix(grad_key, batch, kv_head, sizes.k_len), stop.first, grad_k, CONFIG.head_dim)
    store(matrix(grad_value, batch, kv_head, sizes.k_len), stop.first, grad_v, CONFIG.value_dim)
