"""Watching calls: `record`, the observers that it and the tuner are built on, and the report's meter."""

import collections
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from attention_dispatch.compat.torch_names import graph_task_id
from attention_dispatch.compat.tracing import hint, is_jit_tracing
from attention_dispatch.utils.text import table

Shape = tuple[int | None, ...]

# Decoding has a new shape for every token.
_MOST_SHAPES = 30


@dataclass(frozen=True)
class Call:
    """One call, without its tensors. In a shape, None is the ragged dimension of a nested tensor.

    `declined` maps each named provider that was passed over to its reason. `fallback` joins those reasons
    when none was left, so that `auto` served the call. `module` is the dotted name of the module under way,
    where a tool such as the tuner has asked for it.
    """

    provider: str
    query_shape: Shape
    key_shape: Shape
    value_shape: Shape
    dtype: torch.dtype
    device: torch.device
    fallback: str | None = None
    declined: Mapping[str, str] = field(default_factory=dict, hash=False)
    module: str | None = None


class Calls(list[Call]):
    """The calls in order. It prints as a table by shape, provider and fallback reason."""

    def __str__(self) -> str:
        return _summary(collections.Counter(self))


def _summary(counts: Mapping[Call, int]) -> str:
    """A table of calls, the most frequent first."""
    if not counts:
        return (
            "No attention call reached the dispatcher. Calls inside torch.compile are not listed, and under "
            "'auto' nn.Transformer makes none on its inference fast path."
        )
    rows: collections.Counter[tuple[str, ...]] = collections.Counter()
    for call, count in counts.items():
        dtype = str(call.dtype).removeprefix("torch.")
        rows[str(call.query_shape), str(call.key_shape), dtype, call.provider, call.fallback or ""] += count
    listed = rows.most_common()
    rest: collections.Counter[tuple[str, ...]] = collections.Counter()
    for row, count in listed[_MOST_SHAPES:]:
        rest[("other shapes", "") + row[2:]] += count
    header = ("calls", "query", "key", "dtype", "provider", "fallback")
    return table(header, [(str(count), *row) for row, count in listed[:_MOST_SHAPES] + rest.most_common()])


# Takes the `Call` and its real `Arguments` or `Request`, or None for linear attention.
Observer = Callable[[Call, Any], None]

observers: ContextVar[tuple[Observer, ...]] = ContextVar("attention_dispatch.observers", default=())
# Every open observer, and whether it watches all threads. While this is empty, calls skip the reporting.
active: dict[Observer, bool] = {}
_opened_by: dict[Observer, int] = {}
_notifying: ContextVar[bool] = ContextVar("attention_dispatch.notifying", default=False)
_modules: ContextVar[tuple[str, ...]] = ContextVar("attention_dispatch.modules", default=())

# Takes a call's output, to end its timing.
Stop = Callable[[torch.Tensor], None]
# Takes the provider, the inputs (query and key first), a word for the kind of call, and a fallback's reasons.
Meter = Callable[[str, tuple[Any, ...], str, tuple[tuple[str, str], ...]], Stop | None]
# It sees every thread's calls, and traced ones too. Unlike an observer, it costs a call next to nothing.
meter: Meter | None = None


@contextmanager
def record() -> Iterator[Calls]:
    """List each eager attention call of this thread or task, recomputes included.

    The block yields a list, which prints as a table. Each call has `provider`, `query_shape`, `key_shape`,
    `value_shape`, `dtype` and `device`. Its `declined` maps each named provider that was passed over to its
    reason, and its `fallback` joins those reasons if none was left.
    """
    calls = Calls()
    with observing(lambda call, arguments: calls.append(call)):
        yield calls


@contextmanager
def observing(observer: Observer, *, all_threads: bool = False) -> Iterator[None]:
    """Show `observer` each eager call just before it runs. Calls that it makes itself are not shown."""
    active[observer], _opened_by[observer] = all_threads, threading.get_ident()
    observers.set((*observers.get(), observer))
    try:
        yield
    finally:
        observers.set(tuple(other for other in observers.get() if other is not observer))
        del active[observer], _opened_by[observer]


def waiting_for_backward(thread: int) -> list[Observer]:
    """On autograd's own thread, the observers that `thread` has open round its call of `backward`."""
    if thread == threading.get_ident() or graph_task_id() < 0:
        return []
    return [observer for observer, opener in _opened_by.copy().items() if opener == thread]


@contextmanager
def naming_modules(model: torch.nn.Module) -> Iterator[None]:
    """Within this block, each `Call` names the innermost module of `model` that is running."""

    def enter(name: str, *_: object) -> None:
        _modules.set((*_modules.get(), name))

    def leave(*_: object) -> None:
        _modules.set(_modules.get()[:-1])

    with ExitStack() as undo:
        undo.callback(_modules.reset, _modules.set(()))
        for name, module in model.named_modules():
            undo.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
            undo.enter_context(module.register_forward_hook(leave, always_call=True))
        yield


def notify(
    provider: str,
    qkv: Iterable[torch.Tensor],
    declined: Iterable[tuple[str, str]] = (),
    fell_back: bool = False,
    arguments: Any = None,
) -> None:
    """Report a call that is about to run."""
    if torch.compiler.is_compiling() or not active or _notifying.get():
        return
    query, key, value = qkv
    if not isinstance(query, torch.Tensor):  # A torch.fx proxy.
        return
    reasons = dict(declined)
    fallback = "; ".join(f"{name}: {reason}" for name, reason in reasons.items()) if fell_back else None
    shapes, running = (_shape(query), _shape(key), _shape(value)), _modules.get()
    module = running[-1] if running else None
    call = Call(provider, *shapes, query.dtype, query.device, fallback, reasons, module)
    own = observers.get()
    token = _notifying.set(True)
    try:
        for observer, all_threads in active.copy().items():
            if all_threads or observer in own:
                observer(call, arguments)
    finally:
        _notifying.reset(token)


def _shape(tensor: torch.Tensor) -> Shape:
    if not tensor.is_nested:
        return tuple(map(hint, tensor.shape) if is_jit_tracing() else tensor.shape)
    parts = [part.shape for part in tensor.detach().unbind()]
    return (len(parts), *(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*parts, strict=True)))
