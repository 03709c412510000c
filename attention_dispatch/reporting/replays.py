"""Calls in CUDA graphs. A capture runs nothing and a replay runs no Python, so replays count for them."""

from contextlib import ExitStack
from functools import wraps
from typing import Any

from attention_dispatch.reporting.meter import Meter
from attention_dispatch.utils.replacing import replace


def count_replays(undo: ExitStack, graph_class: Any, meter: Meter) -> None:
    capture_end, replay = graph_class.capture_end, graph_class.replay

    @wraps(capture_end)
    def keep_calls(graph: Any) -> None:
        graph._attention_calls = list(meter.captured.items())
        meter.captured.clear()
        capture_end(graph)

    @wraps(replay)
    def count_calls(graph: Any) -> None:
        replay(graph)
        for kind, count in getattr(graph, "_attention_calls", ()):
            kind.forward.count += count

    replace(undo, graph_class, "capture_end", keep_calls)
    replace(undo, graph_class, "replay", count_calls)
