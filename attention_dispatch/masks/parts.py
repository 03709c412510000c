"""Takes any `attn_mask` apart into the four fields of a request."""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.errors import InvalidArguments, InvalidType
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from attention_dispatch.masks.base import AllOf, Biased, Dense, Mask
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.kinds import KeyPadding, Window
from attention_dispatch.masks.tensors import as_4d, is_capturing, together, unexpanded
from attention_dispatch.masks.varlen import Sequences

Parts = tuple[Band, Mask | None, Tensor | None, Tensor | None]


def split(attn_mask: Any, is_causal: bool, q_len: int, k_len: int) -> Parts:
    """Returns (band, structure, keep, bias). Tensors get at least four dimensions, and keep their device.

    Windows and causal masks join the band, and key padding and bool tensors join `keep`, unless they are
    under a `|`. The same mask always gives the same `structure`, so its analysis is found again.
    """
    band = CAUSAL if is_causal else OPEN
    if attn_mask is None or (isinstance(attn_mask, Tensor) and not is_causal_bias(attn_mask)):
        _, _, keep, bias = parts_of_tensor(attn_mask)
        return (band if k_len > 1 else OPEN), None, keep, bias  # Over one key, a causal mask hides nothing.
    if type(attn_mask) is Sequences and attn_mask.borrows:  # A drop-in's, which is new on every call.
        attn_mask.check_lengths(q_len, k_len)
        return (band if k_len > 1 else OPEN), attn_mask, None, None

    mask = as_mask(attn_mask)
    if is_capturing():
        mask.hold_for_graph()
    # A tracer's lengths are symbols or tensors, which mean nothing to a later call.
    if torch.compiler.is_compiling() or type(q_len) is not int or type(k_len) is not int:
        return _split_mask(mask, band, q_len, k_len)
    last = mask.cache.get("parts")
    if last is None or last[0] != (is_causal, q_len, k_len):
        last = (is_causal, q_len, k_len), _split_mask(mask, band, q_len, k_len)
        # A tensor made here may hold nothing yet (in a CUDA graph), or be barred from autograd.
        if len(AllOf.flatten(mask)) > 1 and last[1][2] is None:
            mask.cache["parts"] = last
    return last[1]


def parts_of_tensor(attn_mask: Tensor | None) -> Parts:
    if attn_mask is None:
        return OPEN, None, None, None
    tensor = unexpanded(as_4d(attn_mask))
    if tensor.dtype == torch.bool:
        return OPEN, None, tensor, None
    if tensor.is_floating_point():
        return OPEN, None, None, tensor
    raise InvalidArguments(f"attn_mask is {tensor.dtype}; pass a bool mask (True keeps) or a float bias")


def is_causal_bias(attn_mask: Tensor) -> bool:
    # By its fields: importing its module would import all of Dynamo.
    return type(attn_mask) is not Tensor and hasattr(attn_mask, "seq_len_kv")


def as_mask(attn_mask: Any) -> Mask:
    """A `Mask`, `CausalBias` or `BlockMask` as a `Mask`."""
    if isinstance(attn_mask, Mask):
        return attn_mask
    if isinstance(attn_mask, Tensor) and is_causal_bias(attn_mask):
        bias: Any = attn_mask
        # SDPA too goes by the call's lengths, once it has seen that the bias's own differ.
        return Window(None, 0, bias.variant.name == "LOWER_RIGHT" and bias.seq_len_q != bias.seq_len_kv)
    if hasattr(attn_mask, "kv_indices"):
        return FlexBlocks(attn_mask)
    raise InvalidType(
        f"attn_mask is a {type(attn_mask).__name__}; "
        "pass a tensor, a mask from attention_dispatch.masks, a CausalBias or a BlockMask"
    )


def _split_mask(mask: Mask, band: Band, q_len: int, k_len: int) -> Parts:
    mask.check_lengths(q_len, k_len)
    keep = bias = None
    if isinstance(mask, Biased):
        bias, mask = mask.bias, mask.mask
    rest = []
    for part in AllOf.flatten(mask):
        if isinstance(part, Window):
            band = _overlap(band, part.band(q_len, k_len))
        elif isinstance(part, (KeyPadding, Dense)):
            own = part.keep if isinstance(part, Dense) else part.keep[:, None, None]
            keep = own if keep is None else torch.logical_and(*together(keep, own))
        else:
            rest.append(part)
    return trimmed(band, q_len, k_len), _joined(mask, rest), keep, bias


def _joined(whole: Mask, parts: list[Mask]) -> Mask | None:
    if len(parts) < 2:
        return parts[0] if parts else None
    if torch.compiler.is_compiling():
        return AllOf(*parts)
    if "structure" not in whole.cache:
        whole.cache["structure"] = AllOf(*parts)
    return whole.cache["structure"]


def _overlap(a: Band, b: Band) -> Band:
    lower = b.lower if a.lower is None else a.lower if b.lower is None else max(a.lower, b.lower)
    upper = b.upper if a.upper is None else a.upper if b.upper is None else min(a.upper, b.upper)
    return Band(lower, upper)


def trimmed(band: Band, q_len: int, k_len: int) -> Band:
    """Opens each side that hides nothing, so that more providers can serve it."""
    lower = None if band.lower is None or _surely(band.lower <= 1 - q_len) else band.lower
    upper = None if band.upper is None or _surely(band.upper >= k_len - 1) else band.upper
    return Band(lower, upper)


def _surely(condition: bool) -> bool:
    """The condition, but never at the price of tying a compiled graph to a range of lengths."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)
