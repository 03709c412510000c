"""Activation checkpointing recomputes after the block has ended, and for CUDA on another thread."""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils import checkpoint

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.scope.switches import Switches
from attention_dispatch.utils.replacing import replace

Bind = Callable[[Any], Any]

_undo: ExitStack | None = None
_open_blocks: set[int] = set()  # Of every thread.
_lock = threading.Lock()


def bind_recomputes(bind: Bind) -> None:
    """Until `release`, pass every function that torch will recompute through `bind`, at its first run."""
    global _undo
    with _lock:
        if _undo is None:
            _undo = ExitStack()
            replace(_undo, checkpoint.CheckpointFunction, "forward", staticmethod(_reentrant_forward(bind)))
            with tolerating("a checkpoint keeps its provider only if its function is wrapped in `bind`"):
                replace(_undo, checkpoint, "_CheckpointFrame", _non_reentrant_frame(bind))


def enter_block(block: object, bind: Bind) -> None:
    """`bind_recomputes`, with no `release` before this block is left."""
    _open_blocks.add(id(block))
    bind_recomputes(bind)


def leave_block(block: object) -> None:
    _open_blocks.discard(id(block))


def release() -> None:
    """Give torch its own checkpointing back, unless an open block needs ours. What is bound stays so."""
    global _undo
    with _lock:
        if _undo is not None and not _open_blocks:
            _undo.close()
            _undo = None


def _reentrant_forward(bind: Bind) -> Any:
    original = checkpoint.CheckpointFunction.forward

    @functools.wraps(original)
    def forward(ctx: Any, run_function: Any, *args: Any) -> Any:
        switches = Switches()
        outputs = original(ctx, run_function, *args)
        switches.after_forward()
        ctx.run_function = switches.restored()(bind(ctx.run_function))
        return outputs

    return forward


def _non_reentrant_frame(bind: Bind) -> type:
    class Frame(checkpoint._CheckpointFrame):
        def __init__(self, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
            self.switches = Switches()
            super().__init__(self.switches.restored()(bind(recompute_fn)), *args, **kwargs)

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "forward_completed" and value:
                self.switches.after_forward()

    return Frame
