"""What the host gives both of Hopper's backward kernels."""

import torch

from attention_dispatch.kernels.hopper.backward.passes import prepare
from attention_dispatch.kernels.hopper.backward.scores import Bias
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.online_softmax import replay_unit
from attention_dispatch.kernels.problem import TILE_ROWS, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.views import broadcast_strides, rows_of
from attention_dispatch.masks.tensors import hiding_bias


def row_terms(
    problem: Problem,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    sums: torch.Tensor | None = None,
    tickets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile of rows, their `replay_start` and then their -delta; and delta. It zeroes the rest."""
    batch, heads, q_len, value_dim = out.shape
    places, width = batch * heads * -(-q_len // TILE_ROWS), padded_width(problem)
    starts, delta = lse.new_empty((places * 16, 8)), lse.new_empty((batch, heads, q_len))
    launch(
        prepare,
        (places if sums is None else sums.numel() // (TILE_ROWS * width),),
        *(lse, grad_lse, delta, starts, sums, tickets, replay_unit(out.dtype), problem.bias is not None),
        *(heads, q_len, places, rows_of(out), rows_of(grad_out)),
        WIDTH=width,
        VALUE_DIM=value_dim,
        num_warps=8 if width <= 256 else 16,
        launch_pdl=True,
    )
    return starts, delta


def bias_arguments(problem: Problem) -> tuple:
    bias = problem.bias
    if bias is None:
        return None, None
    batch, head, row, key = broadcast_strides(bias)
    return Bias(bias, batch, head, key, hiding_bias(bias.dtype)), row if bias.shape[2] > 1 else None
