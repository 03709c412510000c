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
    low_rank_a: Tensor | None
    low_rank_b: Tensor | None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Tokens":
        extras = (None if x is None else change(x) for x in self[3:])
        return Tokens(change(self.query), change(self.key), change(self.value), *extras)


def as_tokens(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> Tokens:
    if log_decay is not None and log_decay.dim() == 1:
        log_decay = log_decay[:, None].expand(key.shape[:3])
    if log_decay is not None and log_decay.dim() == 3:
        log_decay = log_decay[..., None]
    a, b = low_rank or (None, None)
    return Tokens(query, key, value, log_decay, None if beta is None else beta[..., None], a, b)


def token_by_token(
    tokens: Tokens, state: Tensor, scale: float, bonus: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the last state, summed in the state's dtype."""
    query, key, value, log_decay, beta, a, b = tokens.map(lambda x: x.to(state.dtype))
    decays = None if log_decay is None else log_decay.exp()[..., None].unbind(2)
    betas = None if beta is None else beta.split(1, 2)
    factors = None if a is None or b is None else (a.split(1, 2), b.mT.split(1, 3))
    outputs = []
    for token, (q, k, v) in enumerate(zip(*(x.split(1, 2) for x in (query, key, value)), strict=True)):
        before = state
        if decays is not None:
            state = state * decays[token]
        if factors is not None:
            state = torch.addcmul(state, factors[1][token], factors[0][token] @ before)
        state = torch.addcmul(state, k.mT, v if betas is None else betas[token] * (v - k @ state))
        if bonus is None:
            outputs.append(q @ state)
        else:
            outputs.append(torch.addcmul(q @ before, (q * bonus[:, None].to(q.dtype)) @ k.mT, v))
    return (torch.cat(outputs, 2) * scale).to(tokens.value.dtype), state
