"""Finds a call's plan by its signature: all that planning may read. A gap in it is a wrong result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from attention_dispatch import registry
from attention_dispatch.compat.torch_names import (
    TensorGuards,
    cudnn_enabled,
    dispatch_mode_count,
    efficient_enabled,
    flash_enabled,
    functorch_is_active,
    is_any_autocast_enabled,
    is_deterministic,
    is_tracing,
    math_enabled,
    may_have_tangents,
    priority_switch,
)
from attention_dispatch.dispatch.normalise import autocast_dtype
from attention_dispatch.dispatch.plan import Normalised, Plan, make_plan
from attention_dispatch.masks.parts import Parts, is_causal_bias, split
from attention_dispatch.scope.chains import Chain
from attention_dispatch.scope.state import state

_MOST_SIGNATURES, _MOST_ALIKE = 2048, 32
_NUMBERS = frozenset({float, int, bool, type(None)})  # A tensor's value can change under its hash.
# By the quick part of a signature. Each plan's `fits` checks the rest.
_plans: dict[tuple[Any, ...], tuple[Plan, ...]] = {}
registry.dependent_caches.append(_plans)


def find_plan(arguments: tuple[Any, ...], chain: Chain) -> tuple[Plan, Normalised | None, Parts | None]:
    """The plan, with the request or the mask's parts where finding it took them."""
    q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, softcap, sinks, score_mod, lse = arguments
    plain = type(q) is type(k) is type(v) is Tensor and score_mod is None
    if is_dynamo_compiling() or not plain or is_tracing():
        return *make_plan(arguments, chain), None
    signature: tuple[Any, ...] | None
    try:
        parts, mask = (None, None) if attn_mask is None else _mask_signature(attn_mask, is_causal, q, k)
        misaligned = (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15
        signature = (
            id(chain), state.tuning, q.numel(), k.numel(), misaligned, mask,
            None if sinks is None else _layout(sinks), dropout_p, is_causal, scale, enable_gqa, softcap, lse,
            is_grad_enabled(), is_deterministic(), may_have_tangents(),
            flash_enabled(), efficient_enabled(), math_enabled(), cudnn_enabled(),
        )  # fmt: skip
        alike = _plans.get(signature, ())
    except Exception:  # A tensor with no memory, or a bad argument, which planning will name.
        signature, alike = None, ()
    for plan in alike:
        if plan.fits(q, k, v):
            return plan, None, parts

    plan, normalised = make_plan(arguments, chain)
    if (
        signature is not None
        and plan.selection.lasts
        and _NUMBERS.issuperset(map(type, (dropout_p, is_causal, scale, enable_gqa, softcap, lse)))
        and not (misaligned or may_have_tangents() or _is_unusual(q, k, v))
    ):
        if len(_plans) >= _MOST_SIGNATURES:
            _plans.clear()
        direct = None if normalised is None else _direct(plan, arguments, parts, normalised)
        kept = Plan(plan.selection, plan.as_given, plan.order, direct, _guard(q, k, v, plan), chain)
        _plans[signature] = kept, *alike[:_MOST_ALIKE]
    return plan, normalised, None


def _mask_signature(attn_mask: Any, is_causal: bool, query: Tensor, key: Tensor) -> tuple[Parts | None, Any]:
    """A structured mask goes by its parts, so that those which a model builds at each step share a plan."""
    if isinstance(attn_mask, Tensor) and not is_causal_bias(attn_mask):
        return None, _layout(attn_mask)
    if dispatch_mode_count():  # It would see the split twice, and no plan made under it is kept.
        return None, object()
    parts = band, structure, keep, bias = split(attn_mask, is_causal, query.shape[-2], key.shape[-2])
    sizes = None if structure is None else (structure.batch, structure.heads)
    return parts, (band, sizes, _layout(keep), _layout(bias))


def _layout(tensor: Tensor | None) -> tuple[Any, ...] | None:
    if tensor is None:
        return None
    form = type(tensor), tensor.dtype, tensor.device, tensor.requires_grad
    return tensor.shape, tensor.stride(), tensor.data_ptr() & 15, form


def _is_unusual(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.is_nested or key.is_nested or value.is_nested or dispatch_mode_count() or functorch_is_active()
    )


def _direct(plan: Plan, arguments: tuple[Any, ...], parts: Parts | None, normalised: Normalised) -> Any:
    """The provider's prepared call, if normalising neither cast, moved nor reshaped a tensor."""
    (request, leading), prepared = normalised, plan.selection.prepared
    query, key, value, attn_mask, *_ = arguments
    if prepared is None or leading is not None:
        return None
    if request.query is not query or request.key is not key or request.value is not value:
        return None
    _, _, keep, bias = parts or (None, None, attn_mask, attn_mask)
    for given, taken in ((keep, request.keep), (bias, request.bias)):
        if taken is not None and (
            given is None or (given.dtype, given.device) != (taken.dtype, taken.device)
        ):
            return None
    return prepared.attend


def _guard(query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> Callable[..., bool]:
    """A test of the tensors' shapes, strides, dtypes and devices, and of autocast and torch's other modes."""
    # Dynamo's guards check all that in a sixth of Python's time, but refuse one tensor in two roles.
    if TensorGuards is None or query is key or key is value or query is value:
        expected = _layout(query), _layout(key), _layout(value), autocast_dtype(query)

        def same_tensors(q: Tensor, k: Tensor, v: Tensor) -> bool:
            return (
                not _is_unusual(q, k, v)
                and (_layout(q), _layout(k), _layout(v), autocast_dtype(q)) == expected
            )

    else:
        same_tensors = TensorGuards(
            query, key, value, dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
    # Of what is slow to read, only the autocast dtype and SDPA's order of kernels can matter.
    cast = autocast_dtype(query) if is_any_autocast_enabled() else None
    priority = priority_switch[0]() if plan.order is not None else None
    if cast is None and priority is None:
        return same_tensors
    kind = query.device.type
    return lambda q, k, v: (
        same_tensors(q, k, v)
        and (cast is None or torch.get_autocast_dtype(kind) == cast)
        and (priority is None or priority_switch[0]() == priority)
    )
