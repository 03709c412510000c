"""Sparse attention in plain PyTorch: the kernels' explanation and oracle, and what runs without a GPU."""

import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.kernels.fp8 import emulated
from attention_dispatch.kernels.sparse.sparsity import (
    BLOCK,
    COUNT_SLACK,
    Sparsity,
    count_blocks,
    has_stand_ins,
)
from attention_dispatch.masks.band import Band


class Call(NamedTuple):
    """As a `Request`. `keep` is a key mask, (batch or 1, heads or 1, 1, k_len or 1)."""

    query: Tensor
    key: Tensor
    value: Tensor
    keep: Tensor | None
    scale: float
    band: Band


class Pooled(NamedTuple):
    """Each block's means over its visible tokens, in float32, for each query head.

    `log_counts` is the logarithm of their number. It is NaN where a mean is not finite; both are then 0.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    log_counts: Tensor


class Blocks(NamedTuple):
    """Bool (batch, heads, row blocks, key blocks). Some row sees a key of each `visible` block."""

    visible: Tensor
    skipped: Tensor


def pool(call: Call) -> Pooled:
    query, key, value, *_ = call
    shown = _in_blocks(_shown(call)[..., None])
    rows = _in_blocks(torch.ones_like(query[:1, :1, :, :1], dtype=torch.bool)).sum(3)
    counts = shown.sum(3)
    keys, values = (
        torch.where(shown, _in_blocks(_by_query_head(x, call)), 0).sum(3) / counts.clamp_min(1)
        for x in (key, value)
    )
    sound = keys.isfinite().all(3, keepdim=True) & values.isfinite().all(3, keepdim=True)
    means = (
        _in_blocks(query.float()).sum(3) / rows,
        torch.where(sound, keys, 0),
        torch.where(sound, values, 0),
    )
    rounded = (mean.to(query.dtype).float() for mean in means)
    return Pooled(*rounded, torch.where(sound, counts.float().log(), math.nan)[..., 0])  # type: ignore[call-arg]


def select(call: Call, pooled: Pooled, sparsity: Sparsity) -> Blocks:
    """Skips a row's lightest blocks, for as long as together they stay under its budget. Ties are kept."""
    q_len, k_len, device = call.query.shape[2], call.key.shape[2], call.query.device
    rows, keys = torch.arange(count_blocks(q_len), device=device)[:, None], _key_blocks(call)
    touched, whole = _in_band(call)
    log_counts = pooled.log_counts[:, :, None]
    visible = touched & (log_counts != -math.inf)
    logits = (pooled.query.double() @ pooled.key.double().mT).float() * call.scale + log_counts
    # The mean of a block on the band's edge holds keys that some rows can't see. It has no say in the choice.
    judged = visible & whole & logits.isfinite()
    gaps = (logits.masked_fill(~judged, -math.inf).amax(3, keepdim=True) - logits).masked_fill(~judged, 0)

    (first_row, end_row), (first_key, end_key) = map(sparsity.sparse_blocks, (q_len, k_len))
    optional = judged & (rows >= first_row) & (rows < end_row) & (keys >= first_key) & (keys < end_key)
    optional &= (keys != rows) & (visible.cumsum(3) > 1)
    # Under a causal mask, a block's first rows have their nearest keys in the block before the diagonal.
    upper = call.band.bounds(q_len, k_len)[1]
    optional &= ((keys - rows + 2) * BLOCK <= upper + 1) | (upper >= k_len)
    if sparsity.top_p is not None:
        weights = (-gaps).exp() * judged
        budget = (1 - sparsity.top_p) * weights.sum(3, keepdim=True)
    else:
        assert sparsity.density is not None
        weights = visible.float()
        budget = (1 - sparsity.density) * weights.sum(3, keepdim=True) + COUNT_SLACK
    ranked, order = gaps.sort(3, descending=True)
    over_budget = (weights * optional).gather(3, order).cumsum(3) >= budget
    return Blocks(visible, optional & (gaps > ranked.where(over_budget, 0).amax(3, keepdim=True)))


def attend(call: Call, sparsity: Sparsity, qk: str | None) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp. With `qk`, blocks that their rows see whole are rounded as in `fp8`."""
    with torch.autocast(call.query.device.type, enabled=False):
        pooled = pool(call)
        return _attend(call, pooled, select(call, pooled, sparsity), qk)


def _attend(call: Call, pooled: Pooled, blocks: Blocks, qk: str | None) -> tuple[Tensor, Tensor]:
    (batch, heads, q_len, _), k_len, device = call.query.shape, call.key.shape[2], call.query.device
    shown = _shown(call).expand(batch, heads, k_len)
    query = call.query.float()
    key, value = (torch.where(shown[..., None], _by_query_head(x, call), 0) for x in (call.key, call.value))
    indices = torch.arange(count_blocks(k_len) * BLOCK, device=device).view(-1, BLOCK)
    hidden = _in_blocks(~shown[..., None])[..., 0]
    kept = blocks.visible & ~blocks.skipped
    averaged = blocks.skipped & has_stand_ins(call.band)
    whole = kept & _in_band(call)[1] & ~hidden.any(3)[:, :, None]
    hidden = hidden | (indices >= k_len)
    whole_query, whole_key, whole_value = query, key, value
    if qk is not None:
        means = emulated.tile_means(key, call.query.dtype)
        if call.keep is None and call.band.is_open:
            means = emulated.sampled_mean(key, shown[..., None], (0, k_len), False).expand_as(means)
        whole_query, whole_key, whole_value = emulated.round_inputs(
            (query, key, value), qk, shown[..., None], means
        )
    key, value, whole_key, whole_value = map(_in_blocks, (key, value, whole_key, whole_value))

    out = call.query.new_empty((batch, heads, q_len, value.shape[4]))
    lse = query.new_empty((batch, heads, q_len))
    for b, h, block in itertools.product(range(batch), range(heads), range(count_blocks(q_len))):
        rows, at = slice(block * BLOCK, min(block * BLOCK + BLOCK, q_len)), (b, h, block)
        q = query[b, h, rows] * call.scale
        full, partial, skipped = (x.nonzero()[:, 0] for x in (whole[at], kept[at] & ~whole[at], averaged[at]))

        # A weight of zero would not hide a value that is NaN, so rows get that through their scores.
        edge_values = value[b, h, partial].flatten(0, 1)
        on_edge = q @ key[b, h, partial].flatten(0, 1).T + (edge_values * 0).sum(1)
        in_band = call.band.keeps(torch.arange(q_len, device=device)[rows, None], indices[partial].flatten())
        on_edge.masked_fill_(~in_band | hidden[b, h, partial].flatten(), -math.inf)

        inside = (whole_query[b, h, rows] * call.scale) @ whole_key[b, h, full].flatten(0, 1).T
        if k_len % BLOCK:
            inside[:, -BLOCK:].masked_fill_(hidden[b, h, full[-1:]].flatten(), -math.inf)
        if qk is not None and len(full):
            inside.unflatten(1, (-1, BLOCK)).add_((q @ means[b, h, full].T)[..., None])
            inside = emulated.round_scores(inside[None, None], -1.0)[0][0, 0]

        # A skipped block counts as its mean key and value, once for each of its keys.
        stand_ins = q @ pooled.key[b, h, skipped].T + pooled.log_counts[b, h, skipped]
        values = edge_values.nan_to_num(0, 0, 0), whole_value[b, h, full].flatten(0, 1)
        out[b, h, rows], lse[b, h, rows] = _mix(
            torch.cat([on_edge, inside, stand_ins], 1), torch.cat([*values, pooled.value[b, h, skipped]])
        )
    return out, lse


def _mix(scores: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """A row with no key gives zeros and -inf."""
    if not scores.shape[1]:
        return scores @ values, scores.sum(1) - math.inf
    row_max = scores.amax(1, keepdim=True).clamp_min(torch.finfo(scores.dtype).min)
    weights = scores.sub_(row_max).exp_()
    row_sum = weights.sum(1, keepdim=True)
    return weights @ values / row_sum.clamp_min(1), (row_max + row_sum.log())[:, 0]


def _in_blocks(x: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, -x.shape[2] % BLOCK)).unflatten(2, (-1, BLOCK))


def _by_query_head(x: Tensor, call: Call) -> Tensor:
    return x.float().repeat_interleave(call.query.shape[1] // x.shape[1], 1)


def _shown(call: Call) -> Tensor:
    """Bool (batch or 1, heads or 1, k_len)."""
    everything = torch.ones((1, 1, call.key.shape[2]), dtype=torch.bool, device=call.key.device)
    return everything if call.keep is None else everything & call.keep[:, :, 0]


def _key_blocks(call: Call) -> Tensor:
    return torch.arange(count_blocks(call.key.shape[2]), device=call.key.device)


def _in_band(call: Call) -> tuple[Tensor, Tensor]:
    """The blocks that the band touches, and those that it holds whole."""
    q_len, k_len = call.query.shape[2], call.key.shape[2]
    lower, upper = call.band.bounds(q_len, k_len)
    row, key = torch.arange(0, q_len, BLOCK, device=call.key.device)[:, None], _key_blocks(call) * BLOCK
    least, most = key - (row + BLOCK).clamp(max=q_len) + 1, (key + BLOCK).clamp(max=k_len) - 1 - row
    return least.clamp(min=lower) <= most.clamp(max=upper), (least >= lower) & (most <= upper)
