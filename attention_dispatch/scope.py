"""Choosing a provider for a block, a function or the process, and keeping it through a recompute."""

import functools
import inspect
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F

from attention_dispatch import checkpointing, recording
from attention_dispatch.chains import resolve
from attention_dispatch.state import Choice, Interceptor, state
from attention_dispatch.tracing import constant

Function = TypeVar("Function", bound=Callable[..., Any])


class attention_provider:
    """Run attention on `provider` inside this block, or this decorated function.

    `provider` is a name, an `AttentionProvider`, or a chain such as `"flash_3,flash,native"`. `fallback`
    (`"warn"`, `"error"` or `"quiet"`) and `checks` are inherited when None. Other keywords are the
    provider's options. The choice belongs to the present thread or task.
    """

    def __init__(
        self, provider: str, *, fallback: str | None = None, checks: bool | None = None, **options: Any
    ) -> None:
        self._provider, self._fallback, self._checks, self._options = provider, fallback, checks, options

    def __enter__(self) -> None:
        state.block = self._choice()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        block = state.block
        state.block = None if block is None else block.outer
        if error_type is None and not torch.compiler.is_dynamo_compiling():
            _warn_if_unrouted()

    def __call__(self, function: Function) -> Function:
        if inspect.iscoroutinefunction(function):

            async def scoped(*args: Any, **kwargs: Any) -> Any:
                with self:
                    return await function(*args, **kwargs)

        elif inspect.isgeneratorfunction(function):

            def scoped(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
                return (yield from _resume_within(self, function(*args, **kwargs)))

        else:

            def scoped(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
                with self:
                    return function(*args, **kwargs)

        return cast(Function, functools.wraps(function)(scoped))

    def _choice(self) -> Choice:
        _keep_through_checkpoints()
        block = state.block
        inherited = state.default if block is None else block
        fallback, checks = _policy(self._fallback, self._checks, inherited.fallback, inherited.checks)
        return Choice(resolve(self._provider, self._options), fallback, checks, block)


def set_default_provider(
    provider: str, *, fallback: str | None = None, checks: bool | None = None, **options: Any
) -> None:
    """Choose the provider for every thread, outside blocks. A setting left as None is the environment's."""
    _keep_through_checkpoints()
    fallback, checks = _policy(fallback, checks, state.settings.fallback, state.settings.checks)
    state.default = Choice(resolve(provider, options), fallback, checks)


def bind(fn: Function) -> Function:
    """`fn`, tied to the present choice wherever it is later called."""
    if torch.compiler.is_dynamo_compiling():
        return fn  # The choice is baked into the graph.
    choice, interceptor, observers = current(), state.interceptor, recording.observers.get()

    def bound(*args: Any, **kwargs: Any) -> Any:
        outer = state.block, state.interceptor
        state.block, state.interceptor = choice, interceptor
        try:
            if torch.compiler.is_dynamo_compiling():
                return fn(*args, **kwargs)
            with recording.carried(observers):
                return fn(*args, **kwargs)
        finally:
            state.block, state.interceptor = outer

    return cast(Function, functools.wraps(fn, updated=())(bound))


def current() -> Choice:
    """The choice in force: the innermost block's, or else the default."""
    block = state.block
    return state.default if block is None else block


@contextmanager
def intercepting(interceptor: Interceptor | None) -> Iterator[None]:
    """Hand each call of this block to `interceptor`, also in a recompute. None lifts an outer one."""
    _keep_through_checkpoints()
    outer = state.interceptor
    state.interceptor = interceptor
    try:
        yield
    finally:
        state.interceptor = outer


@constant
def _policy(fallback: Any, checks: Any, outer_fallback: str, outer_checks: bool) -> tuple[str, bool]:
    fallback = outer_fallback if fallback is None else fallback
    checks = outer_checks if checks is None else checks
    if fallback in ("warn", "error", "quiet") and isinstance(checks, bool):
        return fallback, checks
    from attention_dispatch.settings import Settings, validate  # Late: pydantic is slow to import.

    settings = validate(Settings, {"fallback": fallback, "checks": checks})
    return settings.fallback, settings.checks


@constant
def _keep_through_checkpoints() -> None:
    checkpointing.bind_recomputes(bind)


def is_routed() -> bool:
    """Whether SDPA has been replaced, by `install` or by hand."""
    return F.scaled_dot_product_attention is not torch._C._nn.scaled_dot_product_attention


def _warn_if_unrouted() -> None:
    if not state.dispatched and not is_routed():
        warnings.warn(
            "a provider was chosen, but no attention call reached the dispatcher; "
            "call attention_dispatch.install() first, so that your model's SDPA calls do",
            stacklevel=3,
        )


def _resume_within(block: attention_provider, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """Hold the block while the generator runs, and not while its consumer does."""
    resume: Callable[[Any], Any] = steps.send
    received: Any = None
    while True:
        with block:
            try:
                item = resume(received)
            except StopIteration as stop:
                return stop.value
        try:
            resume, received = steps.send, (yield item)
        except BaseException as error:
            resume, received = steps.throw, error
