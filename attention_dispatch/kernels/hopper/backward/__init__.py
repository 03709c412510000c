"""The exact backward on Hopper. Up to head size 128, dQ is summed in no fixed order."""

import torch

from attention_dispatch.kernels.hopper.backward import wide
from attention_dispatch.kernels.hopper.backward.arguments import bias_arguments, row_terms
from attention_dispatch.kernels.hopper.backward.kernel import attention_backward
from attention_dispatch.kernels.hopper.backward.layout import SPILL_TILES, SUM_COLUMNS, Order
from attention_dispatch.kernels.hopper.backward.passes import finish
from attention_dispatch.kernels.hopper.tile_scheduler import lists_of, most_programs
from attention_dispatch.kernels.layout import empty_like_rows, padded_width
from attention_dispatch.kernels.online_softmax import grad_scores_gain, replay_unit
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, Gradients, Problem
from attention_dispatch.kernels.regimes import compact
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.tma import TmaDescriptor
from attention_dispatch.kernels.tiles.lists import by_key
from attention_dispatch.kernels.views import is_aligned_matrix, rows_of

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
    if problem.query.itemsize != 2 or problem.widest > 512:
        return "it takes only 16-bit heads of size 512 or less"
    if problem.dropout_p or bias_grad:
        return "it has no dropout, and no gradient for a bias"
    if problem.keep is not None or (problem.has_raw_mask and tiling.is_short(problem)):
        return "it takes a bool mask only as tiles, and any mask on short rows"
    if problem.widest > 128:
        return (
            "the portable kernels are faster on narrow values" if tiling.has_narrow_values(problem) else None
        )
    if deterministic:
        return "it has no fixed order of sums"
    if problem.key.shape[2] <= TILE_KEYS and tiling.is_short(problem):
        return "it takes three launches, where one tile of keys needs one"
    batch, heads, q_len, _ = problem.query.shape
    sums_bytes = 4 * batch * heads * (q_len + -q_len % TILE_ROWS) * padded_width(problem)
    if sums_bytes > max(_SUMS_PER_QUERY_BYTE * problem.query.nbytes, _SMALL_SUMS_BYTES):
        return "its float32 sums of dQ would take too much memory"
    return None


def _bias_tiles(problem: Problem) -> TmaDescriptor | None:
    """For prefetching. Over head size 64 that costs a stage, which only a bias in every tile repays."""
    bias = None if problem.bias is None else compact(problem.bias)
    if bias is None or bias.itemsize != 2 or not is_aligned_matrix(bias):
        return None
    if problem.widest > 64 and problem.tiles is not None:
        return None
    return TmaDescriptor(bias, (1, 1, TILE_ROWS, TILE_KEYS))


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
    if problem.widest > 128:
        return wide.backward(problem, out, lse, grad_out, grad_lse)
    query, key, value, tiles = *problem[:3], problem.tiles
    batch, heads, q_len, head_dim = query.shape
    _, kv_heads, k_len, value_dim = value.shape
    width, scale = padded_width(problem), float(problem.scale)
    unit, gain = replay_unit(query.dtype), grad_scores_gain(query.dtype, scale)
    q_tiles, k_tiles = -(-q_len // TILE_ROWS), -(-k_len // TILE_KEYS)
    programs = most_programs(problem)
    order = plan_work(batch * kv_heads, k_tiles, q_tiles * heads // kv_heads, problem.unmasked, programs)

    lists = None if tiles is None else lists_of(by_key(problem), tiles.bits)
    places = batch * heads * q_tiles
    sum_tiles = places + order.shared * SPILL_TILES.value
    sum_rows = TILE_ROWS * width // SUM_COLUMNS.value
    sums = lse.new_empty((sum_tiles * sum_rows, SUM_COLUMNS.value))
    tickets = lse.new_empty((1,), dtype=torch.int32)
    starts, delta = row_terms(problem, out, lse, grad_out, grad_lse, sums, tickets)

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
        _bias_tiles(problem),
        *(sums, tickets, scale, None if problem.softcap is None else float(problem.softcap), gain),
        *(*problem.band.bounds(q_len, k_len), places, order, grad_key, grad_value),
        lists,
        *bias_arguments(problem),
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
        launch_pdl=not problem.sm_margin,  # Set up early, it would fill the margin.
    )
    return Gradients(grads[0], grads[1], grads[2], delta)
