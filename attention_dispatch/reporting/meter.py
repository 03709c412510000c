"""Counts every call, and times a few. It never waits for the GPU, and holds no tensor."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attention_dispatch.compat.torch_names import graph_task_id, is_capturing, is_tracing
from attention_dispatch.reporting import backward, compiled
from attention_dispatch.reporting.kinds import Kind, Label, Shape, octaves
from attention_dispatch.reporting.series import Series, Span
from attention_dispatch.scope.recording import Stop

_MOST_SHAPES, _MOST_KINDS = 2048, 512


class Meter:
    """`on_first_call` runs once. `captured` has the calls of the CUDA graph that is being captured."""

    def __init__(self, on_first_call: Callable[[], None] = lambda: None) -> None:
        self.kinds: dict[tuple[Any, ...], Kind] = {}
        self.captured: Counter[Kind] = Counter()
        self._by_shape: dict[tuple[Any, ...], Kind] = {}
        self._on_first_call = on_first_call

    def __call__(
        self, provider: str, inputs: tuple[Any, ...], note: str, fallback: tuple[tuple[str, str], ...]
    ) -> Stop | None:
        """A `recording.Meter`. Every eager call pays for these lines."""
        query, key = inputs[0], inputs[1]
        if is_dynamo_compiling():
            compiled.note_call(provider, query, key, note, fallback)
            return None
        if type(query) is type(key) is Tensor and not (query.is_nested or key.is_nested or is_tracing()):
            shapes: tuple[Any, Any] = query.shape, key.shape
        elif not (isinstance(query, Tensor) and isinstance(key, Tensor)):
            return None  # A torch.fx proxy, or a mistake that SDPA will name.
        elif is_tracing() or torch.compiler.is_compiling():
            return None  # A tracer's call, which computes nothing.
        else:
            shapes = compiled.static_shape(query), compiled.static_shape(key)
        captured, recomputed = query.is_cuda and is_capturing(), graph_task_id() >= 0
        exact = provider, shapes, query.dtype, query.device, note, not fallback, captured, recomputed
        kind = self._by_shape.get(exact)
        if kind is None:
            notes = note, "recomputed" * recomputed, "replayed" * captured
            kind = self.remember(exact, Label(provider, query.dtype, query.device, notes), *shapes, fallback)
        if captured:
            self.captured[kind] += 1
            return None
        series = kind.forward
        series.count += 1
        if series.count < series.due:
            return None
        span = self.start(kind, series)
        return None if span is None else partial(_stop, kind, span, inputs)

    def known(self, exact: tuple[Any, ...]) -> Kind | None:
        return self._by_shape.get(exact)

    def remember(
        self, exact: tuple[Any, ...], label: Label, query: Shape, key: Shape, fallback: Any = ()
    ) -> Kind:
        """The kind of a call with these shapes, which `known(exact)` gives from now on."""
        if not self.kinds:
            self._on_first_call()
        group = label, not fallback, octaves(query), octaves(key)
        if group not in self.kinds and len(self.kinds) >= _MOST_KINDS:
            group, query, key = (label, not fallback, (), ()), (), ()
        kind = self.kinds.get(group)
        if kind is None:
            reasons = "; ".join(f"{name}: {reason}" for name, reason in fallback)
            kind = self.kinds.setdefault(group, Kind(label, query, key, reasons))
        kind.widen(query, key)
        if len(self._by_shape) >= _MOST_SHAPES:
            self._by_shape.clear()
        self._by_shape[exact] = kind
        return kind

    def start(self, kind: Kind, series: Series) -> Span | None:
        """For a call that is due. Other devices run ahead of the host too, and have no clock here."""
        series.schedule()
        return Span(kind.label.device) if kind.label.device.type in ("cuda", "cpu") else None

    def forget(self) -> object:
        """Starts again, in a forked child. It gives what it held: the child must not free those events."""
        held, self.kinds, self._by_shape = self.kinds, {}, {}
        return held


def _stop(kind: Kind, span: Span, inputs: tuple[Any, ...], out: Tensor) -> None:
    span.stop()
    kind.forward.add(span)
    if out.grad_fn is not None:
        backward.time_later(kind, out, inputs)
