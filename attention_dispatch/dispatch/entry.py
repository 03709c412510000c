"""The entry point, and `explain`, which says what it would do."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attention_dispatch.compat.tracing import constant
from attention_dispatch.dispatch import execution
from attention_dispatch.dispatch.plan import describe, make_plan
from attention_dispatch.dispatch.rehearsal import rehearse
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.request import Arguments
from attention_dispatch.scope.blocks import current
from attention_dispatch.scope.chains import Chain, resolve
from attention_dispatch.scope.state import Choice, read_block, read_interceptor, state
from attention_dispatch.utils.text import table


def attention_dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: Mapping[str, Any] | None = None,
    *,
    provider: str | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
) -> Any:
    """`F.scaled_dot_product_attention`, on the chosen provider. The first eight arguments are SDPA's.

    Args:
        attn_mask: A tensor, one of `masks`, a `CausalBias` or a `BlockMask`. With `is_causal`, both apply.
        attention_kwargs: The provider's options for this call. They override a block's, key by key.
        provider: A name or chain, which wins over any block, default or variable.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        sinks: One unscaled logit per query head, which joins the softmax's denominator and the log-sum-exp.
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)`, as in FlexAttention.
        return_lse: Return `(out, lse)`, with each row's natural log-sum-exp. It is (..., heads, length), in
            float32 or wider, differentiable, and taken before dropout.
    """
    if is_dynamo_compiling():
        _note_dispatch()
        choice, interceptor = current(), state.interceptor
    else:
        state.dispatched = True
        choice, interceptor = read_block() or state.default, read_interceptor()
    if attention_kwargs is not None:
        chain = _chain_for_this_call(choice, provider, attention_kwargs)
    elif provider is not None:
        chain = resolve(provider)
    else:
        chain = choice.chain or state.environment_chain
    arguments = (
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa,
        softcap, sinks, score_mod, return_lse,
    )  # fmt: skip
    if interceptor is None:
        return execution.run(arguments, choice, chain)
    return interceptor(Arguments(*arguments), Choice(chain, choice.fallback, choice.checks))


# torch's own context_parallel finds the attribute of F that it must wrap by this name.
attention_dispatch.__name__ = "scaled_dot_product_attention"


@dataclass(frozen=True)
class Explanation:
    """`provider` would run the call. `declined` maps each named provider passed over to its reason.

    Where `auto` chose, `rule` is the row that applied, and `passed_over` has those that it tried first.
    `kernels` are those of ours that the call launches, forward and backward.
    """

    provider: str
    declined: dict[str, str]
    rule: str | None = None
    passed_over: dict[str, str] = field(default_factory=dict)
    kernels: tuple[str, ...] = ()

    def __str__(self) -> str:
        rows = [(name, f"declines: {reason}") for name, reason in self.declined.items()]
        rows += [("auto", self.rule)] if self.rule else []
        rows += [(name, f"passed over: {reason}") for name, reason in self.passed_over.items()]
        verdict = f"runs: {', '.join(self.kernels)}" if self.kernels else "runs"
        return table(("provider", "verdict"), [*rows, (self.provider, verdict)])


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    attention_kwargs: Mapping[str, Any] | None = None,
    *,
    provider: str | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
) -> Explanation:
    """Say which provider would serve this call, and why others would not. It runs no attention.

    Where every named provider declines, it names the choice of `auto`, whatever `fallback` is. It compiles
    any of our kernels that the call needs, since one that fails would change the answer.

    The result prints as a table. It has `provider`, `declined` (from name to reason), and `kernels`: those of
    ours that the call launches, forward and backward. Where `auto` chose, `rule` is the row that applied, and
    `passed_over` has the providers that it tried first, with reasons.
    """
    _note_dispatch()
    arguments = Arguments(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa,
        softcap, sinks, score_mod, return_lse,
    )  # fmt: skip
    chain = _chain_for_this_call(current(), provider, {} if attention_kwargs is None else attention_kwargs)
    plan, _ = make_plan(arguments, chain, logs=False)
    rehearse(plan, arguments)
    selection = plan.selection
    name, rule, _, kernels = describe(selection)
    return Explanation(name, dict(selection.declined), rule, dict(selection.passed_over), kernels)


def _chain_for_this_call(choice: Choice, provider: str | None, options: Mapping[str, Any]) -> Chain:
    if not isinstance(options, Mapping):
        raise InvalidArguments(f"attention_kwargs={options!r} is not a dict of the provider's options")
    if provider is not None:
        return resolve(provider, options)
    chain = execution.chain_of(choice)
    return resolve(chain.provider, {**dict(chain.options), **options}) if options else chain


@constant
def _note_dispatch() -> None:
    state.dispatched = True
