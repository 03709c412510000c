"""Attention in float64. It shares no code with any provider, so that it can't share a fault."""

import math
from collections.abc import Callable

import torch


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    keep: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    edit_scores: Callable[[torch.Tensor], torch.Tensor] | None = None,
    sinks: torch.Tensor | None = None,
    dropout_factors: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns (out, lse), both differentiable. A row with no key gives zeros and -inf."""
    query, key, value = query.double(), key.double(), value.double()
    if 1 < key.shape[-3] < query.shape[-3]:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if edit_scores is not None:
        scores = edit_scores(scores)
    if bias is not None:
        scores = scores + bias.double()
    if keep is not None:
        scores = torch.where(keep, scores, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = scores.isneginf().all(-1, keepdim=True)
    scores = torch.where(empty, 0, scores)  # Keeps NaN out of the gradients.
    weights = torch.where(empty, 0, scores.softmax(-1))[..., : key.shape[-2]]
    if dropout_factors is not None:
        weights = weights * dropout_factors
    return weights @ value, torch.where(empty[..., 0], -math.inf, scores.logsumexp(-1))


def attention_by_head(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """As `attention`, a few heads at a time, for keys too long to hold in float64.

    A bool `mask` has one head, and a bias has them all.
    """
    group = query.shape[1] // key.shape[1]
    step = max(2**24 // (key[:, 0].numel() * group), 1)
    splits = query.split(step * group, 1), key.split(step, 1), value.split(step, 1)
    if mask is not None and mask.is_floating_point():
        biases = mask.split(step * group, 1)
        parts = [attention(q, k, v, bias=bias) for q, k, v, bias in zip(*splits, biases, strict=True)]
    else:
        parts = [attention(q, k, v, keep=mask) for q, k, v in zip(*splits, strict=True)]
    return torch.cat([out for out, _ in parts], 1), torch.cat([lse for _, lse in parts], 1)


def sample_rows(q_len: int, device: torch.device) -> torch.Tensor:
    """Up to 64 query rows, spread evenly from the first to the last."""
    return torch.linspace(0, q_len - 1, min(q_len, 64), dtype=torch.float64).round().long().to(device)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """‖actual − expected‖ / ‖expected‖."""
    return ((actual.double() - expected).norm() / expected.norm().clamp_min(1e-30)).item()
