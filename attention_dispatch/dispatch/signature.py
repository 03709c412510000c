"""Finds a call's plan by its signature: all that planning may read. A gap in it is a wrong result.

A plan holds no tensor. None is kept for a call with a `score_mod` other than a drop-in's ALiBi, a tensor
subclass or misaligned inputs, or under a dispatch mode or transform.
"""

from collections import OrderedDict
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from attention_dispatch import registry
from attention_dispatch.compat import torch_names
from attention_dispatch.compat.guards import are_ordinary, form_of
from attention_dispatch.compat.torch_names import (
    cudnn_enabled,
    efficient_enabled,
    flash_enabled,
    is_tracing,
    math_enabled,
)
from attention_dispatch.dispatch import repeats
from attention_dispatch.dispatch.normalise import is_alibi_of
from attention_dispatch.dispatch.plan import Normalised, Plan, make_plan
from attention_dispatch.masks.parts import Parts, is_causal_bias, split
from attention_dispatch.masks.varlen import Sequences
from attention_dispatch.scope.chains import Chain
from attention_dispatch.scope.state import state

_MOST_SIGNATURES, _MOST_ALIKE = 256, 32
_NUMBERS = frozenset({float, int, bool, type(None)})  # A tensor's value can change under its hash.
# By the part of a signature that is quick to hash. Each plan's `fits` checks the rest.
_plans: OrderedDict[tuple[Any, ...], tuple[Plan, ...]] = OrderedDict()
registry.dependent_caches.append(_plans)


def find_plan(arguments: tuple[Any, ...], chain: Chain) -> tuple[Plan, Normalised | None, Parts | None]:
    """The plan, with the request or the mask's parts where finding it took them."""
    q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, softcap, sinks, score_mod, lse = arguments
    plain = type(q) is type(k) is type(v) is Tensor and (
        score_mod is None or is_alibi_of(score_mod, attn_mask)
    )
    if is_dynamo_compiling() or not plain or is_tracing():
        return *make_plan(arguments, chain), None
    signature: tuple[Any, ...] | None
    tensors: tuple[Tensor, ...] = q, k, v
    parts, mask = None, None
    try:
        if type(attn_mask) is Tensor:  # `fits` tells its form in a fraction of the time that hashing takes.
            tensors, mask = (q, k, v, attn_mask), (attn_mask.numel(), attn_mask.data_ptr() & 15)
        elif attn_mask is not None:
            parts, mask = _mask_signature(attn_mask, is_causal, q, k)
        misaligned = (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15
        signature = (
            id(chain), state.tuning, q.numel(), k.numel(), misaligned, mask, score_mod is None,
            None if sinks is None else _layout(sinks), dropout_p, is_causal, scale, enable_gqa, softcap, lse,
            is_grad_enabled(), flash_enabled(), efficient_enabled(), math_enabled(), cudnn_enabled(),
        )  # fmt: skip
        alike = _plans.get(signature, ())
    except Exception:  # A tensor with no memory, or a bad argument, which planning will name.
        signature, alike = None, ()
    for plan in alike:
        if plan.fits(*tensors):
            return plan, None, parts

    plan, normalised = make_plan(arguments, chain)
    if (
        signature is not None
        and plan.selection.lasts
        and _NUMBERS.issuperset(map(type, (dropout_p, is_causal, scale, enable_gqa, softcap, lse)))
        and are_ordinary(*tensors)
        and not (misaligned or torch_names.may_have_tangents())
    ):
        if len(_plans) >= _MOST_SIGNATURES:
            _plans.popitem(last=False)
        direct = None if normalised is None else repeats.direct(plan, arguments, parts, normalised)
        fits = repeats.guard(plan, tensors, normalised)
        kept = Plan(plan.selection, plan.as_given, plan.order, direct, fits, chain)
        _plans[signature] = kept, *alike[:_MOST_ALIKE]
    return plan, normalised, None


def _mask_signature(attn_mask: Any, is_causal: bool, query: Tensor, key: Tensor) -> tuple[Parts | None, Any]:
    """A structured mask goes by its parts, so that those which a model builds at each step share a plan."""
    if isinstance(attn_mask, Tensor) and not is_causal_bias(attn_mask):
        return None, _layout(attn_mask)
    if torch_names.dispatch_mode_count():  # It would see the split twice, and no plan made under it is kept.
        return None, object()
    parts = band, structure, keep, bias = split(attn_mask, is_causal, query.shape[-2], key.shape[-2])
    if type(structure) is Sequences:
        return parts, (band, structure.form, _layout(keep), _layout(bias))
    sizes = None if structure is None else (structure.batch, structure.heads)
    return parts, (band, sizes, _layout(keep), _layout(bias))


def _layout(tensor: Tensor | None) -> tuple[Any, ...] | None:
    return None if tensor is None else (form_of(tensor), tensor.data_ptr() & 15)
