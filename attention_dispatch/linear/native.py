"""Linear attention in plain PyTorch, for any call on any device."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import torch

from attention_dispatch.linear.chunked import chunk_by_chunk
from attention_dispatch.linear.recurrent import Tokens, as_tokens, token_by_token
from attention_dispatch.linear.request import LinearRequest, LinearResult
from attention_dispatch.linear.rewrites import Run, without_beta, without_bonus

FEATURES = frozenset({"low_rank", "bonus"})


def decline(request: LinearRequest, options: None) -> str | None:
    return None


def run(request: LinearRequest, options: None) -> LinearResult:
    key, value = request.key, request.value
    if key.numel() == 0 or value.numel() == 0:
        nothing = sum(x.flatten()[:0].sum() for x in request.tensors.values())  # Keeps them in the graph.
        return LinearResult(torch.zeros_like(value) + nothing, _initial_state(request).clone())
    if key.shape[2] == 1 and request.offsets is None and not request.needs_grad:  # Decoding needs no rewrite.
        state = _initial_state(request)
        return LinearResult(*token_by_token(_tokens(request), state, request.scale, request.bonus))
    return _run(request)


def _run(request: LinearRequest) -> LinearResult:
    if request.bonus is not None:
        return _rewritten(without_bonus, request)
    if request.low_rank is not None and request.beta is not None:
        return _rewritten(without_beta, request)
    tokens, state = _tokens(request), _initial_state(request)
    if request.offsets is None:
        return LinearResult(*_attend(tokens, state, request.scale))
    return LinearResult(*_attend_packed(tokens, state, request.scale, request.offsets))


def _rewritten(rewrite: Callable[[Run, LinearRequest], LinearResult], request: LinearRequest) -> LinearResult:
    """Widened first, so that only the output is rounded to 16 bits."""
    query, key, value = (x.to(request.state_dtype) for x in (request.query, request.key, request.value))
    out, state = rewrite(_run, replace(request, query=query, key=key, value=value))
    return LinearResult(out.to(request.value.dtype), state)


def _tokens(request: LinearRequest) -> Tokens:
    return as_tokens(
        request.query, request.key, request.value, request.log_decay, request.beta, request.low_rank
    )


def _initial_state(request: LinearRequest) -> torch.Tensor:
    if request.initial_state is not None:
        return request.initial_state
    return request.key.new_zeros(request.state_shape, dtype=request.state_dtype)


def _attend(tokens: Tokens, state: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    attend = token_by_token if tokens.query.shape[2] == 1 else chunk_by_chunk
    return attend(tokens, state, scale)


def _attend_packed(
    tokens: Tokens, state: torch.Tensor, scale: float, offsets: tuple[int, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run documents of like length as one batch. Padding at most doubles the work, and batches are few."""
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    batches = defaultdict(list)
    for document, length in enumerate(lengths):
        batches[max(length - 1, 0).bit_length()].append(document)

    outputs, states, sources, order = [], [], [], []
    for documents in batches.values():
        steps = torch.arange(max(1, *(lengths[document] for document in documents)))
        source = torch.tensor([offsets[document] for document in documents])[:, None] + steps
        is_token = steps < torch.tensor([lengths[document] for document in documents])[:, None]
        index, is_padding = (source * is_token).to(state.device), ~is_token.to(state.device)[..., None]
        padded = tokens.map(lambda x: x[0][:, index].masked_fill(is_padding, 0).transpose(0, 1))  # noqa: B023
        out, last = _attend(padded, state[documents], scale)
        outputs.append(out.transpose(0, 1).flatten(1, 2))
        states.append(last)
        sources.append(source.masked_fill(~is_token, offsets[-1]).flatten())
        order += documents
    positions = torch.cat(sources).argsort()[: offsets[-1]].to(state.device)
    return torch.cat(outputs, 1)[None, :, positions], torch.cat(states)[torch.tensor(order).argsort()]
