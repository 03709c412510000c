"""The backward on Hopper for heads over 128, where registers hold only one gradient. It is deterministic.

Each gradient is a launch of one kernel. A program keeps its own block of queries or keys in shared memory,
and the blocks of the other side stream past it:

| Gradient | Own  | Streamed | Adds  |
| dQ       | Q dO | K V      | dS K  |
| dK       | K V  | Q dO     | dS' Q |
| dV       | K    | Q dO     | P' dO |
"""

from functools import partial

import torch

from attention_dispatch.kernels.hopper.backward.arguments import bias_arguments, row_terms
from attention_dispatch.kernels.hopper.backward.layout import Shape
from attention_dispatch.kernels.hopper.backward.wide.kernel import wide_gradient
from attention_dispatch.kernels.hopper.backward.wide.walk import Config
from attention_dispatch.kernels.hopper.tile_scheduler import Lists, lists_of
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.online_softmax import grad_scores_gain, replay_unit
from attention_dispatch.kernels.problem import TILE_ROWS, Gradients, Problem
from attention_dispatch.kernels.runtime.driver import multiprocessors
from attention_dispatch.kernels.runtime.launch import apply, launch
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.kernels.runtime.tma import TmaDescriptor
from attention_dispatch.kernels.tiles.lists import by_key, by_query
from attention_dispatch.kernels.views import rows_of

_MOST_COLUMNS = 256  # Of a gradient in registers. Further ones go to another program.
_MOST_OWN_COLUMNS = 1024  # Of 64 rows: 128 KiB.


def _config(problem: Problem, gradient: int) -> Config:
    """For the gradient of the problem's query, key or value."""
    dims = [fixed(x.shape[3]) for x in problem[:3]]
    part = 64 if max(dims) <= 192 else 128
    parts = [-(-dim // part) for dim in dims]
    own_parts = parts[1] + (0 if gradient == 2 else parts[2])
    return Config(
        keyed=gradient > 0,
        of_scores=gradient < 2,
        groups=2 if 2 * own_parts * part <= _MOST_OWN_COLUMNS else 1,
        stages=6 if part == 128 else 11,
        head_parts=parts[1],
        value_parts=parts[2],
        part_width=part,
        held_parts=min(parts[gradient], _MOST_COLUMNS // part),
        dim=dims[gradient],
        unit=replay_unit(problem.query.dtype),
    )


def _shares(group: int, programs: int, device: torch.device) -> int:
    """Into how many parts a group of heads is cut, each with sums of its own, so that the GPU is filled."""
    enough = multiprocessors(device) * 3 // 4
    return next((n for n in range(1, group) if group % n == 0 and programs * n >= enough), group)


def _sum_shares(total: torch.Tensor, shares: torch.Tensor) -> None:
    torch.sum(shares.unflatten(1, (total.shape[1], -1)), 2, out=total)


def _gradient(
    problem: Problem, grad_out: torch.Tensor, starts: torch.Tensor, lists: Lists | None, gradient: int
) -> torch.Tensor:
    query, key, value = problem[:3]
    config, like, group = _config(problem, gradient), problem[:3][gradient], query.shape[1] // key.shape[1]
    batch, own_heads, length, dim = like.shape
    blocks = -(-length // (config.groups * TILE_ROWS))
    lanes = batch * own_heads * -(-config.dim // (config.held_parts * config.part_width))
    shares = _shares(fixed(group), lanes * blocks, query.device) if config.keyed else 1
    result = empty_like_rows(like, dim)
    sums = result if shares == 1 else like.new_empty((batch, own_heads * shares, length, dim))
    lanes *= shares
    # Enough causal blocks, which average half the longest, to fill the GPU while the longest runs.
    section = 1 if problem.unmasked else min(lanes, max(2 * multiprocessors(query.device) // blocks, 1))
    lengths = query.shape[2], key.shape[2]
    shape = Shape(key.shape[1] * shares, group // shares, *lengths, *problem.band.bounds(*lengths))
    sides = (key, value, query, grad_out) if config.keyed else (query, grad_out, key, value)
    launch(
        wide_gradient,
        (lanes * blocks,),
        *(TmaDescriptor(x, (1, 1, TILE_ROWS, config.part_width)) for x in sides),
        *(rows_of(sums), starts, shape, lanes, section, shares, lists, float(problem.scale)),
        None if problem.softcap is None else float(problem.softcap),
        grad_scores_gain(query.dtype, problem.scale),
        *bias_arguments(problem),
        CONFIG=config,
        num_warps=4,
        maxnreg=168,
        launch_pdl=True,
    )
    if shares > 1:
        apply(_sum_shares, result, sums)
    return result


def backward(
    problem: Problem,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> Gradients:
    key_lists = row_lists = None
    if problem.tiles is not None:
        key_lists = lists_of(by_query(problem, _config(problem, 0).groups), problem.tiles.bits)
        row_lists = lists_of(by_key(problem), problem.tiles.bits)
    starts, delta = row_terms(problem, out, lse, grad_out, grad_lse)
    gradient = partial(_gradient, problem, grad_out, starts)
    return Gradients(gradient(key_lists, 0), gradient(row_lists, 1), gradient(row_lists, 2), delta)
