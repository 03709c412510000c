"""From each rank's arguments to one call on the whole sequence, which the ranks agree on."""

import uuid
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.dispatch import checks, execution
from attention_dispatch.dispatch.normalise import Leading, normalise
from attention_dispatch.dispatch.selection import sdpa_only_kind
from attention_dispatch.errors import InvalidArguments, UnsupportedCall
from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.parts import as_mask, is_causal_bias
from attention_dispatch.parallel.attention.marks import CPAttention
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.comm.agreement import Agreement
from attention_dispatch.parallel.comm.layout import (
    Spans,
    even_ranges,
    even_sizes,
    joined,
    length,
    spans_of,
    take,
)
from attention_dispatch.parallel.comm.ranks import Ranks, require_same
from attention_dispatch.request import Arguments, Request
from attention_dispatch.scope.state import Choice


class SplitCall(NamedTuple):
    """`request` holds this rank's tensors, at its spans, and no mask. Of a whole prefix it holds a share."""

    request: Request
    masking: Masking
    q_spans: list[Spans]
    k_spans: list[Spans]
    agreement: Agreement
    mask_is_split: bool


class Note(NamedTuple):
    """What a rank tells the others. `facts` must be the same on all. `private` only tells calls apart."""

    facts: dict[str, str]
    split_prefix: int
    q_len: int
    k_len: int
    mask_keys: int | None
    private: tuple[Any, ...]


def own_request(mark: CPAttention, arguments: Arguments, choice: Choice) -> tuple[Request, Leading | None]:
    """This rank's tensors, checked, with no mask."""
    if kind := sdpa_only_kind(arguments):
        raise UnsupportedCall(
            f"context parallelism can't take {kind}; pass each rank's slice as a plain tensor"
        )
    request, leading = normalise(arguments._replace(attn_mask=None, is_causal=False))
    prefix = sum(mark.prefixes)
    if prefix > request.q_len or (mark.whole != "keys" and prefix > request.k_len):
        raise InvalidArguments(
            f"the prefix has {prefix} tokens, but the call has {request.q_len} queries and "
            f"{request.k_len} keys; pass the prefix followed by this rank's slice"
        )
    if choice.checks and checks.can_read_values(request):
        checks.check_inputs(request)
    return request, leading


def note_on(
    request: Request, arguments: Arguments, choice: Choice, mark: CPAttention, setup: str, ring_size: int
) -> Note:
    mask, (whole_prefix, split_prefix) = arguments.attn_mask, mark.prefixes
    facts = {"the set-up": f"{setup}, whole={mark.whole}, whole_prefix={whole_prefix}"}
    facts |= _facts(request, arguments, choice)
    if mark.whole == "keys":
        facts["the length of the whole keys"] = str(request.k_len)
    identity = None
    if ring_size > 1:
        facts["the size of the ring"] = str(ring_size)
        facts["whether the mask can change"] = str(can_change(mask))
        if isinstance(mask, Mask) and mask.is_fixed and mask.tensors():  # They decide which keys travel.
            identity = mask.cache.get("identity") or mask.cache.setdefault("identity", uuid.uuid4().hex)
    mask_keys = mask.shape[-1] if _is_per_key(mask) else None
    return Note(facts, split_prefix, request.q_len, request.k_len, mask_keys, (choice.fallback, identity))


def can_change(mask: Any) -> bool:
    """Whether it may hide other blocks in a later call with the same note."""
    if isinstance(mask, Mask):
        return not mask.is_fixed
    return mask is not None and not (isinstance(mask, Tensor) and is_causal_bias(mask))


def suits(arguments: Arguments, guess: Agreement) -> bool:
    """Whether a call with this rank's note in `guess` would run at that whole length, be it right or not."""
    if arguments.score_mod is not None:  # It may read a tensor that has the true length.
        return False
    if isinstance(arguments.attn_mask, Mask):
        try:
            arguments.attn_mask.check_lengths(*guess.kept["spans"][2:4])
        except InvalidArguments:
            return False
    return True


def split_call(
    ranks: Ranks, layout: str, mark: CPAttention, request: Request, arguments: Arguments, agreement: Agreement
) -> SplitCall:
    whole_prefix, keys_are_split = mark.prefixes[0], mark.whole != "keys"
    if agreement.is_new:
        require_same([note[0] for note in agreement.notes])  # First, since another rank's may be a gather's.
        agreement.kept["spans"] = _spans([Note(*note) for note in agreement.notes], layout, mark)
    q_spans, k_spans, q_len, k_len, mask_is_split = agreement.kept["spans"]

    def own_share(tensor: Tensor, dim: int) -> Tensor:
        if not whole_prefix:
            return tensor
        share = even_ranges(whole_prefix, ranks.size)[ranks.rank]
        return take(tensor, dim, joined((share, range(whole_prefix, tensor.shape[dim]))))

    if whole_prefix:
        request = replace(request, query=own_share(request.query, 2))
        if keys_are_split:
            request = replace(request, key=own_share(request.key, 2), value=own_share(request.value, 2))
    if mask_is_split:
        whole_mask = ranks.gather(own_share(arguments.attn_mask, -1), -1, k_spans)
        arguments = arguments._replace(attn_mask=whole_mask)
    return SplitCall(request, _masking(arguments, q_len, k_len), q_spans, k_spans, agreement, mask_is_split)


def _spans(notes: list[Note], layout: str, mark: CPAttention) -> tuple[Any, ...]:
    """Each rank's queries and keys, their whole lengths, and whether each has a slice of a key mask."""
    _, split_prefixes, q_lens, k_lens, mask_keys, _ = zip(*notes, strict=True)
    whole_prefix = mark.prefixes[0]

    def spans_for(lengths: tuple[int, ...]) -> tuple[list[Spans], int]:
        rest = [n - whole_prefix - own for n, own in zip(lengths, split_prefixes, strict=True)]
        spans = spans_of(
            rest, layout, even_sizes(whole_prefix, len(notes)) if whole_prefix else split_prefixes
        )
        return spans, sum(map(length, spans))

    q_spans, q_len = spans_for(q_lens)
    if mark.whole == "keys":
        k_spans, k_len = [joined([range(k_lens[0])])] * len(notes), k_lens[0]
    else:
        k_spans, k_len = spans_for(k_lens)
    mask_is_split = mark.whole != "keys" and mask_keys == k_lens
    if not mask_is_split:
        require_same([{"the key mask's length": size} for size in mask_keys])
    return q_spans, k_spans, q_len, k_len, mask_is_split


def _facts(request: Request, arguments: Arguments, choice: Choice) -> dict[str, str]:
    steps = [step for step in execution.chain_of(choice).steps if step.problem is None]
    usable = [f"{step.name}({step.options or ''})".removesuffix("()") for step in steps]
    extras = request.sinks is not None, request.score_mod is not None, request.return_lse
    trained = (*request.qkv, request.sinks) if torch.is_grad_enabled() else ()
    return {
        "the provider": ",".join(usable),
        "the dtype": f"{request.dtype} on {request.device.type}",
        "the batch size": str(request.batch),
        "the heads of queries and keys": f"{request.heads} and {request.kv_heads}",
        "the head sizes of keys and values": f"{request.head_dim} and {request.value_dim}",
        "is_causal": str(bool(arguments.is_causal)),
        "the mask, which is for the whole sequence": _mask_text(arguments.attn_mask),
        "scale, dropout_p and softcap": f"{request.scale}, {request.dropout_p} and {request.softcap}",
        "sinks, score_mod and return_lse": str(extras),
        "which inputs need gradients": str([x is not None and x.requires_grad for x in trained]),
    }


def _is_plain(mask: Any) -> bool:
    return isinstance(mask, Tensor) and not is_causal_bias(mask)


def _is_per_key(mask: Any) -> bool:
    return _is_plain(mask) and (mask.dim() == 1 or (mask.dim() > 1 and mask.shape[-2] == 1))


def _mask_text(mask: Any) -> str:
    if not _is_plain(mask):
        return repr(mask if mask is None or isinstance(mask, Mask) else as_mask(mask))
    shape = (*mask.shape[:-1], "keys") if _is_per_key(mask) else tuple(mask.shape)
    return f"{mask.dtype} ({', '.join(map(str, shape))}){' with a gradient' if mask.requires_grad else ''}"


def _masking(arguments: Arguments, q_len: int, k_len: int) -> Masking:
    if arguments.attn_mask is None:
        band = CAUSAL if arguments.is_causal else OPEN
        return Masking(q_len, k_len, band, None, None, None, arguments.score_mod)
    # Stand-ins that take no memory, so that the mask is read just as one process would read it.
    query, key, value = (
        x.new_empty(()).expand(*x.shape[:-2], size, x.shape[-1])
        for x, size in zip(arguments[:3], (q_len, k_len, k_len), strict=True)
    )
    try:
        whole, _ = normalise(arguments._replace(query=query, key=key, value=value))
    except InvalidArguments as error:
        raise InvalidArguments(
            f"{error}. Under context parallelism, a mask is for the whole {q_len} queries and {k_len} keys"
        ) from error
    return Masking(q_len, k_len, whole.band, whole.structure, whole.keep, whole.bias, arguments.score_mod)
