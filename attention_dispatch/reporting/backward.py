"""Times one eager call's backward pass, by hooks on the autograd nodes that the call made."""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import is_capturing
from attention_dispatch.reporting.kinds import Kind
from attention_dispatch.reporting.series import Span

# With more, the search has left the call through a tensor that it was not given, as a score_mod's.
_MOST_NODES = 100


def time_later(kind: Kind, out: Tensor, inputs: tuple[Any, ...]) -> None:
    """Autograd runs the newest node first, so it runs those of one call together."""
    last = _last_nodes(out.grad_fn, {x.grad_fn for x in inputs if isinstance(x, Tensor)})
    if not last or out.grad_fn is None:
        return
    device, span, counted = kind.label.device, None, False

    def can_time() -> bool:
        return not (torch.compiler.is_compiling() or (device.type == "cuda" and is_capturing()))

    def begin(*_: object) -> None:
        nonlocal span
        span = Span(device) if can_time() else None

    def end(*_: object) -> None:
        nonlocal counted
        if can_time() and span is not None:
            span.stop()
            if not counted:
                counted = True
                kind.differentiated += 1
                kind.backward.add(span)

    kind.awaited += 1
    out.grad_fn.register_prehook(begin)
    for node in last:
        node.register_hook(end)


def _last_nodes(first: Any, outside: set[Any]) -> list[Any]:
    """Those that hand a gradient to an input."""
    found, waiting, last = {first}, [first], []
    while waiting:
        node = waiting.pop()
        following = {each for each, _ in node.next_functions if each is not None}
        inside = {each for each in following if each not in outside and each.next_functions}
        if inside != following:
            last.append(node)
        waiting += inside - found
        found |= inside
        if len(found) > _MOST_NODES:
            return []
    return last
