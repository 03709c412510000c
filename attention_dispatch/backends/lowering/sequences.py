"""What only our kernels take of a `Sequences` mask as it is, in the plain terms of other providers."""

from dataclasses import replace

import torch

from attention_dispatch.masks.tensors import index_grid
from attention_dispatch.masks.varlen import Alibi
from attention_dispatch.request import Request, without_unused_keys


def features_for_sdpa(request: Request) -> frozenset[str]:
    """ALiBi counts as a bias, except where torch's kernels would round that to 16 bits."""
    if type(request.score_mod) is Alibi and (request.query.is_cpu or request.query.itemsize > 2):
        return (request.features - {"score_mod"}) | {"bias"}
    return request.features


def lowered(request: Request) -> Request:
    """With zeros for unused keys and values, and ALiBi as a dense bias."""
    request = without_unused_keys(request)
    if type(alibi := request.score_mod) is not Alibi:
        return request
    sizes = alibi.sequences.batch, request.heads, request.q_len, request.k_len
    bias = alibi.bias(*index_grid(*sizes, request.device), torch.promote_types(request.dtype, torch.float32))
    return replace(request, score_mod=None, bias=bias if request.bias is None else bias + request.bias)
