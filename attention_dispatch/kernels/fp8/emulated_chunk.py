"""One chunk of rows for `fp8_emulated`: the 8-bit result, carrying the gradients that `fp8` would give."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels.fp8 import emulated
from attention_dispatch.kernels.problem import TILE_KEYS
from attention_dispatch.masks.dense import visible
from attention_dispatch.request import Request


class Chunk(NamedTuple):
    """Some rows of a call, in float32."""

    rows: slice
    query: Tensor
    query_8bit: Tensor
    bias: Tensor | None
    sinks: Tensor | None


class Keys(NamedTuple):
    """What all chunks share, in float32, with zeros at the keys that no row sees.

    The 8-bit keys lack their tiles' `means`. The backward reads the `replayed` ones, which lack `mean`.
    """

    key: Tensor
    value: Tensor
    key_8bit: Tensor
    value_8bit: Tensor
    means: Tensor
    replayed_key: Tensor
    replayed_value: Tensor
    mean: Tensor
    uneven: Tensor | None  # Only where rows differ.

    @property
    def rows_differ(self) -> bool:
        return self.uneven is not None


def kept_in(request: Request, rows: slice, bias: Tensor | None) -> Tensor:
    """`bias` is cut to `rows`. Its minimum hides keys as in `kernels/tiles/analyse.py`."""
    sizes = request.batch, request.heads, request.q_len, request.k_len
    keep = visible(request.band, request.structure, request.keep, *sizes, request.device, rows=rows)
    if keep is None:
        keep = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=request.device)
    keep = keep.expand(-1, -1, -1, request.k_len)
    if bias is None:
        return keep
    above, finite = keep & ~(bias <= torch.finfo(bias.dtype).min), keep & ~(bias.float() == -math.inf)
    if bias.dtype != torch.float16:
        return above & finite
    alone = request.band.is_open and request.structure is None
    return torch.where(above.any(3, keepdim=True), above, finite) if alone else finite


def _multiply(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """The query heads that share a key head are stacked as rows, so keys are never repeated."""
    batch, heads, rows, inner = by_head.shape
    stacked = by_head.reshape(batch, by_kv_head.shape[1], -1, inner)
    return (stacked @ by_kv_head).reshape(batch, heads, rows, -1)


def _scores(request: Request, products: Tensor, bias: Tensor | None, keep: Tensor) -> Tensor:
    scores = products * request.scale
    if request.softcap is not None:
        scores = request.softcap * torch.tanh(scores / request.softcap)
    return torch.where(keep, scores if bias is None else scores + bias.float(), -math.inf)


def attend(request: Request, chunk: Chunk, keys: Keys, repair_tau: float) -> tuple[Tensor, Tensor]:
    keep = kept_in(request, chunk.rows, chunk.bias).expand(-1, -1, chunk.query.shape[2], -1)
    factors = None
    if request.dropout_p > 0:
        factors = F.dropout(chunk.query.new_ones((*chunk.query.shape[:3], request.k_len)), request.dropout_p)
    with torch.no_grad():
        out, lse = _forward(request, chunk, keys, keep, factors, repair_tau)
    if not request.needs_grad:
        return out, lse[..., 0]

    # As in the kernels' backward, weights are replayed against the 8-bit log-sum-exp and output.
    query = chunk.query
    if repair_tau < 0 and not keys.rows_differ:
        query = chunk.query_8bit.to(request.dtype).float() + _gradient_of(query)
    key, value = keys.replayed_key + _gradient_of(keys.key), keys.replayed_value + _gradient_of(keys.value)
    scores = _scores(request, _multiply(query, key.mT), chunk.bias, keep)
    offset = _multiply(chunk.query, keys.mean.mT) * request.scale
    replayed_out, level = out, lse
    if keys.uneven is not None:
        with torch.no_grad():
            redone = keys.uneven.repeat_interleave(request.heads // request.kv_heads, 1)
            weights, exact_lse = _softmax(scores, chunk.sinks)
            exact_out = _multiply(weights if factors is None else weights * factors, value)
            replayed_out, level = torch.where(redone, exact_out, out), torch.where(redone, exact_lse, lse)
    level = level.masked_fill(lse == -math.inf, 0)
    weights = ((scores - (level - offset)).detach().clamp_max(0) + _gradient_of(scores)).exp()
    row_sum, key_share = weights.sum(3, keepdim=True), (lse > -math.inf).float()
    if chunk.sinks is not None:
        sink_weights = (chunk.sinks.float()[:, None, None] - level).exp()
        row_sum, key_share = row_sum + sink_weights, key_share * (1 - sink_weights.detach())
    mixed = _multiply(weights if factors is None else weights * factors, value)
    mixed = mixed - replayed_out * row_sum + replayed_out * (1 - key_share) * offset
    return out + _gradient_of(mixed), (lse + _gradient_of(row_sum + key_share * offset))[..., 0]


def _forward(
    request: Request, chunk: Chunk, keys: Keys, keep: Tensor, factors: Tensor | None, repair_tau: float
) -> tuple[Tensor, Tensor]:
    offsets = _multiply(chunk.query, keys.means.mT).repeat_interleave(TILE_KEYS, 3)[..., : request.k_len]
    products = _multiply(chunk.query_8bit, keys.key_8bit.mT) + offsets
    exact = emulated.in_partial_tiles(keep, chunk.bias) if keys.rows_differ else None
    whole = keep if exact is None else keep & ~exact
    scores, repaired = emulated.round_scores(_scores(request, products, chunk.bias, whole), repair_tau)
    if repaired is not None:
        exact = repaired if exact is None else exact | repaired
    if exact is not None:
        exact_scores = _scores(request, _multiply(chunk.query, keys.key.mT), chunk.bias, keep)
        scores = torch.where(exact, exact_scores, scores)
    weights, lse = _softmax(scores, chunk.sinks)
    weights = weights if factors is None else weights * factors
    if exact is None:
        return _mix(weights, keys.value_8bit, keep), lse
    return _mix(weights, keys.value, keep & exact) + _mix(weights, keys.value_8bit, keep & ~exact), lse


def _mix(weights: Tensor, values: Tensor, counted: Tensor) -> Tensor:
    """A value that is not finite makes NaN of the rows that count it, and of no others."""
    spoilt = (values - values).sum(3, keepdim=True).repeat_interleave(weights.shape[1] // values.shape[1], 1)
    return _multiply(torch.where(counted, weights + spoilt.mT, 0), values.nan_to_num(0, 0, 0))


def _softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and log-sum-exp. A row with no key gets zeros and -inf."""
    row_max = scores.amax(3, keepdim=True)
    if sinks is not None:
        sinks = sinks.float()[:, None, None]
        row_max = torch.maximum(row_max, sinks)
    row_max = row_max.masked_fill(row_max == -math.inf, 0)
    weights = (scores - row_max).exp()
    row_sum = weights.sum(3, keepdim=True) + (0 if sinks is None else (sinks - row_max).exp())
    return weights / row_sum.masked_fill(row_sum == 0, 1), row_max + row_sum.log()


def _gradient_of(x: Tensor) -> Tensor:
    """Zeros that pass their gradient on to `x`, where it is finite."""
    return (x - x.detach()).nan_to_num(0)
