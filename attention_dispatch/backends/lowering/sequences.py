"""What only our kernels take of a `Sequences` mask as it is, in the plain terms of other providers."""

from dataclasses import replace

import torch
from torch import Tensor

from attention_dispatch.compat.tracing import is_jit_tracing
from attention_dispatch.masks.constructors import is_readable
from attention_dispatch.masks.tensors import index_grid, moved
from attention_dispatch.masks.varlen import Alibi, Sequences
from attention_dispatch.request import Request, without_unused_keys


def features_for_sdpa(request: Request) -> frozenset[str]:
    """ALiBi counts as a bias, except where torch's kernels would round that to 16 bits."""
    if type(request.score_mod) is Alibi and (request.query.is_cpu or request.query.itemsize > 2):
        return (request.features - {"score_mod"}) | {"bias"}
    return request.features


def without_unused_tokens(request: Request) -> Request:
    """For a provider that makes the mask dense, where a NaN past the last offset would spread."""
    mask = request.structure
    if type(mask) is not Sequences:
        return request
    request, (offsets, key_offsets, *_) = without_unused_keys(request), mask.vectors
    if offsets is None or key_offsets is None:
        return request
    (query,) = _cleared_past(offsets, request.query)
    key, value = request.key, request.value
    if not mask.has_unused_keys:
        key, value = _cleared_past(key_offsets, key, value)
    return replace(request, query=query, key=key, value=value)


def _cleared_past(offsets: Tensor, *tensors: Tensor) -> list[Tensor]:
    length, device = tensors[0].shape[2], tensors[0].device
    end = offsets.max()  # Zeros may pad them.
    if is_readable(offsets) and not is_jit_tracing() and int(end) >= length:
        return [*tensors]
    used = torch.arange(length, device=device)[:, None] < moved(end, device)
    return [torch.where(used, x, 0) for x in tensors]


def lowered(request: Request) -> Request:
    """With zeros for unused tokens, and ALiBi as a dense bias."""
    request = without_unused_tokens(request)
    if type(alibi := request.score_mod) is not Alibi:
        return request
    sizes = alibi.sequences.batch, request.heads, request.q_len, request.k_len
    bias = alibi.bias(*index_grid(*sizes, request.device), torch.promote_types(request.dtype, torch.float32))
    return replace(request, score_mod=None, bias=bias if request.bias is None else bias + request.bias)
