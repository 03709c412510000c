"""The exact backward. Every gradient has one writer and a fixed order of sums, so it is deterministic."""

import torch

from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.portable import short_backward, tiling
from attention_dispatch.kernels.portable.arguments import config_of, scoring_of
from attention_dispatch.kernels.portable.block_info import key_lists, row_lists
from attention_dispatch.kernels.portable.fold import fold
from attention_dispatch.kernels.portable.grad_bias import matrix_gradient
from attention_dispatch.kernels.portable.grad_key_value import grad_key_value_kernel
from attention_dispatch.kernels.portable.grad_query import grad_query_kernel
from attention_dispatch.kernels.portable.grad_scores import KEY_PADDING, ROW_PADDING, Results, Saved
from attention_dispatch.kernels.portable.split import split
from attention_dispatch.kernels.portable.tiling import blocks_in
from attention_dispatch.kernels.problem import Gradients, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import view


def decline(problem: Problem, *, bias_grad: bool = False, deterministic: bool = False) -> str | None:
    return tiling.decline(problem)


def backward(
    problem: Problem,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    *,
    bias_grad: bool = False,
    deterministic: bool = False,
) -> Gradients:
    """`bias_grad` is for a bias that varies by key."""
    if (in_one := tiling.choose_short_backward(problem, bias_grad)) is not None:
        return short_backward.backward(problem, in_one, out, lse, grad_out, grad_lse, bias_grad)
    inputs = (problem.query, problem.key, problem.value)
    batch, heads, q_len, _ = problem.query.shape
    _, kv_heads, k_len, _ = problem.key.shape
    grad_query, grad_key, grad_value = (empty_like_rows(x, x.shape[3]) for x in inputs)
    padded_len = q_len + -q_len % ROW_PADDING.value
    by_row = lse.new_empty((batch, heads, padded_len, 2))
    bias = problem.bias if bias_grad else None
    bias_is_one_row = bias is not None and bias.shape[2] == 1
    key_terms = lse.new_empty((batch, heads, k_len)) if bias_is_one_row else None
    grad_scores = None
    if bias is not None and bias.shape == (batch, heads, q_len, k_len) and q_len > 1:
        grad_scores = bias.new_full((batch, heads, q_len, k_len + -k_len % KEY_PADDING.value), 0)
    operands = split(*inputs, grad_out) if tiling.splits(problem) else (*inputs, grad_out)
    saved = Saved(*map(view, (*operands, by_row)))
    scoring = scoring_of(problem)
    tilings = tiling.choose(problem)

    tiles = tilings.grad_query
    launch(
        grad_query_kernel,
        (batch * heads * blocks_in(q_len, tiles.rows),),
        saved,
        Results(view(out), view(lse)),
        None if grad_lse is None else view(grad_lse),
        view(grad_query),
        None if grad_scores is None else view(grad_scores),
        scoring,
        key_lists(problem, tiles),
        CONFIG=config_of(problem, tiles),
        **tiles.options,
    )
    lists = row_lists(problem)

    def sum_over_rows(tiles: tiling.Tiling, *results: torch.Tensor | None) -> None:
        launch(
            grad_key_value_kernel,
            (batch * kv_heads * blocks_in(k_len, tiles.keys),),
            saved,
            *(None if result is None else view(result) for result in results),
            scoring,
            lists,
            CONFIG=config_of(problem, tiles),
            **tiles.options,
        )

    if tilings.grad_value is None:
        sum_over_rows(tilings.grad_key_value, grad_key, grad_value, key_terms)
    else:
        sum_over_rows(tilings.grad_key_value, grad_key, None, key_terms)
        sum_over_rows(tilings.grad_value, None, grad_value, None)

    delta = by_row.narrow(2, 0, q_len).select(3, 1)
    if bias is None:
        return Gradients(grad_query, grad_key, grad_value, delta)
    if grad_scores is not None:
        grad_bias = grad_scores.narrow(3, 0, k_len)
    elif key_terms is not None:
        grad_bias = key_terms.view((batch, heads, 1, k_len))
    else:
        grad_bias = matrix_gradient(problem, saved, scoring, tilings.grad_bias)
    if (grad_bias.shape, grad_bias.dtype) != (bias.shape, bias.dtype) or not grad_bias.is_contiguous():
        grad_bias = fold(grad_bias, bias.new_empty(bias.shape))
    return Gradients(grad_query, grad_key, grad_value, delta, grad_bias)
