"""The backward on Hopper for heads over 128, where registers hold only one gradient. It is deterministic.

Each gradient is a launch of one kernel. A program keeps its own block of queries or keys in shared memory,
and the blocks of the other side stream past it:

| Gradient | Own  | Streamed | Adds  |
| dQ       | Q dO | K V      | dS K  |
| dK       | K V  | Q dO     | dS' Q |
| dV       | K    | Q dO     | P' dO |
"""

import torch

from attention_dispatch.kernels.hopper.backward.arguments import bias_arguments, row_terms
from attention_dispatch.kernels.hopper.backward.layout import Shape
from attention_dispatch.kernels.hopper.backward.wide.kernel import wide_gradient
from attention_dispatch.kernels.hopper.backward.wide.walk import Config
from attention_dispatch.kernels.hopper.tile_scheduler import lists_of
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.online_softmax import grad_scores_gain, replay_unit
from attention_dispatch.kernels.problem import TILE_ROWS, Gradients, Problem
from attention_dispatch.kernels.runtime.driver import multiprocessors
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.kernels.runtime.tma import TmaDescriptor
from attention_dispatch.kernels.tiles.lists import by_key, by_query
from attention_dispatch.kernels.views import rows_of

_MOST_COLUMNS = 256  # Of a gradient in registers. Further ones go to another program.
_MOST_OWN_COLUMNS = 1024  # Of 64 rows: 128 KiB.
PART = None


def _config(problem: Problem, gradient: int) -> Config:
    """For the gradient of the problem's query, key or value."""
    dims = [fixed(x.shape[3]) for x in problem[:3]]
    part = PART or (64 if max(dims) <= 192 else 128)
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


def backward(
    problem: Problem,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
) -> Gradients:
    query, key, value, tiles = *problem[:3], problem.tiles
    (_, heads, q_len, _), (_, kv_heads, k_len, _) = query.shape, key.shape
    shape = Shape(kv_heads, heads // kv_heads, q_len, k_len, *problem.band.bounds(q_len, k_len))
    starts, delta = row_terms(problem, out, lse, grad_out, grad_lse)
    grads = [empty_like_rows(x, x.shape[3]) for x in (query, key, value)]
    row_lists = None if tiles is None else lists_of(by_key(problem), tiles.bits)
    for gradient, result in enumerate(grads):
        config, lists = _config(problem, gradient), row_lists
        if tiles is not None and not config.keyed:
            lists = lists_of(by_query(problem, config.groups), tiles.bits)
        batch, own_heads, length, _ = result.shape
        blocks = -(-length // (config.groups * TILE_ROWS))
        lanes = batch * own_heads * -(-config.dim // (config.held_parts * config.part_width))
        # Enough causal blocks, which average half the longest, to fill the GPU while the longest runs.
        section = 1 if problem.unmasked else min(lanes, max(2 * multiprocessors(query.device) // blocks, 1))
        sides = (key, value, query, grad_out) if config.keyed else (query, grad_out, key, value)
        launch(
            wide_gradient,
            (lanes * blocks,),
            *(TmaDescriptor(x, (1, 1, TILE_ROWS, config.part_width)) for x in sides),
            *(rows_of(result), starts, shape, lanes, section, lists, float(problem.scale)),
            None if problem.softcap is None else float(problem.softcap),
            grad_scores_gain(query.dtype, problem.scale),
            *bias_arguments(problem),
            CONFIG=config,
            num_warps=4,
            maxnreg=168,
            launch_pdl=True,
        )
    return Gradients(grads[0], grads[1], grads[2], delta)
