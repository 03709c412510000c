"""The query's gradient: each program owns a block of query rows and walks the keys that they see."""

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.arguments import Scoring
from attention_dispatch.kernels.portable.block_info import (
    Lists,
    key_stop,
    lengths_in_use,
    own_block,
    place_of,
    walk_keys,
)
from attention_dispatch.kernels.portable.dropout import salts_of
from attention_dispatch.kernels.portable.grad_scores import (
    ROW_PADDING,
    Results,
    Saved,
    differentiate,
    remaining_scale,
    row_terms,
    store_grad_bias,
)
from attention_dispatch.kernels.portable.products import (
    add_product,
    head_zeros,
    load_head_rows,
    load_value_rows,
    scaled,
    store,
    times_transposed,
)
from attention_dispatch.kernels.views import View, locate, matrix


@triton.jit
def grad_query_kernel(
    saved: Saved,
    results: Results,
    grad_lse: View | None,
    grad_query: View,
    grad_bias: View | None,
    scoring: Scoring,
    lists: Lists | None,
    CONFIG: tl.constexpr,
) -> None:
    """`grad_bias` is that of a bias as large as the scores. Blocks that are not visited stay as they are."""
    sizes = scoring.sizes
    batch, head, first_row = own_block(sizes.heads, sizes.q_len, CONFIG.rows, LAST_FIRST=True)
    q_used, k_used = lengths_in_use(scoring)
    queries = matrix(saved.query, batch, head, q_used)
    grad_outs = matrix(saved.grad_out, batch, head, q_used)
    keys = matrix(saved.key, batch, head // sizes.group, k_used)
    values = matrix(saved.value, batch, head // sizes.group, k_used)
    q = load_head_rows(queries, first_row, CONFIG.rows, CONFIG)
    grad_o = load_value_rows(grad_outs, first_row, CONFIG.rows, CONFIG)

    starts, delta = row_terms(results, grad_o, grad_lse, scoring, sizes, batch, head, first_row, CONFIG)
    rows = first_row + tl.arange(0, CONFIG.rows)
    stored = rows < tl.cdiv(sizes.q_len, ROW_PADDING) * ROW_PADDING
    tl.store(locate(saved.by_row, batch, head, rows), starts, stored)
    tl.store(locate(saved.by_row, batch, head, rows) + 1, delta, stored)

    salts = salts_of(scoring.dropout, batch, head)
    grad_q = head_zeros(CONFIG.rows, CONFIG)
    walk = walk_keys(lists, sizes, batch, head, first_row, CONFIG)
    if walk.steps > 0:  # See `Walk`.
        stop = key_stop(walk, 0, CONFIG)
        for step in tl.range(walk.steps, num_stages=CONFIG.stages):
            k = load_head_rows(keys, stop.first, CONFIG.keys, CONFIG)
            v = load_value_rows(values, stop.first, CONFIG.keys, CONFIG)
            place = place_of(batch, head, first_row, stop.first, stop, CONFIG)
            products = times_transposed(q, k, CONFIG)
            grad_weights = times_transposed(grad_o, v, CONFIG)
            block = differentiate(products, grad_weights, starts, delta, scoring, sizes, place, salts, CONFIG)
            if grad_bias is not None:
                store_grad_bias(grad_bias, sizes, batch, head, first_row, stop.first, block.grad_scores)
            grad_q = add_product(grad_q, block.grad_products, k, CONFIG)
            stop = key_stop(walk, step + 1, CONFIG)

    grad_q = scaled(grad_q, remaining_scale(scoring))
    store(matrix(grad_query, batch, head, sizes.q_len), first_row, grad_q, CONFIG.head_dim)
