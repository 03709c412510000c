"""Attention in float64, written without the package, and the error measure that tests use."""

import math

import torch


def attention(q, k, v, *, keep=None, bias=None, causal=False, scale=None, softcap=None, sinks=None):
    """Returns (out, lse). Differentiable; a row with no key gives zeros and -inf."""
    q, k, v = q.double(), k.double(), v.double()
    if k.dim() > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.double()
    if keep is not None:
        scores = scores.masked_fill(~keep, -math.inf)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., : k.shape[-2]]
    return weights @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def relative_error(actual, expected):
    """‖actual − expected‖ / ‖expected‖. A NaN stays a NaN, so it fails any `<`."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-30)).item()
