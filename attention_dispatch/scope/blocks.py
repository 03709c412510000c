"""Choosing a provider for a block, a function or the process, and keeping it through a recompute."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F

from attention_dispatch.compat.torch_names import graph_task_id, sdpa
from attention_dispatch.compat.tracing import assign, constant
from attention_dispatch.scope import checkpointing, recording
from attention_dispatch.scope.chains import resolve
from attention_dispatch.scope.decorating import decorate
from attention_dispatch.scope.state import Choice, Interceptor, state
from attention_dispatch.scope.switches import Switches

Function = TypeVar("Function", bound=Callable[..., Any])


class attention_provider:
    """Run attention on `provider` inside this block, or this decorated function, coroutine or generator.

    The choice belongs to the present thread or task, and blocks nest. Names and options are checked on
    entering the block.

    Args:
        provider: A name, an `AttentionProvider`, or a chain such as `"flash_3,flash,native"`. Case, outer
            spaces and `-` for `_` don't matter, and `sdpa` is another name for `native`.
        fallback: `"warn"`, `"error"` or `"quiet"`, for a call that the whole chain declines. None inherits
            it.
        checks: Whether to look for NaN and infinity in inputs and outputs, which waits for the GPU. Mistakes
            that could give a wrong result are always checked. Calls that go straight to SDPA get its own
            errors, unless this is set. None inherits it.
        **options: Each goes to every provider of the chain that declares it. They are not inherited.
    """

    def __init__(
        self, provider: str, *, fallback: str | None = None, checks: bool | None = None, **options: Any
    ) -> None:
        self._provider, self._fallback, self._checks, self._options = provider, fallback, checks, options

    def __enter__(self) -> None:
        block = self._choice()
        assign(state, "block", block)
        if torch.compiler.is_dynamo_compiling():
            _keep_through_checkpoints()
        else:
            checkpointing.enter_block(block, capture_choice)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        block = state.block
        assign(state, "block", None if block is None else block.outer)
        if not torch.compiler.is_dynamo_compiling():
            checkpointing.leave_block(block)
            if error_type is None:
                _warn_if_unrouted()

    def __call__(self, function: Function) -> Function:
        return decorate(function, self._copy)

    def _copy(self) -> "attention_provider":
        """torch.compile only enters a context manager that it has seen being made."""
        return attention_provider(
            self._provider, fallback=self._fallback, checks=self._checks, **self._options
        )

    def _choice(self) -> Choice:
        inherited = current()
        fallback, checks = _policy(self._fallback, self._checks, inherited.fallback, inherited.checks)
        return Choice(resolve(self._provider, self._options), fallback, checks, state.block)


def set_default_provider(
    provider: str, *, fallback: str | None = None, checks: bool | None = None, **options: Any
) -> None:
    """Choose the provider for every thread, outside blocks. A setting left as None is the environment's."""
    _keep_through_checkpoints()
    fallback, checks = _policy(fallback, checks, state.settings.fallback, state.settings.checks)
    state.default = Choice(resolve(provider, options), fallback, checks)


def bind(fn: Function) -> Function:
    """`fn`, tied to the present choice wherever it is later called, as in a thread pool or a callback.

    In a backward pass it also sees the tuning, the `sdpa_kernel` switches and the determinism flag of its
    forward pass, as a recompute under `torch.utils.checkpoint` does. torch's switches are process-wide, so
    other threads see them too while it runs.
    """
    if torch.compiler.is_dynamo_compiling():
        return fn  # The choice is baked into the graph.
    switches = Switches()

    @contextmanager
    def one_pass() -> Iterator[None]:
        """A call outside a backward pass is a forward one, which must leave the process's switches alone."""
        if torch.compiler.is_dynamo_compiling():
            yield
        elif graph_task_id() >= 0:
            with switches.restored():
                yield
        else:
            switches.before_forward()
            yield
            switches.after_forward()

    return decorate(decorate(fn, capture_choice()), one_pass)


def capture_choice() -> Callable[[], "_Binding"]:
    """A maker of blocks, in each of which the present choice holds again."""
    return _Binding(current(), state.interceptor, recording.observers.get(), threading.get_ident()).copy


class _Binding:
    """A block that puts back the choice, interceptor and observers of an earlier time."""

    def __init__(self, choice: Choice, interceptor: Interceptor | None, observers: Any, thread: int) -> None:
        self.choice, self.interceptor, self.observers, self.thread = choice, interceptor, observers, thread

    def copy(self) -> "_Binding":
        return _Binding(self.choice, self.interceptor, self.observers, self.thread)

    def __enter__(self) -> None:
        self.outer = state.block, state.interceptor
        assign(state, "block", self.choice)
        assign(state, "interceptor", self.interceptor)
        if not torch.compiler.is_dynamo_compiling():
            checkpointing.enter_block(self, capture_choice)
            self.outer_observers = recording.observers.get()
            waiting = recording.waiting_for_backward(self.thread)
            recording.observers.set((*self.outer_observers, *self.observers, *waiting))

    def __exit__(self, *_: object) -> None:
        assign(state, "block", self.outer[0])
        assign(state, "interceptor", self.outer[1])
        if not torch.compiler.is_dynamo_compiling():
            recording.observers.set(self.outer_observers)
            checkpointing.leave_block(self)


def current() -> Choice:
    """The choice in force: the innermost block's, or else the default."""
    block = state.block
    return state.default if block is None else block


def is_chosen() -> bool:
    """Whether a block, the default or ATTN_PROVIDER names a provider, be it `auto`."""
    return current().chain is not None or state.environment_names_provider


@constant
def _policy(fallback: Any, checks: Any, outer_fallback: str, outer_checks: bool) -> tuple[str, bool]:
    fallback = outer_fallback if fallback is None else fallback
    checks = outer_checks if checks is None else checks
    if fallback in ("warn", "error", "quiet") and isinstance(checks, bool):
        return fallback, checks
    from attention_dispatch.scope.settings import Settings, validate  # Late: pydantic is slow to import.

    settings = validate(Settings, {"fallback": fallback, "checks": checks})
    return settings.fallback, settings.checks


@constant
def _keep_through_checkpoints() -> None:
    checkpointing.bind_recomputes(capture_choice)


def note_choice_on(module: torch.nn.Module) -> None:
    """The fast path of the transformer round such a module would go round its `forward`."""
    if isinstance(module, (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer)):
        state.has_layer_choices = True


def is_routed() -> bool:
    """Whether SDPA has been replaced, by `install` or by hand."""
    return F.scaled_dot_product_attention is not sdpa


def _warn_if_unrouted() -> None:
    if not state.dispatched and not is_routed():
        warnings.warn(
            "a provider was chosen, but no attention call reached the dispatcher; "
            "call attention_dispatch.install() first, so that your model's SDPA calls do",
            stacklevel=3,
        )
