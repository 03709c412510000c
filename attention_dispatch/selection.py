"""Which provider serves a call."""

from typing import Any, NamedTuple

import torch

from attention_dispatch.arguments import Arguments
from attention_dispatch.backends import auto
from attention_dispatch.chains import Chain, Step, default_step
from attention_dispatch.request import Request, is_transformed
from attention_dispatch.state import state

DEFERRED = "the query is shorter than min_seq"
_TRANSFORMED = "can't run under torch.func or forward-mode differentiation; use provider 'native_math'"
_PLAIN_TORCH = ("native", "native_math")


class Selection(NamedTuple):
    """`declined` lists the named providers passed over. With `fell_back`, that was all of them."""

    step: Step
    declined: tuple[tuple[str, str], ...] = ()
    fell_back: bool = False

    @property
    def is_silent(self) -> bool:
        """Whether the fallback policy has nothing to say."""
        return not self.fell_back or any(reason == DEFERRED for _, reason in self.declined)


def shortcut(
    chain: Chain,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> str | None:
    """The provider of `auto.DIRECT` that takes these SDPA arguments as they are, with no request built."""
    if attn_mask is not None and (is_causal or type(attn_mask) is not torch.Tensor):
        return None
    first = chain.first
    if first == "native":
        return first
    if first != "auto" or type(query) is not torch.Tensor:
        return None
    tuning = state.tuning
    if tuning is not None and tuning.may_hold(query, key):
        return None
    direct = auto.shortcut(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if direct is not None and direct != "native" and auto.sdpa_is_restricted():
        return "native"
    return direct


def select(request: Request, chain: Chain) -> Selection:
    """The first provider of the chain that takes the request, or else the choice of `auto`."""
    transformed = is_transformed(request)
    declined: tuple[tuple[str, str], ...] = ()
    for step in chain.steps:
        if step.name == "auto":
            return Selection(_choose_for_auto(request, transformed), declined)
        reason = objection(step, request, transformed)
        if reason is None:
            return Selection(step, declined)
        declined += ((step.name, reason),)
    return Selection(_choose_for_auto(request, transformed), declined, True)


def objection(step: Step, request: Request, transformed: bool = False) -> str | None:
    """Why this provider passes the request on, or None if it takes it."""
    name, adapter, options, problem, may_defer = step
    if problem is not None:
        return problem
    if may_defer and adapter.defers(request, options):
        return DEFERRED
    if transformed and name not in _PLAIN_TORCH:
        return _TRANSFORMED
    return adapter.decline(request, options)


def _choose_for_auto(request: Request, transformed: bool) -> Step:
    if transformed or auto.sdpa_is_restricted():
        names = _PLAIN_TORCH
    else:
        tuning = state.tuning
        tuned = None if tuning is None else tuning.lookup(request)
        if tuned is not None:
            for step in tuned.steps:
                if objection(step, request) is None:
                    return step
        names = auto.candidates(request)
    for name in names:
        step = default_step(name)
        if objection(step, request, transformed) is None:
            return step
    return default_step("native_math")


def sdpa_only_kind(arguments: Arguments) -> str | None:
    """What makes this a call that only SDPA itself can serve, such as "nested tensors"; else None."""
    for tensor in (arguments.query, arguments.key, arguments.value):
        kind = type(tensor)
        # Wrappers such as DTensor hold no memory of their own for a kernel to read.
        if kind is not torch.Tensor and (not issubclass(kind, torch.Tensor) or hasattr(kind, "__tensor_flatten__")):
            return f"{kind.__name__} inputs"
        if tensor.is_nested:
            return "nested tensors"
    return None


def select_sdpa(kind: str, chain: Chain) -> Selection:
    """Walk the chain for a call that only SDPA can serve."""
    declined: tuple[tuple[str, str], ...] = ()
    for step in chain.steps:
        if step.name in ("native", "auto"):
            return Selection(default_step("native"), declined)
        declined += ((step.name, f"only SDPA itself takes {kind}; use provider 'native'"),)
    return Selection(default_step("native"), declined, True)
