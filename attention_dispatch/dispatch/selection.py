"""Which provider serves a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from attention_dispatch.auto import faults, rules
from attention_dispatch.backends import native
from attention_dispatch.compat.tracing import is_exporting, is_jit_tracing
from attention_dispatch.request import DEFERRED, Request, is_transformed
from attention_dispatch.scope.chains import Chain, Step, default_step
from attention_dispatch.scope.state import state

_TRANSFORMED = "can't run under torch.func or forward-mode differentiation; use provider 'native_math'"

# (provider, reason) pairs.
Declined = tuple[tuple[str, str], ...]


class Selection(NamedTuple):
    """`declined` lists the named providers passed over. With `fell_back`, that was all of them."""

    step: Step
    declined: Declined = ()
    fell_back: bool = False
    direct: rules.Direct = native.sdpa  # What runs a call that needs no request.


def shortcut(
    chain: Chain,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> rules.Direct | None:
    """SDPA, if `native` takes these arguments as they are, with no request built."""
    first = chain.first
    if first != "native" and (first != "auto" or type(query) is not Tensor):
        return None
    if attn_mask is not None and (is_causal or type(attn_mask) is not Tensor):
        return None
    if first == "native":
        return native.sdpa
    if scale is not None and isinstance(scale, Tensor):
        return native.sdpa if is_jit_tracing() else None  # A trace makes a tensor of each size.
    direct = rules.shortcut(query, key, value, attn_mask, dropout_p, is_causal, scale)
    if direct is None:
        return None
    tuning = state.tuning
    if tuning is not None and tuning.may_overrule("native", query, key):
        return None
    return direct


def select(request: Request, chain: Chain) -> Selection:
    """The first provider of the chain that takes the request, or else the choice of `auto`."""
    return Selection(*walk(request, chain))


def walk(request: Request, chain: Chain) -> tuple[Step, Declined, bool]:
    """`select` as a bare tuple, which is quicker to make."""
    if request.is_empty:
        return default_step("native_math"), (), False
    transformed = is_transformed(request)
    declined: Declined = ()
    for step in chain.steps:
        if step.name == "auto":
            return _choose_for_auto(request, transformed), declined, False
        reason = decline(step, request, transformed)
        if reason is None:
            return step, declined, False
        declined += ((step.name, reason),)
    return _choose_for_auto(request, transformed), declined, True


def decline(step: Step, request: Request, transformed: bool = False) -> str | None:
    """Why this provider passes the request on, or None if it takes it."""
    if step.problem is not None:
        return step.problem
    if transformed and not step.transformable:
        # Another's `decline` may read what such a tensor lacks, as its address.
        deferred = step.bundled and step.adapter.decline(request, step.options) == DEFERRED
        return DEFERRED if deferred else _TRANSFORMED
    return step.adapter.decline(request, step.options)


def _choose_for_auto(request: Request, transformed: bool) -> Step:
    traced = is_jit_tracing()
    if traced or transformed or faults.sdpa_is_restricted():
        sdpa = default_step("native")
        if decline(sdpa, request) is not None:
            return default_step("native_math")
        if traced:
            return sdpa
        ours = () if transformed else ("triton",)
        return _first_without_fault(("native", *ours, "native_flash", "native_efficient"), request)
    tuning = state.tuning
    tuned = None if tuning is None else tuning.lookup(request)
    if tuned is not None and decline_for_auto(tuned.steps[0], request) is None:
        return tuned.steps[0]
    return by_rules(request)


def decline_for_auto(step: Step, request: Request) -> str | None:
    """As `decline`. Users who name `native` accept its faults, and users of `auto` do not."""
    # An exported program picks its kernel where it runs.
    fault = faults.of_sdpa(request) if step.name == "native" and not is_exporting() else None
    return fault or decline(step, request)


def by_rules(request: Request) -> Step:
    """The choice of `auto` where no tuning holds: an exact provider."""
    return _first_without_fault(rules.candidates(request), request)


def _first_without_fault(names: Sequence[str], request: Request) -> Step:
    for name in names:
        step = default_step(name)
        if decline_for_auto(step, request) is None:
            return step
    return default_step("native_math")


def sdpa_only_kind(arguments: tuple[Any, ...]) -> str | None:
    """What makes these `Arguments` a call that only SDPA can serve, such as "nested tensors"; else None."""
    for tensor in arguments[:3]:
        kind = type(tensor)
        # Wrappers such as DTensor hold no memory of their own for a kernel to read.
        if kind is not Tensor and (not issubclass(kind, Tensor) or hasattr(kind, "__tensor_flatten__")):
            return f"{kind.__name__} inputs"
        if tensor.is_nested:
            return "nested tensors"
    return None


def select_sdpa(kind: str, chain: Chain) -> Selection:
    """Walk the chain for a call that only SDPA can serve."""
    declined: Declined = ()
    for step in chain.steps:
        if step.name in ("native", "auto"):
            return Selection(default_step("native"), declined)
        declined += ((step.name, f"only SDPA itself takes {kind}; use provider 'native'"),)
    return Selection(default_step("native"), declined, True)
