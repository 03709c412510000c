"""All that is decided about a call before it runs."""

import logging
from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.auto import rules, sdpa_layout
from attention_dispatch.auto.faults import is_on
from attention_dispatch.backends.lowering.tensors import with_positive_scale
from attention_dispatch.compat.torch_names import sdpa
from attention_dispatch.compat.tracing import constant, hint, is_dynamic, is_jit_tracing
from attention_dispatch.dispatch.normalise import Leading, normalise
from attention_dispatch.dispatch.selection import Declined, Selection, sdpa_only_kind, select, select_sdpa
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.request import Request
from attention_dispatch.scope.chains import Chain
from attention_dispatch.scope.state import state
from attention_dispatch.utils import log

Normalised = tuple[Request, Leading | None]
# Takes query, key, value, the mask, its parts if they are known, and sinks. Returns output and log-sum-exp.
Direct = Callable[..., Any]


class Plan:
    """With `as_given`, SDPA takes the arguments as they are. Under `auto`, the output gets SDPA's `order`.

    `direct` takes the caller's own tensors, and no request is built. Only a kept plan has the rest. `fits`
    tells its query, key, value and mask tensor. It holds `chain`, whose id is in its signature.
    """

    # Not a named tuple, whose fields Python is slow to read.
    def __init__(
        self,
        selection: Selection,
        as_given: bool = False,
        order: sdpa_layout.Order = None,
        direct: Direct | None = None,
        fits: Any = None,
        chain: Chain | None = None,
    ) -> None:
        self.selection, self.as_given, self.order = selection, as_given, order
        self.direct, self.fits, self.chain = direct, fits, chain
        self.moved_on = selection.fell_back or len(selection.failed) > 0


def make_plan(
    arguments: tuple[Any, ...], chain: Chain, failed: Declined = (), logs: bool = True
) -> tuple[Plan, Normalised | None]:
    """The plan for these `Arguments`, and their request if it took one. It reads only their signature."""
    query, key, _, attn_mask, _, is_causal, scale, _, softcap, sinks, score_mod, return_lse = arguments
    sdpa_form = softcap is None and sinks is None and score_mod is None and not return_lse
    kind, normalised = sdpa_only_kind(arguments), None
    if kind is not None and not sdpa_form:
        raise UnsupportedCall(f"only SDPA takes {kind}, and it has no softcap, sinks, score_mod or LSE")
    sdpa_form = sdpa_form and (attn_mask is None or (type(attn_mask) is Tensor and not is_causal))
    row = _row_without_request(arguments) if sdpa_form and kind is None and chain.first == "auto" else None
    if kind is not None or row is not None or (sdpa_form and chain.first == "native"):
        selection = select_sdpa(kind or "", chain)
        selection = selection if row is None else Selection(selection.step, selection.declined, row=row)
        plan = Plan(selection, as_given=True)
    else:
        normalised = request, leading = normalise(arguments)
        selection = select(request, chain, failed)
        if selection.step.name == "native":
            plan = Plan(selection, sdpa_form and chain.first == "auto" and not isinstance(scale, Tensor))
        else:
            order = sdpa_layout.order_of(request, leading) if chain.first == "auto" else None
            plan = Plan(selection, order=order)
    if is_jit_tracing() and plan.selection.row is rules.TRACED and _needs_positive_scale(scale):
        plan, normalised = _traced_with_positive_scale(plan, normalised, arguments)
    if logs and is_logged() and kind is None:
        given = ("causal",) if is_causal else () if attn_mask is None else ("mask",)
        features = given if normalised is None else tuple(sorted(normalised[0].features))
        log_choice(query, key, features, *describe(plan.selection))
    return plan, normalised


def _needs_positive_scale(scale: Any) -> bool:
    """In a trace, one that was worked out from a size is a tensor."""
    is_number = scale.dim() == 0 if isinstance(scale, Tensor) else isinstance(scale, Real)
    return is_number and bool(scale <= 0)


def _traced_with_positive_scale(
    plan: Plan, normalised: Normalised | None, arguments: tuple[Any, ...]
) -> tuple[Plan, Normalised | None]:
    """A trace holds SDPA, whose fused kernels give NaN otherwise."""
    if normalised is not None and not plan.as_given:
        request, leading = normalised
        query, scale = with_positive_scale(request.query, request.scale)
        return plan, (replace(request, query=query, scale=scale), leading)
    attn_mask, dropout_p, is_causal, given_scale, enable_gqa = arguments[3:8]

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, None]:
        query, scale = with_positive_scale(query, given_scale)
        out = sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        return out, None

    return Plan(plan.selection, direct=attend), normalised


def _row_without_request(arguments: tuple[Any, ...]) -> rules.Row | None:
    """Where `auto` leaves any call in SDPA's form to SDPA, whose own errors and leniency then hold."""
    query, key, value, attn_mask, _, _, scale, *_ = arguments
    if is_jit_tracing():  # It makes a tensor of each size.
        return rules.TRACED
    if query.is_cuda or state.tuning is not None:
        return None
    # A request refuses these two. SDPA's CPU kernel does not, and reads memory that is not the call's.
    if _differ_in_length(key, value) or (attn_mask is not None and attn_mask.device != query.device):
        return None
    ordinary = scale is None or (isinstance(scale, (int, float)) and scale > 0)
    return rules.ELSEWHERE if ordinary and is_on("math") else None


def _differ_in_length(key: Tensor, value: Tensor) -> bool:
    if key.dim() < 2 or value.dim() < 2:
        return False
    k_len, v_len = key.shape[-2], value.shape[-2]
    if torch.compiler.is_compiling() and (is_dynamic(k_len) or is_dynamic(v_len)):
        return False  # Those that depend on a tensor's values can't be compared.
    return k_len != v_len


def describe(selection: Selection) -> tuple[str, str | None, Declined, tuple[str, ...]]:
    """In plain values: the provider, the rule of `auto`, everyone passed over, and the kernels launched."""
    row, prepared = selection.row, selection.prepared
    rule = None if row is None else f"the call {row.call}: {row.reason}"
    kernels = () if prepared is None else tuple([launch.name for launch in prepared.launches])
    return selection.step.name, rule, selection.declined + selection.passed_over, kernels


@constant
def is_logged() -> bool:
    return log.logger.isEnabledFor(logging.INFO)


def log_choice(query: Tensor, key: Tensor, features: tuple[str, ...], *described: Any) -> None:
    """`described` is as from `describe`."""
    shapes = [tuple([hint(size) for size in x.shape]) for x in (query, key)]
    _log(torch.compiler.is_compiling(), str(query.dtype), str(query.device), *shapes, features, *described)


@constant
def _log(traced: bool, dtype: str, device: str, query: Any, key: Any, features: Any, *described: Any) -> None:
    provider, rule, others, kernels = described
    call = ", ".join([f"query {query}", f"key {key}", dtype.removeprefix("torch."), device, *features])
    compiled = " in compiled code" if traced else ""
    why = [f"{name} declines: {reason}" for name, reason in others] + ([rule] if rule else [])
    # A plan that can't be kept is made again for each call.
    if log.is_new(message := "; ".join([f"{provider} runs ({call}){compiled}", *why])):
        log.logger.info("%s", message)
        if kernels:
            log.logger.debug("it launches %s", ", ".join(kernels))
