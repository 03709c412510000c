"""Turns transformers' description of a mask into one of `masks`.

transformers describes a mask as a function of four indices, which it assembles from a few factories.
torch.compile can't look inside such a closure, so each factory is made to note its arguments on its result.
"""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from attention_dispatch import masks
from attention_dispatch.integrations.layer_mask import LayerMask
from attention_dispatch.masks.kinds import Window
from attention_dispatch.utils.replacing import replace

_FACTORIES = (
    "and_masks",
    "or_masks",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
    "chunked_overlay",
    "blockwise_overlay",
)


class _Span(NamedTuple):
    """Where the call's queries and keys lie in the whole sequence, whose start a cache may hold.

    `in_documents` says that an outer part of the mask hides every other document. With `positions`, this
    part counts each token's place from the start of its own document.
    """

    q_start: int
    q_len: int
    k_start: int
    k_len: int
    in_documents: bool = False
    positions: torch.Tensor | None = None

    def queries(self, per_token: torch.Tensor) -> torch.Tensor:
        return per_token[:, self.q_start : self.q_start + self.q_len]

    def keys(self, per_token: torch.Tensor) -> torch.Tensor:
        return per_token[:, self.k_start : self.k_start + self.k_len]

    def window(self, left: int | None, right: int | None) -> masks.Mask:
        shift = self.q_start - self.k_start
        return Window(None if left is None else left - shift, None if right is None else right + shift)


def note_factories(undo: ExitStack, library: Any) -> None:
    for name in _FACTORIES:
        if hasattr(library, name):
            replace(undo, library, name, _noting(name, getattr(library, name)))


def _noting(name: str, factory: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(factory)
    def noted(*args: Any, **kwargs: Any) -> Any:
        function = factory(*args, **kwargs)
        if not kwargs:
            function.made_by = (name, args)
        return function

    return noted


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    *,
    mask_function: Callable[..., Any],
    attention_mask: Any = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **kwargs: Any,
) -> LayerMask | torch.Tensor | None:
    """transformers' mask interface.

    For SDPA, transformers drops a plain mask and trusts the layer's `is_causal`, which is wrong in some
    models, and after any slicing of the queries. Here only a lone query that sees every key gets None.
    """
    library = sys.modules["transformers.masking_utils"]  # torch.compile 2.11 refuses a lazy package's import.

    if isinstance(attention_mask, LayerMask):  # `generate` built it, and the model asks again.
        return attention_mask

    def dense() -> torch.Tensor | None:
        return library.sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset,
            kv_offset=kv_offset, mask_function=mask_function, attention_mask=attention_mask,
            allow_is_causal_skip=False, allow_is_bidirectional_skip=False, device=device, **kwargs,
        )  # fmt: skip

    # A static cache keeps its length on the device. Its prefill reads that once, to avoid a quadratic mask.
    if isinstance(q_offset, torch.Tensor) or isinstance(kv_offset, torch.Tensor):
        if q_length == 1 or library.is_tracing(q_offset):
            return dense()
        q_offset, kv_offset = int(q_offset), int(kv_offset)

    span = _Span(q_offset, q_length, kv_offset, kv_length)
    keep = _kept_keys(attention_mask, span, library)
    if q_length == 1:
        is_open = allow_is_bidirectional_skip and mask_function is library.bidirectional_mask_function
        is_causal = allow_is_causal_skip and mask_function is library.causal_mask_function
        if keep is None and (is_open or (is_causal and q_offset + 1 == kv_offset + kv_length)):
            return None
        # One query's mask is a row of keys. As a tensor, it does not tie a compiled step to its position.
        return dense()
    structure = _translate(mask_function, span, library)
    if structure is None:
        return dense()
    if keep is not None:
        structure = structure & masks.key_padding(keep)
    return LayerMask(structure, (batch_size, 1, q_length, kv_length), torch.device(device))


def _kept_keys(attention_mask: torch.Tensor | None, span: _Span, library: Any) -> torch.Tensor | None:
    if attention_mask is None:
        return None
    unwritten = span.k_start + span.k_len - attention_mask.shape[-1]  # The empty end of a static cache.
    keep = span.keys(F.pad(attention_mask, (0, unwritten)) if unwritten > 0 else attention_mask)
    free_to_read = keep.is_cpu and not library.is_tracing(keep)
    return None if free_to_read and bool(keep.all()) else keep


def _translate(function: Any, span: _Span, library: Any) -> masks.Mask | None:
    """The mask that `function` describes, or None if some part of it is a model's own."""
    if function is library.causal_mask_function:
        return span.window(None, 0)
    if function is library.bidirectional_mask_function:
        return Window(None, None)
    name, args = _recipe(function)
    if name == "and_masks" and any([_recipe(part)[0] == "packed_sequence_mask_function" for part in args]):
        span = span._replace(in_documents=True)
    if name in ("and_masks", "or_masks"):
        whole = None
        for part in args:
            mask = _translate(part, span, library)
            if mask is None:
                return None
            whole = mask if whole is None else whole & mask if name == "and_masks" else whole | mask
        return whole
    if name == "sliding_window_overlay":  # Its size counts the query's own position.
        return span.window(args[0] - 1, None)
    if name == "sliding_window_bidirectional_overlay":
        return span.window(args[0], args[0])
    if name == "remap_positions_for_packed_sequence" and span.in_documents and span.positions is None:
        # Within a document positions rise by one, so a window over them is a window over the indices.
        return _translate(args[0], span._replace(positions=args[1]), library)
    if name == "chunked_overlay":
        size, left_padding = args
        end = max(span.q_start + span.q_len, span.k_start + span.k_len)
        places = torch.arange(end, device=left_padding.device) if span.positions is None else span.positions
        return _same_id((places - left_padding[:, None]) // size, span)
    if span.positions is not None:
        return None
    if name == "packed_sequence_mask_function":
        return _same_id(args[0], span)
    if name == "blockwise_overlay":  # A negative id is in no block, so it must equal no other.
        key_ids = span.keys(args[0])
        return masks.documents(span.queries(args[0]).clamp(min=-1), key_ids.masked_fill(key_ids < 0, -2))
    return None


def _recipe(function: Any) -> tuple[str, Any]:
    """The factory that made `function`, and its arguments."""
    return getattr(function, "made_by", ("", ()))


def _same_id(ids: torch.Tensor, span: _Span) -> masks.Mask:
    if span.q_start == span.k_start and span.q_len == span.k_len:
        return masks.documents(span.queries(ids))
    return masks.documents(span.queries(ids), span.keys(ids))
