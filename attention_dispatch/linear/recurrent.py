"""Linear attention one token at a time: its definition, and the quickest way to take a single token."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Tokens(NamedTuple):
    """Each is (batch, heads, length, dim). That of `beta` is 1, and that of `log_decay` 1 or the key's."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor | None
    beta: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        log_decay, beta = (None if x is None else change(x) for x in (self.log_decay, self.beta))
        return Tokens(change(self.query), change(self.key), change(self.value), log_decay, beta)


def as_tokens(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor | None = None, beta: Tensor | None = None
) -> Tokens:
    if log_decay is not None and log_decay.dim() == 1:
        log_decay = log_decay[:, None].expand(key.shape[:3])
    if log_decay is not None and log_decay.dim() == 3:
        log_decay = log_decay[..., None]
    return Tokens(query, key, value, log_decay, None if beta is None else beta[..., None])


def token_by_token(tokens: Tokens, state: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the last state, summed in the state's dtype."""
    query, key, value, log_decay, beta = tokens.map(lambda x: x.to(state.dtype))
    decays = None if log_decay is None else log_decay.exp()[..., None].unbind(2)
    betas = None if beta is None else beta.split(1, 2)
    outputs = []
    for token, (q, k, write) in enumerate(zip(*(x.split(1, 2) for x in (query, key, value)), strict=True)):
        if decays is not None:
            state = state * decays[token]
        if betas is not None:
            write = betas[token] * (write - k @ state)
        state = torch.addcmul(state, k.mT, write)
        outputs.append(q @ state)
    return (torch.cat(outputs, 2) * scale).to(tokens.value.dtype), state
