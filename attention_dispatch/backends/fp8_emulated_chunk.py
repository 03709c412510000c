"""One chunk of rows for `fp8_emulated`: the 8-bit result, carrying the gradients that `fp8` would give."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels import emulated
from attention_dispatch.masks.dense import visible
from attention_dispatch.request import Request


class Chunk(NamedTuple):
    """Some rows of a call. `exact` is float32 (query, key, value), with zeros at keys that no row sees."""

    rows: slice
    exact: tuple[Tensor, ...]
    rounded: emulated.Rounded
    bias: Tensor | None
    sinks: Tensor | None


def kept_in(request: Request, rows: slice, bias: Tensor | None) -> Tensor:
    """`bias` is cut to `rows`. As in the kernels, its lowest values hide their keys outright."""
    sizes = request.batch, request.heads, request.q_len, request.k_len
    keep = visible(request.band, request.structure, request.keep, *sizes, request.device, rows=rows)
    if keep is None:
        keep = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=request.device)
    return keep if bias is None else keep & ~(bias <= max(torch.finfo(bias.dtype).min, -2e38))


def _multiply(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """The query heads that share a key head are stacked as rows, so keys are never repeated."""
    batch, heads, rows, inner = by_head.shape
    return (by_head.reshape(batch, by_kv_head.shape[1], -1, inner) @ by_kv_head).reshape(
        batch, heads, rows, -1
    )


def _scores(request: Request, products: Tensor, bias: Tensor | None, keep: Tensor) -> Tensor:
    scores = products * request.scale
    if request.softcap is not None:
        scores = request.softcap * torch.tanh(scores / request.softcap)
    return torch.where(keep, scores if bias is None else scores + bias.float(), -math.inf)


def attend(request: Request, chunk: Chunk, repair_tau: float) -> tuple[Tensor, Tensor]:
    query, key, value = chunk.exact
    rounded, keep = chunk.rounded, kept_in(request, chunk.rows, chunk.bias)
    factors = None
    if request.dropout_p > 0:
        factors = F.dropout(query.new_ones((*query.shape[:3], request.k_len)), request.dropout_p)
    if (
        repair_tau < 0
    ):  # Rounding passes gradients straight through. After a repair, backward sees none of it.
        query = rounded.query + _gradient_of(query)
        key, value = rounded.key + rounded.mean + _gradient_of(key), rounded.value + _gradient_of(value)
    smooth_scores = None
    if request.needs_grad or repair_tau >= 0:
        smooth_scores = _scores(request, _multiply(query, key.mT), chunk.bias, keep)

    with torch.no_grad():
        products = _multiply(rounded.query, rounded.key.mT) + _multiply(query, rounded.mean.mT)
        scores, repaired = emulated.round_scores(_scores(request, products, chunk.bias, keep), repair_tau)
        if repaired is not None and smooth_scores is not None:
            scores = torch.where(repaired, smooth_scores, scores)
        weights, lse = _softmax(scores, chunk.sinks)
        weights = weights if factors is None else weights * factors
        if repaired is None:
            out = _multiply(weights, rounded.value)
        else:
            out = _multiply(weights * repaired, value) + _multiply(weights * ~repaired, rounded.value)
    if smooth_scores is None or not request.needs_grad:
        return out, lse[..., 0]

    # As in the kernels' backward, weights are replayed against the 8-bit log-sum-exp and output.
    level = lse.masked_fill(lse == -math.inf, 0)
    exponents = smooth_scores - level
    weights = (exponents if chunk.bias is None else exponents.clamp_max(emulated.LN_2)).exp()
    total = weights.sum(3, keepdim=True)
    if chunk.sinks is not None:
        total = total + (chunk.sinks.float()[:, None, None] - level).exp()
    mixed = _multiply(weights if factors is None else weights * factors, value)
    return out + _gradient_of(mixed - out * total), (lse + _gradient_of(total))[..., 0]


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp. A row with no key gets zeros and -inf."""
    top = scores.amax(3, keepdim=True)
    if sinks is not None:
        sinks = sinks.float()[:, None, None]
        top = torch.maximum(top, sinks)
    top = top.masked_fill(top == -math.inf, 0)
    weights = (scores - top).exp()
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else (sinks - top).exp())
    return weights / total.masked_fill(total == 0, 1), top + total.log()


def _gradient_of(x: Tensor) -> Tensor:
    """Zeros that pass their gradient on to `x`."""
    return x - x.detach()
