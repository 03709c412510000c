"""Activation checkpointing recomputes after the block has ended, and for CUDA on another thread."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils import checkpoint

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.scope.decorating import MakeBlock
from attention_dispatch.scope.switches import Switches
from attention_dispatch.utils.replacing import replace

# Gives a maker of blocks that put the present choice back.
Capture = Callable[[], MakeBlock]

_undo: ExitStack | None = None
_open_blocks: set[int] = set()  # Of every thread.
_lock = threading.Lock()


def bind_recomputes(capture: Capture) -> None:
    """Until `release`, each recompute runs under what `capture` found at its first run."""
    global _undo
    with _lock:
        if _undo is None:
            _undo = ExitStack()
            replace(
                _undo, checkpoint.CheckpointFunction, "forward", staticmethod(_reentrant_forward(capture))
            )
            with tolerating("a checkpoint keeps its provider only if its function is wrapped in `bind`"):
                replace(_undo, checkpoint, "_CheckpointFrame", _non_reentrant_frame(capture))


def enter_block(block: object, capture: Capture) -> None:
    """`bind_recomputes`, with no `release` before this block is left."""
    _open_blocks.add(id(block))
    bind_recomputes(capture)


def leave_block(block: object) -> None:
    _open_blocks.discard(id(block))


def release() -> None:
    """Give torch its own checkpointing back, unless an open block needs ours. What is bound stays so."""
    global _undo
    with _lock:
        if _undo is not None and not _open_blocks:
            _undo.close()
            _undo = None


def _as_at_first(function: Callable[..., Any], switches: Switches, choice: MakeBlock) -> Callable[..., Any]:
    """Each layer pays for this at each step, so it skips the introspection of `decorate`."""

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with switches.restored(), choice():
            return function(*args, **kwargs)

    return recompute


def _reentrant_forward(capture: Capture) -> Any:
    original = checkpoint.CheckpointFunction.forward

    @functools.wraps(original)
    def forward(ctx: Any, run_function: Any, *args: Any) -> Any:
        switches = Switches()
        outputs = original(ctx, run_function, *args)
        switches.after_forward()
        ctx.run_function = _as_at_first(ctx.run_function, switches, capture())
        return outputs

    return forward


def _non_reentrant_frame(capture: Capture) -> type:
    class Frame(checkpoint._CheckpointFrame):
        def __init__(self, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
            self.switches = Switches()
            super().__init__(_as_at_first(recompute_fn, self.switches, capture()), *args, **kwargs)

        @property
        def forward_completed(self) -> bool:
            return self._forward_completed

        @forward_completed.setter
        def forward_completed(self, value: bool) -> None:
            self._forward_completed = value
            if value:
                self.switches.after_forward()

    return Frame
