"""Calls under torch.compile. The graphs stay as they are, so nothing breaks them or changes their results.

Our kernels are operators that run Python, where they are counted and timed. Other providers leave none, so
each run of a graph counts for the calls that were traced into it, with no time.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.compat.torch_names import is_capturing
from attention_dispatch.compat.traced_graph import wrap_backend
from attention_dispatch.compat.tracing import is_exporting
from attention_dispatch.reporting.kinds import Kind, Label, Shape
from attention_dispatch.scope import recording

_IN_OPERATORS = ("triton", "fp8")
_LOSS = "the report leaves out compiled calls"


class _Running(threading.local):
    """Eager calls may go through the operators too, and have been counted already."""

    graphs = 0


_running = _Running()


def static_shape(tensor: Tensor) -> Shape:
    if tensor.is_nested:
        return (None,) * tensor.dim()
    return tuple([size if type(size) is int else None for size in tensor.shape])


def note_call(provider: str, query: Tensor, key: Tensor, note: str, fallback: Any) -> None:
    """Dynamo traces this, and `_note_traced` reads its arguments."""
    from attention_dispatch.compat.dynamo_names import comptime

    if comptime is not None and isinstance(query, Tensor) and isinstance(key, Tensor) and not is_exporting():
        comptime(_note_traced)


def _note_traced(frame: Any) -> None:
    with tolerating(_LOSS):
        provider, note = (frame.get_local(name).as_python_constant() for name in ("provider", "note"))
        reasons = frame.get_local("fallback")  # One may quote a dynamic size.
        fallback = (
            reasons.as_python_constant() if reasons.is_python_constant() else (("the choice", "declined"),)
        )
        query, key = (frame.get_local(name).as_fake() for name in ("query", "key"))
        compiler = wrap_backend(frame, _CountingCompiler)
        if provider not in _IN_OPERATORS:
            label = Label(provider, query.dtype, query.device, (note, "compiled"))
            compiler.calls[label, static_shape(query), static_shape(key), fallback] += 1


class _CountingCompiler:
    """Stands in for the backend of one graph, and wraps what that returns."""

    def __init__(self, backend: Callable[..., Any]) -> None:
        self.backend = backend
        self.calls: Counter[tuple[Any, ...]] = Counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def __call__(self, *arguments: Any, **options: Any) -> Callable[..., Any]:
        graph, calls = self.backend(*arguments, **options), list(self.calls.items())

        def run(*inputs: Any, **named: Any) -> Any:
            meter: Any = recording.meter
            for call, count in () if meter is None else calls:
                kind = meter.known(call) or meter.remember(call, *call)
                if kind.label.device.type == "cuda" and is_capturing():
                    meter.captured[kind] += count
                else:
                    kind.forward.count += count
            _running.graphs += 1
            try:
                return graph(*inputs, **named)
            finally:
                _running.graphs -= 1

        return run


def meter_operators(library: Any) -> None:
    """`library` is the module of our operators."""
    for name, backward in (("_attention", False), ("_attention_backward", True)):
        run = getattr(library, name)
        with tolerating(_LOSS):
            names = [each.name for each in run._opoverload._schema.arguments]
            places = [names.index(each) for each in ("query", "key", "qk", "tiles", "rule", "lower", "upper")]
            run.register_kernel(("cuda", "cpu"), functools.partial(_operate, run._init_fn, places, backward))


def _operate(run: Callable[..., Any], places: list[int], backward: bool, *arguments: Any) -> Any:
    meter: Any = recording.meter
    if meter is None or not (backward or _running.graphs):
        return run(*arguments)
    query, key, qk, tiles, rule, lower, upper = [arguments[place] for place in places]
    masked = tiles is not None or bool(rule) or lower is not None or bool(upper)
    note = "mask" if masked else "" if upper is None else "causal"
    captured = query.is_cuda and is_capturing()
    exact = qk is None, query.shape, key.shape, query.dtype, query.device, note, captured
    kind: Kind | None = meter.known(exact)
    if backward and (kind is None or captured):
        return run(*arguments)
    if kind is None:
        notes = note, "compiled", "replayed" * captured
        label = Label(_IN_OPERATORS[qk is not None], query.dtype, query.device, notes)
        kind = meter.remember(exact, label, query.shape, key.shape)
    if captured:
        meter.captured[kind] += 1
        return run(*arguments)
    series = kind.backward if backward else kind.forward
    series.count += 1
    span = None if series.count < series.due else meter.start(kind, series)
    results = run(*arguments)
    if span is not None:
        span.stop()
        series.add(span)
    return results
