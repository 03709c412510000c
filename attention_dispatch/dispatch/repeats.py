"""What a plan gains by being kept: a quick test that it fits a call, and a launch that builds no request.

Between a model's other operators the CPU's caches are cold, and each line here costs five times what it does
in a loop. So whatever the first call can settle is settled by it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.auto import sdpa_layout
from attention_dispatch.compat import torch_names
from attention_dispatch.compat.guards import guard_for
from attention_dispatch.compat.torch_names import is_deterministic, may_have_tangents
from attention_dispatch.dispatch.normalise import autocast_dtype
from attention_dispatch.dispatch.plan import Direct, Normalised, Plan
from attention_dispatch.masks.parts import Parts, parts_of_tensor


def guard(plan: Plan, tensors: tuple[Tensor, ...], normalised: Normalised | None) -> Callable[..., bool]:
    """A test of query, key, value and any mask tensor, and of the settings that only some plans read."""
    same_tensors, selection = guard_for(*tensors), plan.selection
    cast_to = autocast_dtype(tensors[0]) if torch_names.is_any_autocast_enabled() else None
    # Where SDPA was the first choice, it reads the remaining settings for itself.
    if plan.as_given and not (cast_to or selection.declined or selection.passed_over):
        return same_tensors
    kind, deterministic = tensors[0].device.type, is_deterministic()
    asked = plan.order is not None and normalised and not sdpa_layout.is_unanimous(normalised[0])
    read_priority, _ = torch_names.priority_switch
    priority = read_priority() if asked else None

    def fits(*others: Tensor) -> bool:
        return (
            same_tensors(*others)
            and is_deterministic() == deterministic
            and (cast_to is None or torch.get_autocast_dtype(kind) == cast_to)
            and (priority is None or read_priority() == priority)
            and not may_have_tangents()
        )

    return fits


def direct(
    plan: Plan, arguments: tuple[Any, ...], parts: Parts | None, normalised: Normalised
) -> Direct | None:
    """The provider's prepared call, if normalising neither moved nor reshaped a tensor."""
    (request, leading), prepared = normalised, plan.selection.prepared
    query, key, value, attn_mask, *_ = arguments
    if prepared is None or leading is not None:
        return None
    _, _, keep, bias = parts or (None, None, attn_mask, attn_mask)
    for given, taken in ((keep, request.keep), (bias, request.bias)):
        if taken is not None and (given is None or given.device != taken.device):
            return None
    attend, order = prepared.attend, plan.order
    if prepared.strides is not None and sdpa_layout.has_order(prepared.strides, order):
        order = None
    casts_qkv = not query.dtype == key.dtype == value.dtype == request.dtype
    casts_bias = request.bias is not None and bias is not None and request.bias.dtype != bias.dtype
    dtype = request.dtype
    # Whether a mask tensor needs no view. Its rank and strides decide that, and they are in the signature.
    is_whole = type(attn_mask) is Tensor and any([x is attn_mask for x in parts_of_tensor(attn_mask)])
    is_keep = request.keep is not None

    def launch(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, parts: Any, sinks: Any) -> Any:
        structure = keep = bias = None
        if is_whole:
            keep, bias = (attn_mask, None) if is_keep else (None, attn_mask)
        elif attn_mask is not None:
            _, structure, keep, bias = parts or parts_of_tensor(attn_mask)
        if casts_qkv:
            query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
        if casts_bias:
            bias = bias.to(dtype)  # type: ignore[union-attr]
        found = attend(query, key, value, structure, keep, bias, sinks)
        return found if order is None else (sdpa_layout.in_order(found[0], order), found[1])

    return launch
