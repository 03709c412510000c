"""Trials of `linear_attention`'s providers against the token loop."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

from attention_dispatch import registry
from attention_dispatch.bench.measure import Contender, Trial
from attention_dispatch.bench.runner import Trials
from attention_dispatch.conformance.candidates import unless_named
from attention_dispatch.conformance.linear import VARIANTS, Shape, Tensors, as_arguments, make_inputs
from attention_dispatch.conformance.linear_reference import recurrence
from attention_dispatch.conformance.reference import relative_error
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.linear.dispatch import linear_attention
from attention_dispatch.linear.recurrent import as_tokens, token_by_token
from attention_dispatch.scope.chains import resolve
from attention_dispatch.scope.state import state
from attention_dispatch.utils.text import suggest

_GPU_SHAPE, _CPU_SHAPE = (1, 16, 4096, 128), (1, 2, 1024, 64)
# Past these the loop takes minutes, or keeps too many states for its backward. `native` is a baseline too.
_LONGEST_LOOP = 4096
_MOST_LOOP_STATE_ELEMENTS = 2**31
_JUDGED_TOKENS = 256  # They depend on no later token, so the float64 loop can stop there.


def trials(
    variants: list[str], shapes: list[Shape], providers: list[str], device: torch.device, dtype: torch.dtype
) -> Trials:
    """Each variant at each shape. What is left empty takes its default."""
    for variant in variants:
        if variant not in VARIANTS:
            raise InvalidArguments(f"no variant is named {variant!r}; {suggest(variant, VARIANTS)}")
    names = [resolve(name).first for name in providers]
    if not names:
        names = [x.provider for x in unless_named(registry.linear_names(), references=device.type != "cuda")]
    state.dispatched = True  # No softmax call will come, and the runner's block would warn of that.
    return {
        _name(variant, shape): partial(prepare, variant, shape, names, device, dtype)
        for variant in variants or VARIANTS
        for shape in shapes or [_GPU_SHAPE if device.type == "cuda" else _CPU_SHAPE]
    }


def _name(variant: str, shape: Shape) -> str:
    return f"{variant}-{'x'.join(map(str, shape))}"


def prepare(
    variant: str, shape: Shape, providers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> Trial:
    batch, heads, length, dim = shape
    inputs = make_inputs(variant, shape, device, dtype, decay_rate=0.05)

    def named(tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        return as_arguments(dict(zip(inputs, tensors, strict=True)))

    def loop(*tensors: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros(batch, heads, dim, dim, device=device)
        arguments = named(tensors)
        bonus = arguments.pop("bonus", None)
        return token_by_token(as_tokens(**arguments), zeros, dim**-0.5, bonus)[0]

    def loop_declines(query: torch.Tensor, *others: torch.Tensor) -> str | None:
        if length > _LONGEST_LOOP:
            return f"too slow past {_LONGEST_LOOP} tokens"
        too_large = query.requires_grad and query.numel() * dim > _MOST_LOOP_STATE_ELEMENTS
        return "its backward would keep too many states" if too_large else None

    def attend(provider: str, *tensors: torch.Tensor) -> torch.Tensor:
        return linear_attention(**named(tensors), provider=provider)

    contenders = [Contender("token-loop", loop, baseline=True, decline=loop_declines)]
    for name in dict.fromkeys(providers):
        contenders.append(Contender(name, partial(attend, name), name, baseline=name == "native"))
    generator = torch.Generator(device).manual_seed(1)
    return Trial(
        workload=_name(variant, shape),
        description=f"linear attention, {shape}, {str(dtype).removeprefix('torch.')}",
        shape=shape,
        inputs=list(inputs.values()),
        grad_out=torch.randn(shape, generator=generator, device=device, dtype=dtype),
        # The recurrence's own: a write and a read of the state, a read for beta, and both for low_rank.
        forward_flops=(4.0 + 2 * ("beta" in inputs) + 4 * ("a" in inputs))
        * batch
        * heads
        * length
        * dim
        * dim,
        contenders=contenders,
        error=_judge(inputs),
    )


def _judge(inputs: Tensors) -> Callable[[torch.Tensor, torch.Tensor | None], float]:
    """Compares one head's first tokens of the output, or of the query's gradient, with float64."""
    corner = (slice(1), slice(1), slice(_JUDGED_TOKENS))
    dim = inputs["key"].shape[3]

    @cache
    def expected(grad_out: torch.Tensor | None) -> torch.Tensor:
        exact = {name: (x[corner] if x.dim() > 2 else x[:1]).double().cpu() for name, x in inputs.items()}
        query = exact["query"].requires_grad_(grad_out is not None)
        zeros = query.new_zeros(1, 1, dim, dim)
        out, _ = recurrence(**as_arguments(exact), initial_state=zeros, scale=dim**-0.5)
        return out if grad_out is None else torch.autograd.grad(out, query, grad_out[corner].to(out))[0]

    return lambda result, grad_out: relative_error(result[corner].cpu(), expected(grad_out))
