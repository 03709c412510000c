"""Seeing the real tensors of every attention call, while the model runs as it would untuned."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from attention_dispatch.compat.torch_names import without_dispatch_modes
from attention_dispatch.compat.tracing import in_torch_func
from attention_dispatch.dispatch import checks
from attention_dispatch.dispatch.normalise import normalise
from attention_dispatch.dispatch.selection import sdpa_only_kind
from attention_dispatch.integrations.patching import install, uninstall
from attention_dispatch.request import Request
from attention_dispatch.scope import recording
from attention_dispatch.scope.blocks import is_routed
from attention_dispatch.scope.state import state


@contextmanager
def watching(watcher: Callable[[recording.Call, Request], None], *, all_threads: bool) -> Iterator[None]:
    """Show `watcher` each call that providers could compete for. What it computes leaves no trace."""

    def observe(call: recording.Call, given: Any) -> None:
        if given is None or in_torch_func() or (not isinstance(given, Request) and sdpa_only_kind(given)):
            return
        # A checkpoint counts the operators and saved tensors of its forward pass, and must not count ours.
        own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        with without_dispatch_modes(), own_hooks:
            request = given if isinstance(given, Request) else normalise(given)[0]
            if not request.is_empty and checks.can_read_values(request):
                watcher(call, request)

    with ExitStack() as stack:
        if not is_routed():
            install()
            stack.callback(uninstall)
        stack.enter_context(_measuring())
        # A compiled graph makes no calls that could be seen.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(recording.observing(observe, all_threads=all_threads))
        yield


@contextmanager
def _measuring() -> Iterator[None]:
    """Sets earlier tuning aside, without reading a file that may not exist yet."""
    earlier = {name: table for name, table in vars(state).items() if name == "tuning"}
    state.tuning = None
    state.measuring += 1  # Takes torch's own transformer off its fast path, whose attention can't be seen.
    try:
        yield
    finally:
        state.measuring -= 1
        del state.tuning
        vars(state).update(earlier)


def running_modules() -> list[torch.nn.Module]:
    """Those with a method under way in this thread, innermost first. Hooks would miss a direct `forward`."""
    modules = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, torch.nn.Module):
                modules.append(owner)
    return modules
