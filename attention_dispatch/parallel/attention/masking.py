"""Everything in a call that goes by position or by head, and how a part of the scores sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.masks.band import Band
from attention_dispatch.masks.base import AllOf, Mask
from attention_dispatch.masks.dense import visible
from attention_dispatch.masks.kinds import AtPositions, Documents
from attention_dispatch.masks.tensors import is_capturing
from attention_dispatch.parallel.comm.layout import Spans, length, positions, take
from attention_dispatch.request import Request, make_request


@dataclass(frozen=True)
class Masking:
    """The fields are `Request`'s, but for a whole sequence of `q_len` queries and `k_len` keys."""

    q_len: int
    k_len: int
    band: Band
    structure: Mask | None
    keep: Tensor | None
    bias: Tensor | None
    score_mod: Callable[..., Tensor] | None

    @property
    def has_tensors(self) -> bool:
        return self.structure is not None or self.keep is not None or self.bias is not None

    def for_heads(self, heads: range) -> "Masking":
        structure, score_mod = self.structure, self.score_mod
        if structure is not None and structure.heads > 1:
            structure = _remembered(structure, ("heads", heads), lambda whole: _SomeHeads(whole, heads))
        return replace(
            self,
            structure=structure,
            keep=_part_of(self.keep, 1, (heads,)),
            bias=_part_of(self.bias, 1, (heads,)),
            score_mod=score_mod and (lambda score, b, h, q, k: score_mod(score, b, h + heads.start, q, k)),
        )

    def applied(self, request: Request, rows: Spans, keys: Spans, band: Band, **changes: Any) -> Request:
        """`request` with `changes`, for queries and keys at these positions, which see the band as `band`."""
        if not (self.has_tensors or self.score_mod):
            return make_request({**vars(request), "band": band, **changes})
        if length(rows) == self.q_len and length(keys) == self.k_len:
            structure, score_mod = self.structure, self.score_mod
        else:
            structure = self._structure_at(rows, keys, request.device)
            score_mod = self.score_mod and _score_mod_at(self.score_mod, rows, keys, request.device)
        keep, bias = (_part_of(_part_of(x, 2, rows), 3, keys) for x in (self.keep, self.bias))
        own = {"band": band, "structure": structure, "keep": keep, "bias": bias, "score_mod": score_mod}
        return make_request({**vars(request), **own, **changes})

    def _structure_at(self, rows: Spans, keys: Spans, device: torch.device) -> Mask | None:
        def at_positions(mask: Mask) -> Mask:
            if isinstance(mask, AllOf):
                return AllOf(*map(at_positions, mask.parts))
            if isinstance(mask, Documents):  # Providers know this kind, and have fast paths for it.
                return Documents(take(mask.ids, 1, rows), take(mask.key_ids, 1, keys))
            return AtPositions(mask, positions(rows, device), positions(keys, device), self.q_len, self.k_len)

        if self.structure is None:
            return None
        return _remembered(self.structure, (rows, keys, self.q_len, self.k_len, device), at_positions)


def shows_anything(request: Request) -> Tensor:
    """A bool on the device: False only if the request's mask hides every score."""
    shown = torch.ones((), dtype=torch.bool, device=request.device)
    if request.keep is not None:
        shown &= request.keep.any()
    if request.bias is not None and not request.bias.requires_grad:
        shown &= request.bias.amax() != -math.inf
    if request.structure is not None:
        key = "shows", request.band, request.q_len, request.k_len, request.device
        shown &= _remembered(request.structure, key, lambda mask: _shows(mask, request))
    return shown


def _shows(mask: Mask, request: Request) -> Tensor:
    sizes = (mask.batch, mask.heads, request.q_len, request.k_len)
    # As many scores at a time as keep this within a few times the queries' own memory.
    step = max(1, 4 * request.query.numel() // (mask.batch * mask.heads * request.k_len))
    shown = torch.zeros((), dtype=torch.bool, device=request.device)
    for start in range(0, request.q_len, step):
        keep = visible(request.band, mask, None, *sizes, request.device, slice(start, start + step))
        assert keep is not None
        shown |= keep.any()
    return shown


def _remembered(mask: Mask, key: tuple[Any, ...], make: Callable[[Mask], Any]) -> Any:
    """Every layer passes the same mask, and gets the same part of it, with that part's own analysis."""
    if not mask.is_fixed or is_capturing():
        return make(mask)
    # What `make` leaves on a GPU is ready only for the stream that made it.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    key = ("parallel", torch.is_inference_mode_enabled(), stream, *key)
    if key not in mask.cache:
        mask.cache[key] = make(mask)
    return mask.cache[key]


def _part_of(tensor: Tensor | None, dim: int, spans: Spans) -> Tensor | None:
    if tensor is None or tensor.shape[dim] in (1, length(spans)):
        return tensor
    return take(tensor, dim, spans)


def _score_mod_at(
    score_mod: Callable[..., Tensor], rows: Spans, keys: Spans, device: torch.device
) -> Callable[..., Tensor]:
    q_at, k_at = positions(rows, device).int(), positions(keys, device).int()
    return lambda score, b, h, q, k: score_mod(score, b, h, q_at[q], k_at[k])


class _SomeHeads(Mask):
    def __init__(self, mask: Mask, heads: range) -> None:
        super().__init__(mask.batch, len(heads), mask.q_len, mask.k_len)
        self.mask = mask
        self.is_fixed = mask.is_fixed
        self.first = heads.start

    def tensors(self) -> list[Tensor]:
        return self.mask.tensors()

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return self.mask.keeps(b, h + self.first, q_idx, k_idx, q_len, k_len)
