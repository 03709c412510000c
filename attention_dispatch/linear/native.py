"""Linear attention in plain PyTorch, for any call on any device."""

import itertools
from collections import defaultdict

import torch

from attention_dispatch.linear.chunked import chunk_by_chunk
from attention_dispatch.linear.recurrent import Tokens, as_tokens, token_by_token
from attention_dispatch.linear.request import LinearRequest, LinearResult


def decline(request: LinearRequest, options: None) -> str | None:
    return None


def run(request: LinearRequest, options: None) -> LinearResult:
    key, value, state = request.key, request.value, request.initial_state
    if state is None:
        state = key.new_zeros(request.state_shape, dtype=request.state_dtype)
    if key.numel() == 0 or value.numel() == 0:
        nothing = sum(x.flatten()[:0].sum() for x in request.tensors.values())  # Keeps them in the graph.
        return LinearResult(torch.zeros_like(value) + nothing, state.clone())

    tokens = as_tokens(request.query, key, value, request.log_decay, request.beta)
    if request.offsets is None:
        return LinearResult(*_attend(tokens, state, request.scale))
    return LinearResult(*_attend_packed(tokens, state, request.scale, request.offsets))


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
