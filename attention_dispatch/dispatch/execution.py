"""Running one call on this process: normalise, choose, run."""

from typing import Any

import torch

from attention_dispatch.auto import sdpa_layout
from attention_dispatch.compat.torch_names import is_any_autocast_enabled
from attention_dispatch.dispatch import checks
from attention_dispatch.dispatch.fallback import fall_back
from attention_dispatch.dispatch.normalise import Leading, autocast_dtype, normalise
from attention_dispatch.dispatch.selection import (
    Declined,
    Selection,
    sdpa_only_kind,
    select,
    select_sdpa,
    shortcut,
    walk,
)
from attention_dispatch.errors import AttentionError, UnsupportedCall
from attention_dispatch.request import DEFERRED, Arguments, Request, Result
from attention_dispatch.scope import recording
from attention_dispatch.scope.chains import Chain, Step, default_step
from attention_dispatch.scope.state import Choice, state


def plan(arguments: Arguments, chain: Chain) -> tuple[Selection, Request | None, Leading | None]:
    """Who serves the call. With no request, that provider takes the arguments as they are."""
    query, key, value, attn_mask, dropout_p, is_causal, scale, _, softcap, sinks, mod, lse = arguments
    sdpa_form = softcap is None and sinks is None and mod is None and not lse
    kind = sdpa_only_kind(arguments)
    if kind is not None:
        if not sdpa_form:
            raise UnsupportedCall(f"only SDPA takes {kind}, and it has no softcap, sinks, score_mod or LSE")
        return select_sdpa(kind, chain), None, None
    if sdpa_form:
        direct = shortcut(chain, query, key, value, attn_mask, dropout_p, is_causal, scale)
        if direct is not None:
            passed_over = () if chain.steps[0].problem is None else _unusable_before_first(chain)
            return Selection(default_step("native"), passed_over, direct=direct), None, None
    request, leading = normalise(arguments)
    return select(request, chain), request, leading


def run(arguments: Arguments, choice: Choice) -> Any:
    """What `attention_dispatch` returns for these arguments. No interceptor is asked."""
    checked = _checked(arguments) if choice.checks else False
    selection, request, leading = plan(arguments, chain_of(choice))
    _announce(selection, choice, arguments[:3], arguments)
    if request is None:
        out = selection.direct(*arguments[:6], scale=arguments.scale, enable_gqa=arguments.enable_gqa)
        result = Result(out)
    else:
        result = _run_in_layout(selection.step, request, leading, chain_of(choice))
    if checked:
        checks.check_output(result[0], selection.step.name)
    return _returned(result, leading, arguments.return_lse)


def run_unwatched(arguments: tuple[Any, ...], chain: Chain, fallback: str) -> Any:
    """`run`, less the microseconds that ordinary tensors with no checks, observers or shortcut don't need."""
    request, leading = normalise(arguments)
    step, declined, fell_back = walk(request, chain)
    if fell_back:
        _fall_back(fallback, declined)
    result = _run_in_layout(step, request, leading, chain)
    if leading is None and not request.return_lse:
        return result[0]
    return _returned(result, leading, request.return_lse)


def _run_in_layout(step: Step, request: Request, leading: Leading | None, chain: Chain) -> Result:
    result = run_step(step, request)
    if chain.first != "auto" or step.name == "native":
        return result
    # SDPA's fused kernels take only four dimensions that need no broadcasting.
    out = sdpa_layout.laid_out(result[0], request) if leading is None else sdpa_layout.as_math(result[0])
    return result if out is result[0] else Result(out, result[1])


def _returned(result: Result, leading: Leading | None, return_lse: bool) -> Any:
    out, lse = result
    if leading is not None:
        out = out.reshape(*leading, *out.shape[2:])
        lse = None if lse is None else lse.reshape(*leading, lse.shape[2])
    return (out, lse) if return_lse else out


def choose(request: Request, choice: Choice) -> Step:
    """Pick the provider for a request that is already built, falling back and recording as usual."""
    selection = select(request, chain_of(choice))
    _announce(selection, choice, request.qkv, request)
    return selection.step


def chain_of(choice: Choice) -> Chain:
    return choice.chain or state.environment_chain


def _unusable_before_first(chain: Chain) -> tuple[tuple[str, str], ...]:
    before = chain.steps[: [step.name for step in chain.steps].index(chain.first)]
    return tuple((step.name, str(step.problem)) for step in before)


def _checked(arguments: Arguments) -> bool:
    if sdpa_only_kind(arguments) is not None:
        return False
    request, _ = normalise(arguments)
    if not checks.can_read_values(request):
        return False
    checks.check_inputs(request)
    return True


def _announce(selection: Selection, choice: Choice, qkv: Any, arguments: Arguments | Request) -> None:
    step, declined, fell_back, _ = selection
    if fell_back:
        _fall_back(choice.fallback, declined)
    if not torch.compiler.is_dynamo_compiling() and recording.active:
        recording.notify(step.name, qkv, declined, fell_back, arguments)


def _fall_back(policy: str, declined: Declined) -> None:
    # A call under min_seq is meant to go elsewhere.
    if not any(reason == DEFERRED for _, reason in declined):
        fall_back(policy, declined)


def run_step(step: Step, request: Request) -> Result:
    """Run a provider that has accepted this request. It needs no block, so any thread may call it."""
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
