"""The entry point of linear attention: check, choose, run."""

from typing import TYPE_CHECKING, Any

import torch

from attention_dispatch.compat.torch_names import is_any_autocast_enabled, may_have_tangents
from attention_dispatch.compat.tracing import in_torch_func
from attention_dispatch.dispatch.checks import holds_values
from attention_dispatch.dispatch.fallback import fall_back
from attention_dispatch.dispatch.plan import is_logged, log_choice
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.linear import fla, native
from attention_dispatch.linear.request import LinearRequest, LinearResult, build_request
from attention_dispatch.request import Adapter, has_tangent
from attention_dispatch.scope import recording
from attention_dispatch.scope.blocks import current
from attention_dispatch.scope.chains import Step, default_step, resolve
from attention_dispatch.scope.state import state

if TYPE_CHECKING:
    _adapters: list[Adapter[LinearRequest, LinearResult]] = [fla, native]


def linear_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    log_decay: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    low_rank: tuple[torch.Tensor, torch.Tensor] | None = None,
    bonus: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    provider: str | None = None,
) -> Any:
    """Causal linear attention on (batch, heads, length, dim) tensors.

    At each token a head's state `S` decays by `exp(log_decay)`, takes `outer(k, v)`, and gives `scale * q @
    S`.

    `query`, `key` and `value` share a dtype, or are cast by autocast, and only value's dim may differ: repeat
    shared heads first. The other tensors broadcast, and may have any floating-point dtype. Every
    floating-point input gets a gradient, and none is changed.

    Args:
        log_decay: At most 0, and (heads,), (batch, heads, length) or (batch, heads, length, key dim). Keep it
            in float32. `-inf` clears the state, but for what `low_rank` carries over.
        beta: (batch, heads, length), after its sigmoid. The write becomes the delta rule's `beta * outer(k, v
            - k @ S)`.
        low_rank: `(a, b)`, each shaped like `key`. The decay step becomes `S = exp(log_decay) * S + outer(b,
            a @ S)`, both terms from the old state. Together with `beta`, a token costs two steps.
        bonus: (heads, key dim). A token then reads before its decay and write, and gives `scale * q @ (S +
            outer(bonus * k, v))`.
        scale: By default `key_dim ** -0.5`.
        initial_state: (sequences, heads, key dim, value dim); by default zeros.
        return_state: Return `(out, state)`, with the last state in float32 or wider.
        cu_seqlens: The offsets of packed documents in a batch of 1, from 0 to the length. Each has a state of
            its own, and may be empty. They are checked on the host, which waits for a GPU tensor and rules
            out capture in a CUDA graph.
        provider: A name or chain; by default ATTN_LINEAR_PROVIDER, or `auto`. Blocks do not choose it.
    """
    request = build_request(
        query, key, value, log_decay, beta, scale, initial_state, return_state, cu_seqlens, low_rank, bonus
    )
    choice = current()
    provider = state.settings.linear_provider if provider is None else provider
    step, declined, fell_back = select(request, provider)
    if fell_back:
        fall_back(choice.fallback, declined)
    if is_logged():
        log_choice(query, key, ("linear",), step.name, None, tuple(declined), ())
    checked = choice.checks and holds_values(request.query)
    if checked:
        _check_inputs(request)
    if not torch.compiler.is_dynamo_compiling() and recording.active:
        recording.notify(step.name, (request.query, request.key, request.value), declined, fell_back)
    stop = None
    if recording.meter is not None:
        fallback = tuple(declined) if fell_back else ()
        stop = recording.meter(step.name, tuple(request.tensors.values()), "linear", fallback)

    if is_any_autocast_enabled() and not request.query.is_meta:
        with torch.autocast(request.query.device.type, enabled=False):  # It would round the state to 16 bits.
            out, last_state = _run(step, request)
    else:
        out, last_state = _run(step, request)
    if stop is not None:
        stop(out)
    if checked and not out.isfinite().all():
        raise InvalidArguments(
            f"provider {step.name!r} turned finite inputs into NaN or infinity; use a wider dtype, with "
            "beta normalise the keys, and with low_rank keep the decay step from growing the state"
        )
    return (out, last_state) if return_state else out


def select(request: LinearRequest, provider: str) -> tuple[Step, list[tuple[str, str]], bool]:
    """Who serves the request, the named providers passed over and why, and whether that was all."""
    declined: list[tuple[str, str]] = []
    for step in resolve(provider).steps:
        if step.name == "auto":
            return _choose_for_auto(request), declined, False
        reason = step.problem or _decline(step, request)
        if reason is None:
            return step, declined, False
        declined.append((step.name, reason))
    return _choose_for_auto(request), declined, True


def _decline(step: Step, request: LinearRequest) -> str | None:
    if step.linear is None:
        return "it has no linear attention; use provider 'auto', 'fla' or 'native'"
    if not step.transformable and _is_transformed(request):
        return "can't run under torch.func or forward-mode differentiation; use provider 'native'"
    return step.linear.decline(request, step.options) or _decline_unlisted(step.linear, request)


def _decline_unlisted(adapter: object, request: LinearRequest) -> str | None:
    """An adapter that has never heard of these arguments would run the call without them."""
    for name in ("low_rank", "bonus"):
        if getattr(request, name) is not None and name not in getattr(adapter, "FEATURES", ()):
            return f"its linear adapter's FEATURES lack {name}; use provider 'auto', or add it there"
    return None


def _choose_for_auto(request: LinearRequest) -> Step:
    # In this order, so that a call which fla would decline never pays for importing it.
    suits_fla = fla.decline(request, None) is None and not _is_transformed(request)
    suits_fla = suits_fla and default_step("fla").problem is None and not fla.blurs_decay_gradient(request)
    return default_step("fla" if suits_fla else "native")


def _is_transformed(request: LinearRequest) -> bool:
    return in_torch_func() or (may_have_tangents() and has_tangent(*request.tensors.values()))


def _run(step: Step, request: LinearRequest) -> LinearResult:
    assert step.linear is not None
    result = step.linear.run(request, step.options)
    if isinstance(result, tuple) and not (request.return_state and LinearResult(*result).state is None):
        return LinearResult(*result)
    wanted = "(out, state), or decline return_state" if request.return_state else "(out)"
    raise AttentionError(f"the linear adapter of provider {step.name!r} must return LinearResult{wanted}")


def _check_inputs(request: LinearRequest) -> None:
    for name, tensor in request.tensors.items():
        if name == "log_decay":
            if not (tensor <= 0).all():
                raise InvalidArguments("log_decay holds NaN or a value above 0; pass the decay's logarithm")
        elif not tensor.isfinite().all():
            raise InvalidArguments(f"{name} holds NaN or infinity; look at the layer that made it")
