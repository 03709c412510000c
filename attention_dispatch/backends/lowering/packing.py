"""Key masks and documents as variable-length calls."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attention_dispatch.backends.lowering import ranges
from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall
from attention_dispatch.backends.lowering.tensors import MAX_GRID, nothing_seen
from attention_dispatch.masks.band import Band
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.kinds import Documents, Packed
from attention_dispatch.masks.varlen import Sequences
from attention_dispatch.request import Request


class Labels(NamedTuple):
    """A query sees the kept keys with its own id. Each is (batch, length), perhaps expanded."""

    q_ids: Tensor
    k_ids: Tensor
    keep: Tensor


def packable(request: Request) -> bool:
    """Whether the mask is made of documents, a key mask and a band, whatever its tensors hold."""
    structure, keep, band = request.structure, request.keep, request.band
    return (
        request.bias is None
        and (structure is None or isinstance(structure, (Documents, Packed)) or _only_divides(structure))
        and (keep is None or keep.shape[1] == keep.shape[2] == 1)
        and (band.upper is not None or band.lower is None)
    )


def _only_divides(mask: Mask) -> bool:
    return isinstance(mask, Sequences) and mask.left is None and mask.right is None


def needs(request: Request) -> set[str]:
    """The features that `attend_packed` may call on."""
    structure, band = request.structure, request.band
    if band.is_open:
        return {"open"}
    aligned = band.upper == 0 and request.q_len == request.k_len
    if isinstance(structure, Documents):
        aligned = aligned and structure.ids is structure.key_ids
    elif isinstance(structure, Packed):
        aligned = aligned and structure.cu_seqlens is structure.key_cu_seqlens
    elif isinstance(structure, Sequences):
        offsets, key_offsets, *used = structure.vectors
        aligned = aligned and offsets is key_offsets and all([x is None for x in used])
    needed = {"causal" if band.lower is None else "window"}
    if not aligned or (band.lower is not None and (request.keep is not None or type(structure) is Documents)):
        return needed | {"open", "offset"}
    return needed if request.keep is None else needed | {"open"}


def labels(request: Request) -> Labels:
    q_ids, k_ids = document_ids(request.structure, request)
    keep = k_ids.new_ones(1, 1, dtype=torch.bool) if request.keep is None else request.keep[:, 0, 0]
    return Labels(q_ids, k_ids, keep.expand_as(k_ids))


def document_ids(mask: Mask | None, request: Request) -> tuple[Tensor, Tensor]:
    """The ids of the queries and of the keys. With no mask, each row of the batch is one document."""
    device = request.device
    if isinstance(mask, Documents):
        q_ids, k_ids = mask.ids.to(device), mask.key_ids.to(device)
    elif isinstance(mask, Packed):
        q_ids = _run_numbers(mask.cu_seqlens.to(device), request.q_len, outside=-1)
        k_ids = _run_numbers(mask.key_cu_seqlens.to(device), request.k_len, outside=-2)
    elif isinstance(mask, Sequences):
        q_ids, k_ids = mask.ids(request.q_len, request.k_len, device)
    else:
        q_ids = k_ids = torch.zeros(1, 1, dtype=torch.int64, device=device)
    return q_ids.expand(request.batch, request.q_len), k_ids.expand(request.batch, request.k_len)


def _run_numbers(offsets: Tensor, length: int, outside: int) -> Tensor:
    numbers = torch.bucketize(torch.arange(length, device=offsets.device), offsets.long(), right=True)
    return torch.where((numbers > 0) & (numbers < offsets.shape[0]), numbers, outside)


# Every layer of a model brings the same mask. Contents are compared, so the plan is never stale.
_last_plan: list[tuple[Any, Tensor, ranges.Plan]] = []


def _plan(mask: Labels, band: Band, heads: int) -> ranges.Plan:
    device = mask.keep.device
    stream = torch.cuda.current_stream(device) if mask.keep.is_cuda else None
    setting = band, heads, mask.q_ids.shape, device, stream, torch.is_inference_mode_enabled()
    contents = torch.cat(mask, 1)
    for last_setting, last_contents, plan in _last_plan[:1]:
        if last_setting == setting and torch.equal(last_contents, contents):
            return plan
    plan = ranges.plan(*mask, band, max(1, MAX_GRID // heads))
    _last_plan[:] = [(setting, contents, plan)]
    return plan


def attend_packed(attend: Attend, call: LibraryCall, mask: Labels, band: Band) -> Answer:
    batch, q_len, heads, _ = call.query.shape
    launches, many_copies = _plan(mask, band, heads)
    if not launches:
        return nothing_seen(call)
    query, key, value = (x.flatten(0, 1) for x in call.qkv)
    training = torch.is_grad_enabled() and any(x.requires_grad for x in call.qkv)
    if many_copies and training:
        key, value = key.float(), value.float()  # The copies' gradients are summed in this dtype.

    def run(launch: ranges.Launch, query: Tensor, key: Tensor, value: Tensor) -> Answer:
        query = _take(query, launch.q_tokens)
        key, value = (_take(x, launch.k_tokens).to(query.dtype) for x in (key, value))
        window, sequences = launch.window, launch.sequences
        return attend(call._replace(query=query, key=key, value=value, window=window, sequences=sequences))

    if len(launches) > 2 and training:  # Keeping every copy for the backward would take quadratic memory.
        answers = [checkpoint(run, launch, query, key, value, use_reentrant=False) for launch in launches]
    else:
        answers = [run(launch, query, key, value) for launch in launches]

    out, lse = answers[0]
    if launches[0].q_tokens is not None:
        out = out.new_zeros(batch * q_len, *out.shape[1:])
        lse = None if lse is None else lse.new_full((heads, batch * q_len), -math.inf)
        for launch, (out_part, lse_part) in zip(launches, answers, strict=True):
            assert launch.q_tokens is not None  # Only a lone launch can hold every query.
            out.index_copy_(0, launch.q_tokens, out_part)
            if lse is not None and lse_part is not None:
                lse.index_copy_(1, launch.q_tokens, lse_part)
    rows = batch, q_len
    return out.unflatten(0, rows), None if lse is None else lse.unflatten(1, rows).transpose(0, 1)


def _take(x: Tensor, tokens: Tensor | None) -> Tensor:
    return x if tokens is None else x.index_select(0, tokens)


def one_at_a_time(attend: Attend, call: LibraryCall) -> Answer:
    """A variable-length call, for a library that has only the batched kind."""
    assert call.sequences is not None
    q_lengths, k_lengths = call.sequences[:2]
    parts = call.query.split(q_lengths), call.key.split(k_lengths), call.value.split(k_lengths)
    answers = [
        attend(call._replace(query=query[None], key=key[None], value=value[None], sequences=None))
        for query, key, value in zip(*parts, strict=True)
    ]
    lses = [lse[0] for _, lse in answers if lse is not None]
    return torch.cat([out[0] for out, _ in answers]), torch.cat(lses, 1) if lses else None
