"""Activation checkpointing recomputes after the block has ended, and for CUDA on another thread."""

import functools
from collections.abc import Callable
from typing import Any

from torch.utils import checkpoint


@functools.cache
def bind_recomputes(bind: Callable[[Any], Any]) -> None:
    """From now on, pass every function that torch will recompute through `bind`, at its first run."""
    reentrant, non_reentrant = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    @functools.wraps(reentrant)
    def forward(ctx: Any, run_function: Any, *args: Any) -> Any:
        outputs = reentrant(ctx, run_function, *args)
        ctx.run_function = bind(run_function)
        return outputs

    @functools.wraps(non_reentrant)
    def init(frame: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
        non_reentrant(frame, bind(recompute_fn), *args, **kwargs)

    checkpoint.CheckpointFunction.forward = staticmethod(forward)  # type: ignore[method-assign]
    checkpoint._CheckpointFrame.__init__ = init  # type: ignore[method-assign,assignment]
