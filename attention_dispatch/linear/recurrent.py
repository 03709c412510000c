"""Linear attention one token at a time: its definition, and the quickest way to take a single token."""

import torch


def decay_per_token(log_decay: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Any form of `log_decay` as (batch, heads, length, 1 or key_dim)."""
    if log_decay.dim() == 1:
        return log_decay[:, None, None].expand(*key.shape[:3], 1)
    return log_decay[..., None] if log_decay.dim() == 3 else log_decay


def token_by_token(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor | None,
    beta: torch.Tensor | None,
    state: torch.Tensor,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the last state, summed in the state's dtype. `log_decay` and `beta` are 4-D too."""
    out_dtype = value.dtype
    query, key, value = (x.to(state.dtype) for x in (query, key, value))
    decay = None if log_decay is None else log_decay.to(state.dtype).exp().mT
    beta = None if beta is None else beta.to(state.dtype)
    key_columns = key.mT
    outputs = []
    for token in range(query.shape[2]):
        write = value.narrow(2, token, 1)
        if decay is not None:
            state = state * decay.narrow(3, token, 1)
        if beta is not None:
            write = beta.narrow(2, token, 1) * (write - key.narrow(2, token, 1) @ state)
        state = torch.addcmul(state, key_columns.narrow(3, token, 1), write)
        outputs.append(query.narrow(2, token, 1) @ state)
    return (torch.cat(outputs, 2) * scale).to(out_dtype), state
