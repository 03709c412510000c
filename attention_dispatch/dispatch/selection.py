"""Which provider serves a request."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.auto import faults, rules
from attention_dispatch.errors import KernelFailure
from attention_dispatch.request import DEFERRED, Prepared, Request, is_transformed
from attention_dispatch.scope.chains import Chain, Step, default_step
from attention_dispatch.scope.state import state

_TRANSFORMED = "can't run under torch.func or forward-mode differentiation; use provider 'native_math'"
_TUNED = rules.Row("is in the tuning file", lambda request: True, (), "that provider was measured to be best")

# (provider, reason) pairs.
Declined = tuple[tuple[str, str], ...]


class Selection(NamedTuple):
    """`declined` lists the named providers passed over. With `fell_back`, that was all of them.

    `row` is the rule of `auto`, if that chose, and `passed_over` are the providers that it tried first.
    `failed` are those of either kind whose kernels can't run. It `lasts` if it holds for its whole signature.
    """

    step: Step
    declined: Declined = ()
    fell_back: bool = False
    row: rules.Row | None = None
    passed_over: Declined = ()
    failed: Declined = ()
    lasts: bool = True
    prepared: Prepared | None = None


class _Search:
    def __init__(self, request: Request, failed: Declined) -> None:
        self.request, self.failed, self.lasts = request, failed, True
        self.prepared: Prepared | None = None

    def refusal(self, step: Step, reason: str | None) -> str | None:
        """`reason`, or else why the provider's kernels can't run. With None, it is prepared."""
        self.lasts = self.lasts and (step.planned or step.problem is not None)
        for name, failure in self.failed:
            reason = failure if name == step.name else reason
        if reason is None and step.planned and not torch.compiler.is_compiling():
            try:
                self.prepared = step.prepare(self.request)
            except KernelFailure as failure:
                self.failed += ((step.name, str(failure)),)
                return str(failure)
        return reason

    def by_auto(self, tuned: bool) -> tuple[Step, rules.Row | None, Declined]:
        request = self.request
        passed_over: Declined = ()
        row = rules.first_fitting(rules.FIRST, request)
        tuning = state.tuning if tuned and row is None else None
        chain = None if tuning is None else tuning.lookup(request)
        if chain is not None:
            step = chain.steps[0]
            reason = self.refusal(step, decline_for_auto(step, request))
            if reason is None:
                return step, _TUNED, ()
            passed_over += ((step.name, reason),)
        if row is None:
            row = rules.first_fitting(rules.rows_for(request.capability[0]), request)
        for name in () if row is None else row.providers:
            step = default_step(name)
            reason = self.refusal(step, decline_for_auto(step, request))
            if reason is None:
                return step, row, passed_over
            passed_over += ((name, reason),)
        return default_step("native_math"), row, passed_over


def select(request: Request, chain: Chain, failed: Declined = ()) -> Selection:
    """The first provider of the chain that takes the request, or else the choice of `auto`."""
    if request.is_empty:
        return Selection(default_step("native_math"))
    search, transformed, fell_back = _Search(request, failed), is_transformed(request), True
    declined: Declined = ()
    for step in chain.steps:
        if step.name == "auto":
            fell_back = False
            break
        reason = search.refusal(step, decline(step, request, transformed))
        if reason is None:
            return Selection(step, declined, False, None, (), search.failed, search.lasts, search.prepared)
        declined += ((step.name, reason),)
    step, row, passed_over = search.by_auto(tuned=True)
    findings = search.failed, search.lasts, search.prepared
    return Selection(step, declined, fell_back, row, passed_over, *findings)


def by_rules(request: Request) -> Step:
    """The choice of `auto` where no tuning holds: an exact provider."""
    return _Search(request, ()).by_auto(tuned=False)[0]


def decline(step: Step, request: Request, transformed: bool = False) -> str | None:
    """Why this provider passes the request on, or None if it takes it."""
    if step.problem is not None:
        return step.problem
    if transformed and not step.transformable:
        # Another's `decline` may read what such a tensor lacks, as its address.
        deferred = step.bundled and step.adapter.decline(request, step.options) == DEFERRED
        return DEFERRED if deferred else _TRANSFORMED
    return step.adapter.decline(request, step.options) or None


def decline_for_auto(step: Step, request: Request) -> str | None:
    """As `decline`. Users who name one of torch's providers accept its faults, and users of `auto` do not."""
    return faults.of_provider(step.name, request) or decline(step, request)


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
    """Walk the chain for a call that SDPA takes as it is. Any usable provider before it can't take `kind`."""
    declined: Declined = ()
    for step in chain.steps:
        if step.name in ("native", "auto"):
            return Selection(default_step("native"), declined)
        declined += ((step.name, step.problem or f"only SDPA itself takes {kind}; use provider 'native'"),)
    return Selection(default_step("native"), declined, True)
