"""Linear attention by its definition, in float64. It shares no code with any provider."""

import torch
from torch import Tensor


def recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    initial_state: Tensor,
    scale: float,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    bonus: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the last state of a batch of sequences, from float64 inputs. Differentiable."""
    decay = torch.ones_like(key)
    if log_decay is not None:
        sizes = {1: (-1, 1, 1), 3: (*log_decay.shape, 1), 4: log_decay.shape}[log_decay.dim()]
        decay = decay * log_decay.exp().reshape(sizes)
    strength = torch.ones_like(key[..., :1]) if beta is None else beta[..., None]
    by_token = (query, key, value, decay, strength, *(low_rank or ()))
    state, outputs = initial_state, []
    for q, k, v, d, s, *factors in zip(*(x.unbind(2) for x in by_token), strict=True):
        old = state
        state = d[..., None] * old
        if factors:
            a, b = factors
            state = state + _outer(b, _read(a, old))
        state = state + _outer(k, v if beta is None else s * (v - _read(k, state)))
        outputs.append(scale * _read(q, state if bonus is None else old + _outer(bonus * k, v)))
    return torch.stack(outputs, 2), state


def _read(vector: Tensor, state: Tensor) -> Tensor:
    return (vector[..., None] * state).sum(-2)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., None] * right[..., None, :]
