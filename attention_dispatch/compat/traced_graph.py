"""The graph that Dynamo is building. Call this under `tolerating`."""

from collections.abc import Callable
from typing import Any, TypeVar

Backend = TypeVar("Backend")


def wrap_backend(frame: Any, wrapper: Callable[[Any], Backend]) -> Backend:
    """Has `wrapper(backend)`, a class, compile the graph of this `comptime` frame. Safe to repeat."""
    graph = frame._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if type(graph.compiler_fn) is not wrapper:
        graph.compiler_fn = wrapper(graph.compiler_fn)
    return graph.compiler_fn
