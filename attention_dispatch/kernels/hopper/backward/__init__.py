"""The exact backward on Hopper. dQ is summed in no fixed order, so it is not deterministic."""

import torch

from attention_dispatch.kernels.hopper.backward.kernel import attention_backward
from attention_dispatch.kernels.hopper.backward.layout import SPILL_TILES, SUM_COLUMNS, Order
from attention_dispatch.kernels.hopper.backward.passes import finish, prepare
from attention_dispatch.kernels.hopper.backward.producer import Lists
from attention_dispatch.kernels.hopper.backward.scores import Bias
from attention_dispatch.kernels.layout import empty_like_rows, padded_width
from attention_dispatch.kernels.online_softmax import grad_scores_gain, replay_unit
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, Gradients, Problem
from attention_dispatch.kernels.runtime.driver import multiprocessors
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.tma import TmaDescriptor
from attention_dispatch.kernels.tiles.lists import by_key
from attention_dispatch.kernels.views import broadcast_strides, rows_of

# dQ is summed in float32, in whole tiles. On short rows or small heads that is mostly padding.
_SUMS_PER_QUERY_BYTE, _SMALL_SUMS_BYTES = 6, 2**24
_MIN_SHARE = 6  # Steps. Sharing an item costs about 4, for loading its keys again and summing dK and dV.
_MIN_SAVING = 4


def plan_work(lanes: int, k_tiles: int, steps: int, even: bool, programs: int) -> Order:
    """`steps` is the length of the longest item, and of every item if `even`."""
    items = lanes * k_tiles
    shared = items % programs if even or items < programs else 0
    shares = min(programs, shared * steps // _MIN_SHARE)
    if shares <= shared or steps * (shares - shared) < _MIN_SAVING * shares:
        shared, shares = 0, 1
    # Enough causal items, which average half the longest, to keep every program busy while the longest runs.
    section = 1 if even else min(lanes, max(round(2 * programs / k_tiles), 1))
    return Order(lanes, section, items - shared, shared, shares)


def decline(problem: Problem, *, bias_grad: bool = False, deterministic: bool = False) -> str | None:
    if problem.query.itemsize != 2 or padded_width(problem) > 128:
        return "it takes only 16-bit heads of size 128 or less"
    if problem.dropout_p or bias_grad or deterministic:
        return "it has no dropout, no gradient for a bias, and no fixed order of sums"
    if problem.has_raw_mask:
        return "it takes masks only as tiles"
    if problem.key.shape[2] <= TILE_KEYS and tiling.is_short(problem):
        return "it takes three launches, where one tile of keys needs one"
    batch, heads, q_len, _ = problem.query.shape
    sums_bytes = 4 * batch * heads * (q_len + -q_len % TILE_ROWS) * padded_width(problem)
    if sums_bytes > max(_SUMS_PER_QUERY_BYTE * problem.query.nbytes, _SMALL_SUMS_BYTES):
        return "its float32 sums of dQ would take too much memory"
    return None


def _list_arguments(problem: Problem) -> tuple:
    if problem.tiles is None:
        return None, None
    counts, entries, _ = by_key(problem)
    batch, heads, k_tiles, capacity, _ = entries.shape
    strides = heads * k_tiles * (batch > 1), k_tiles * (heads > 1)
    return Lists(counts, entries, *strides, capacity), problem.tiles.bits


def _bias_arguments(bias: torch.Tensor | None) -> tuple:
    if bias is None:
        return None, None
    batch, head, row, key = broadcast_strides(bias)
    return Bias(bias, batch, head, key), row if bias.shape[2] > 1 else None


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
    query, key, value, bias = problem.query, problem.key, problem.value, problem.bias
    batch, heads, q_len, head_dim = query.shape
    _, kv_heads, k_len, value_dim = value.shape
    width, scale = padded_width(problem), float(problem.scale)
    unit, gain = replay_unit(query.dtype), grad_scores_gain(query.dtype, scale)
    q_tiles, k_tiles = -(-q_len // TILE_ROWS), -(-k_len // TILE_KEYS)
    programs = multiprocessors(query.device)
    order = plan_work(batch * kv_heads, k_tiles, q_tiles * heads // kv_heads, problem.unmasked, programs)

    lists = _list_arguments(problem)
    places = batch * heads * q_tiles
    sum_tiles = places + order.shared * SPILL_TILES.value
    sum_rows = TILE_ROWS * width // SUM_COLUMNS.value
    sums = lse.new_empty((sum_tiles * sum_rows, SUM_COLUMNS.value))
    starts = lse.new_empty((places * 16, 8))
    tickets = lse.new_empty((1,), dtype=torch.int32)
    delta = lse.new_empty((batch, heads, q_len))
    launch(
        prepare,
        (sum_tiles,),
        *(lse, grad_lse, delta, starts, sums, tickets, unit, bias is not None),
        *(heads, q_len, places, rows_of(out), rows_of(grad_out)),
        WIDTH=width,
        VALUE_DIM=value_dim,
        num_warps=8,
        launch_pdl=True,
    )

    grads = [empty_like_rows(x, x.shape[3]) for x in (query, key, value)]
    grad_query, grad_key, grad_value = map(rows_of, grads)
    row_block, key_block = (1, 1, TILE_ROWS, width), (1, 1, TILE_KEYS, width)
    launch(
        attention_backward,
        (min(programs, order.whole + (order.shares if order.shared else 0)),),
        TmaDescriptor(query, row_block),
        TmaDescriptor(key, key_block),
        TmaDescriptor(value, key_block),
        TmaDescriptor(grad_out, row_block),
        TmaDescriptor(starts, (16, 8)),
        TmaDescriptor(sums, (sum_rows // 2, SUM_COLUMNS.value)),
        *(sums, tickets, scale, None if problem.softcap is None else float(problem.softcap), gain),
        *(*problem.band.bounds(q_len, k_len), places, order, grad_key, grad_value),
        *lists,
        *_bias_arguments(bias),
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        UNIT=unit,
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )
    launch(
        finish,
        (sum_tiles,),
        *(sums, scale / (gain or 1.0)),
        *(heads, kv_heads, q_len, k_len, places, order, grad_query, grad_key, grad_value),
        WIDTH=width,
        HEAD_DIM=head_dim,
        VALUE_DIM=value_dim,
        num_warps=8,
        launch_pdl=True,
    )
    return Gradients(grads[0], grads[1], grads[2], delta)
