"""The key's and value's gradients: each program owns a block of keys and walks the rows that see them."""

import triton
import triton.language as tl

from attention_dispatch.kernels.portable.arguments import Scoring
from attention_dispatch.kernels.portable.block_info import (
    Lists,
    lengths_in_use,
    own_block,
    place_of,
    row_stop,
    walk_rows,
)
from attention_dispatch.kernels.portable.dropout import salts_of
from attention_dispatch.kernels.portable.grad_scores import Saved, differentiate, load_by_row, remaining_scale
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
from attention_dispatch.kernels.views import View, locate, matrix


@triton.jit
def grad_key_value_kernel(
    saved: Saved,
    grad_key: View | None,
    grad_value: View | None,
    key_terms: View | None,
    scoring: Scoring,
    lists: Lists | None,
    CONFIG: tl.constexpr,
) -> None:
    """`key_terms`, (batch, heads, k_len), receives the scores' gradient summed over rows.

    The compiler drops the products and loads that only a result of None would need.
    """
    sizes = scoring.sizes
    batch, kv_head, first_key = own_block(
        sizes.heads // sizes.group, sizes.k_len, CONFIG.keys, LAST_FIRST=False
    )
    q_used, k_used = lengths_in_use(scoring)
    keys = matrix(saved.key, batch, kv_head, k_used)
    values = matrix(saved.value, batch, kv_head, k_used)
    k = load_head_rows(keys, first_key, CONFIG.keys, CONFIG)
    v = load_value_rows(values, first_key, CONFIG.keys, CONFIG)

    columns = first_key + tl.arange(0, CONFIG.keys)
    grad_k, grad_v = head_zeros(CONFIG.keys, CONFIG), value_zeros(CONFIG.keys, CONFIG)
    for member in range(sizes.group):
        head = kv_head * sizes.group + member
        queries = matrix(saved.query, batch, head, q_used)
        grad_outs = matrix(saved.grad_out, batch, head, q_used)
        salts = salts_of(scoring.dropout, batch, head)
        summed = tl.zeros_like(columns).to(tl.float32)
        walk = walk_rows(lists, sizes, batch, head, first_key, CONFIG)
        if walk.steps > 0:  # See `Walk`.
            stop = row_stop(walk, 0, CONFIG)
            for step in tl.range(walk.steps, num_stages=CONFIG.stages):
                q = load_head_rows(queries, stop.first, CONFIG.rows, CONFIG)
                grad_o = load_value_rows(grad_outs, stop.first, CONFIG.rows, CONFIG)
                starts, delta = load_by_row(saved, sizes, batch, head, stop.first, CONFIG.rows)
                # Blocks are held keys by rows, so that they enter the next products straight from registers.
                place = place_of(batch, head, stop.first, first_key, stop, CONFIG, TRANSPOSED=True)
                products = times_transposed(k, q, CONFIG)
                grad_weights = times_transposed(v, grad_o, CONFIG)
                block = differentiate(
                    products,
                    grad_weights,
                    starts,
                    delta,
                    scoring,
                    sizes,
                    place,
                    salts,
                    CONFIG,
                    TRANSPOSED=True,
                )
                grad_v = add_product(grad_v, block.weights, grad_o, CONFIG)
                grad_k = add_product(grad_k, block.grad_products, q, CONFIG)
                if key_terms is not None:
                    summed += tl.sum(block.grad_scores, 1)
                stop = row_stop(walk, step + 1, CONFIG)
        if key_terms is not None:
            tl.store(locate(key_terms, batch, head, columns), summed, columns < sizes.k_len)

    if grad_key is not None:
        grad_k = scaled(grad_k, remaining_scale(scoring))
        store(matrix(grad_key, batch, kv_head, sizes.k_len), first_key, grad_k, CONFIG.head_dim)
    if grad_value is not None:
        store(matrix(grad_value, batch, kv_head, sizes.k_len), first_key, grad_v, CONFIG.value_dim)
