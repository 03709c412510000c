"""Running one call on this process: find its plan, tell those who asked, and follow it."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attention_dispatch.auto import sdpa_layout
from attention_dispatch.compat.torch_names import is_any_autocast_enabled, sdpa
from attention_dispatch.dispatch import checks
from attention_dispatch.dispatch.fallback import tell
from attention_dispatch.dispatch.normalise import autocast_dtype, normalise
from attention_dispatch.dispatch.plan import Normalised, Plan, make_plan
from attention_dispatch.dispatch.selection import Selection, sdpa_only_kind, select
from attention_dispatch.dispatch.signature import find_plan
from attention_dispatch.errors import AttentionError, KernelFailure
from attention_dispatch.request import Arguments, Request, Result
from attention_dispatch.scope import recording
from attention_dispatch.scope.chains import Chain, Step
from attention_dispatch.scope.state import Choice, state


def run(arguments: tuple[Any, ...], choice: Choice, chain: Chain) -> Any:
    """What `attention_dispatch` returns for these `Arguments`. No interceptor is asked."""
    checked = choice.checks and _checked(arguments)
    plan, normalised, parts = find_plan(arguments, chain)
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, _, sinks, _, return_lse = arguments
    while True:
        selection = plan.selection
        if plan.moved_on or (not is_dynamo_compiling() and recording.active):
            _announce(selection, choice, (query, key, value), Arguments(*arguments))
        stop = None
        if recording.meter is not None:
            note = "mask" if attn_mask is not None else "causal" if is_causal else ""
            fallback = selection.declined if selection.fell_back else ()
            stop = recording.meter(selection.step.name, arguments, note, fallback)
        try:
            if plan.as_given and scale is None and not enable_gqa:  # torch is slow to parse keywords.
                out, lse = sdpa(query, key, value, attn_mask, dropout_p, is_causal), None
            elif plan.as_given:
                out = sdpa(
                    query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
                )
            elif plan.direct is not None:
                out, lse = plan.direct(query, key, value, attn_mask, parts, sinks)
            else:
                out, lse = _run_request(plan, normalised or normalise(arguments))
            break
        except KernelFailure as failure:  # Of a kernel that only running compiles, as flex's.
            plan, normalised = make_plan(
                arguments, chain, (*selection.failed, (selection.step.name, str(failure)))
            )
    if stop is not None:
        stop(out)
    if checked:
        checks.check_output(out, selection.step.name)
    return (out, lse) if return_lse else out


def _run_request(plan: Plan, normalised: Normalised) -> tuple[Any, Any]:
    (request, leading), prepared = normalised, plan.selection.prepared
    out, lse = (
        run_unmetered(plan.selection.step, request) if prepared is None else prepared.attend(*request.tensors)
    )
    if plan.order is not None:
        out = sdpa_layout.in_order(out, plan.order)
    if leading is None:
        return out, lse
    return out.reshape(*leading, *out.shape[2:]), None if lse is None else lse.reshape(*leading, lse.shape[2])


def choose(request: Request, choice: Choice) -> Step:
    """Pick the provider for a request that is already built, falling back and recording as usual."""
    selection = select(request, chain_of(choice))
    _announce(selection, choice, request.qkv, request)
    return selection.step


def chain_of(choice: Choice) -> Chain:
    return choice.chain or state.environment_chain


def _checked(arguments: tuple[Any, ...]) -> bool:
    if sdpa_only_kind(arguments) is not None:
        return False
    request, _ = normalise(arguments)
    if not checks.can_read_values(request):
        return False
    checks.check_inputs(request)
    return True


def _announce(selection: Selection, choice: Choice, qkv: Any, arguments: Arguments | Request) -> None:
    tell(selection, choice.fallback)
    if not is_dynamo_compiling() and recording.active:
        recording.notify(selection.step.name, qkv, selection.declined, selection.fell_back, arguments)


def run_step(step: Step, request: Request) -> Result:
    """Run a provider that has accepted this request. It needs no block, so any thread may call it."""
    stop = None if recording.meter is None else recording.meter(step.name, request.tensors, "parallel", ())
    result = run_unmetered(step, request)
    if stop is not None:
        stop(result[0])
    return result


def run_unmetered(step: Step, request: Request) -> Result:
    """As `run_step`, for a call that is not one more of the user's."""
    name, adapter, options = step.name, step.adapter, step.options
    if is_any_autocast_enabled() and autocast_dtype(request.query) is not None:
        # The inputs are cast already, and adapters choose their own precision from here on.
        with torch.autocast(request.query.device.type, enabled=False):
            result = adapter.run(request, options)
    else:
        result = adapter.run(request, options)
    if not isinstance(result, tuple) or (request.return_lse and result[1] is None):
        wanted = "Result(out, lse), or decline return_lse" if request.return_lse else "Result(out)"
        raise AttentionError(f"the adapter of provider {name!r} must return {wanted}")
    return result  # type: ignore[return-value]  # A plugin's plain pair will do.
