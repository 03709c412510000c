"""Calls rewritten as simpler ones, so that a provider needs no kernel for each combination of arguments."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from attention_dispatch.linear.request import LinearRequest, LinearResult

Run = Callable[[LinearRequest], LinearResult]


def without_bonus(run: Run, request: LinearRequest) -> LinearResult:
    """A token that reads before its own step sees what the previous token sees after its step.

    So each query is asked one token early. A sequence's first reads the initial state, and the bonus is a
    term of each token alone.
    """
    query, key, value, state = request.query, request.key, request.value, request.initial_state
    assert request.bonus is not None
    documents, starts = _first_tokens(request)
    # Zeros, not the next document's query, whose NaN would reach this one's gradients.
    early_query = query.index_fill(2, starts, 0).roll(-1, 2)
    early, last_state = run(replace(request, query=early_query, bonus=None))

    wide_query = query.to(request.state_dtype) * request.scale
    weight = (wide_query * key * request.bonus[:, None].to(wide_query.dtype)).sum(-1, keepdim=True)
    out = torch.addcmul(early.roll(1, 2).index_fill(2, starts, 0), weight, value)
    if state is not None:
        states = state[:, :, None] if documents is None else state[documents].transpose(0, 1)[None]
        out = out.index_add(2, starts, (wide_query[:, :, starts, :, None] * states).sum(-2))
    return LinearResult(out.to(value.dtype), last_state)


def _first_tokens(request: LinearRequest) -> tuple[Tensor | None, Tensor]:
    """The packed documents that are not empty, if there is packing, and where each sequence starts."""
    device = request.query.device
    if request.offsets is None:
        return None, torch.zeros(1, dtype=torch.int64, device=device)
    bounds = enumerate(itertools.pairwise(request.offsets))
    firsts = torch.tensor([(index, start) for index, (start, end) in bounds if end > start], device=device)
    return firsts[:, 0], firsts[:, 1]


def without_beta(run: Run, request: LinearRequest) -> LinearResult:
    """The delta rule's write is a low-rank step too, so with `low_rank` each token becomes two such steps."""
    query, key, value, log_decay = request.query, request.key, request.value, request.log_decay
    assert request.low_rank is not None and request.beta is not None and request.bonus is None
    a, b = request.low_rank
    written_key = (key * request.beta[..., None].to(request.state_dtype)).to(key.dtype)
    if log_decay is not None:
        log_decay = log_decay[:, None].expand(key.shape[:3]) if log_decay.dim() == 1 else log_decay
        log_decay = _interleave(log_decay, torch.zeros_like(log_decay))
    steps = replace(
        request,
        query=_interleave(torch.zeros_like(query), query),
        key=_interleave(torch.zeros_like(key), written_key),
        value=_interleave(torch.zeros_like(value), value),
        log_decay=log_decay,
        low_rank=(_interleave(a, -key), _interleave(b, written_key)),
        beta=None,
        cu_seqlens=None if request.cu_seqlens is None else 2 * request.cu_seqlens,
        offsets=None if request.offsets is None else tuple(2 * offset for offset in request.offsets),
    )
    out, state = run(steps)
    return LinearResult(out[:, :, 1::2].contiguous(), state)


def _interleave(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first, second], 3).flatten(2, 3)
