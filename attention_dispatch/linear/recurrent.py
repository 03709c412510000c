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
    decays = None if log_decay is None else log_decay.to(state.dtype).exp()[..., None].unbind(2)
    betas = None if beta is None else beta.to(state.dtype).split(1, 2)
    outputs = []
    for token, (q, k, write) in enumerate(zip(*(x.split(1, 2) for x in (query, key, value)), strict=True)):
        if decays is not None:
            state = state * decays[token]
        if betas is not None:
            write = betas[token] * (write - k @ state)
        state = torch.addcmul(state, k.mT, write)
        outputs.append(q @ state)
    return (torch.cat(outputs, 2) * scale).to(out_dtype), state
