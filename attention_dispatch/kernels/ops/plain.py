"""A problem in plain PyTorch, for the derivatives that kernels can't take: batched ones, and second ones.

Like SDPA's math kernel, which serves those there, it holds all the scores at once.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attention_dispatch.kernels.portable.dropout import survivors
from attention_dispatch.kernels.problem import EMPTY, MASKED, SLOT_SHIFT, TILE_KEYS, TILE_ROWS, Problem


def gradients(
    problem: Problem, grad_out: Tensor | None, grad_lse: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Of those `wanted` among query, key, value, bias and sinks. In grad mode they can be differentiated."""
    names = "query", "key", "value", "bias", "sinks"
    twice = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(problem.query.device.type, enabled=False):
        # Views, so that one tensor passed twice counts as two inputs.
        inputs = {name: getattr(problem, name)[...] for name, on in zip(names, wanted, strict=True) if on}
        results = zip(_attend(problem._replace(**inputs)), (grad_out, grad_lse), strict=True)
        pairs = [(result, grad) for result, grad in results if grad is not None and result.requires_grad]
        outputs, grads = [result for result, _ in pairs], [grad for _, grad in pairs]
        found = torch.autograd.grad(outputs, [*inputs.values()], grads, create_graph=twice, allow_unused=True)
    return [dict(zip(inputs, found, strict=True)).get(name) for name in names]


def _attend(problem: Problem) -> tuple[Tensor, Tensor]:
    query = problem.query
    wide = torch.float64 if query.dtype == torch.float32 else torch.float32  # float32 products may be TF32.
    key, value = (x.to(wide).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in problem[1:3])
    scores = query.to(wide) @ key.mT * problem.scale
    if problem.softcap is not None:
        scores = problem.softcap * torch.tanh(scores / problem.softcap)
    if problem.bias is not None:
        scores = scores + problem.bias.to(wide)
    scores = scores.masked_fill(~_visible(problem), -math.inf)
    if problem.sinks is not None:
        scores = torch.cat([scores, problem.sinks.to(wide)[:, None, None].expand(*query.shape[:3], 1)], 3)
    empty = (scores == -math.inf).all(3, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(3).masked_fill(empty, 0)[..., : key.shape[2]]
    if problem.dropout_p:
        weights = weights * survivors(problem)
    return (weights @ value).to(query.dtype), scores.logsumexp(3).masked_fill(
        empty[..., 0], -math.inf
    ).float()


def _visible(problem: Problem) -> Tensor:
    rows, keys = (torch.arange(x.shape[2], device=x.device) for x in problem[:2])
    keep = problem.band.keeps(rows[:, None], keys)
    if problem.tiles is None:
        return keep
    states, bits = problem.tiles
    state = states[:, :, (rows // TILE_ROWS % states.shape[2])[:, None], keys // TILE_KEYS]
    masked = (state != EMPTY) & (state & MASKED != 0)
    words = bits[
        torch.where(masked, state >> SLOT_SHIFT, 0), rows[:, None] % TILE_ROWS, keys % TILE_KEYS // 32
    ]
    return keep & torch.where(masked, words >> (keys % 32).int() & 1 != 0, state != EMPTY)
