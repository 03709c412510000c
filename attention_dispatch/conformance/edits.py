"""What cases do to a plain call: its layout, its values and its arguments. Masks are in `mask_edits`."""

from collections.abc import Callable

import torch
from torch import Tensor

from attention_dispatch.conformance.calls import CaseCall, Edit, parametrised


def as_blhd(x: Tensor) -> Tensor:
    """Stored as (batch, length, heads, dim), as most models have it."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


@parametrised
def _each_input(call: CaseCall, change: Callable[[Tensor], Tensor]) -> None:
    call.map_qkv(change)


transposed = _each_input(as_blhd)
last_stride_2 = _each_input(lambda x: torch.stack([x, -x], -1)[..., 0])
unaligned = _each_input(lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape))
no_batch = _each_input(lambda x: x[0])
two_batch_dims = _each_input(lambda x: x.unflatten(1, (2, -1)))


def fused(call: CaseCall) -> None:
    """Views of one projection's output."""
    qkv_bl3hd = torch.stack([x.transpose(1, 2) for x in call.qkv], 2)
    call.query, call.key, call.value = (x.transpose(1, 2) for x in qkv_bl3hd.unbind(2))


def unaligned_stride(dim: int) -> Edit:
    """A gap of 4 elements after each batch row (0) or head (1), so that every other one starts unaligned."""
    return _each_input(lambda x: torch.nn.functional.pad(x.flatten(dim + 1), (0, 4))[..., :-4].view(x.shape))


def cache_slice(call: CaseCall) -> None:
    """Keys and values as the filled part of a cache. A read past the end meets NaN."""
    keys, values = (torch.cat([x, torch.full_like(x, torch.nan)], 2) for x in (call.key, call.value))
    call.key, call.value = keys[:, :, : call.k_len], values[:, :, : call.k_len]


def shared_keys(call: CaseCall) -> None:
    call.key, call.value = call.key[:1], call.value[:1]


def expanded_keys(call: CaseCall) -> None:
    call.key, call.value = (x[:1, :1].expand_as(x) for x in (call.key, call.value))


def mixed_under_autocast(call: CaseCall) -> None:
    call.query, call.key, call.autocast = call.query.float(), call.key.float(), True


def sharp_queries(call: CaseCall) -> None:
    call.query = call.query * 3


def offset_values(call: CaseCall) -> None:
    """Zero-mean values would hide the bias of a sum that truncates."""
    call.value = call.value + 1


def dominant_key(call: CaseCall) -> None:
    """The first key scores about 7 for every query, and so takes most of the weight."""
    call.query[..., 0] = 4
    call.key[..., 0] = 0
    call.key[..., 0, 0] = 7 * call.query.shape[-1] ** 0.5 / 4


@parametrised
def _fill(call: CaseCall, name: str, index: tuple[object, ...], number: float) -> None:
    getattr(call, name)[index] = number


zero_value_channel = _fill("value", (..., 3), 0)
zero_value_head = _fill("value", (slice(None), 1), 0)
zero_query_block = _fill("query", (..., slice(256), slice(None)), 0)
nan_query = _fill("query", (0, 0, 5, 3), torch.nan)
nan_key = _fill("key", (0, 0, 205, 3), torch.nan)


def opposed(call: CaseCall) -> None:
    """Every score lies far below zero, where exp(-lse) overflows."""
    call.query, call.key = 4 + 0.1 * call.query, -4 + 0.1 * call.key


def far_opposed(call: CaseCall) -> None:
    """A log-sum-exp near -29,000, of which float32 keeps three decimals."""
    call.query, call.key = call.query + 60, call.key - 60


def huge_equal_scores(call: CaseCall) -> None:
    """One rounding between a score and its row's maximum is enough to overflow the exponential."""
    call.query, call.key = torch.full_like(call.query, 3e4), torch.full_like(call.key, 3e4)


def offset_keys(call: CaseCall) -> None:
    call.key = call.key + 10 * call.normal(call.key.shape[-1])


def outlier_channels(call: CaseCall) -> None:
    call.query[..., :4] += 60
    call.key[..., :4] += 200


def gradient_of_sum(call: CaseCall) -> None:
    """The gradient of `out.sum()` has stride 0."""
    call.edit_grad_out = lambda grad_out: grad_out.new_ones(()).expand_as(grad_out)


def loss_scale(call: CaseCall) -> None:
    call.edit_grad_out = lambda grad_out: grad_out.clamp(-6, 6) * 1e4


@parametrised
def passing(call: CaseCall, **arguments: float) -> None:
    """Arguments that the reference takes under the same names."""
    call.arguments |= arguments
    call.meaning |= arguments


def sinks(call: CaseCall) -> None:
    # Near the rows' log-sum-exp, so that they take a share of the weight that can't be missed.
    call.arguments["sinks"] = call.meaning["sinks"] = 5 + call.normal(call.query.shape[1]).float()


def _by_distance(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor) -> Tensor:
    return score - (q_idx - k_idx).abs() * (1 + h + b) / 64


def score_mod(call: CaseCall) -> None:
    b = torch.arange(call.batch, device=call.device).view(-1, 1, 1, 1)
    h = torch.arange(call.query.shape[1], device=call.device).view(-1, 1, 1)
    call.arguments["score_mod"] = _by_distance
    call.meaning["edit_scores"] = lambda scores: _by_distance(scores, b, h, *call.indices())


@parametrised
def dropout(call: CaseCall, p: float) -> None:
    """With the identity for values, the output is the matrix of weights, and shows which were dropped."""
    call.query = call.query / 4  # No weight is so small that it rounds to zero.
    call.value = torch.eye(call.k_len).to(call.value).expand_as(call.value).contiguous()
    call.arguments["dropout_p"] = p
