"""Routing `F.scaled_dot_product_attention` through the dispatcher."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F

from attention_dispatch import checkpointing
from attention_dispatch.dispatch import attention_dispatch
from attention_dispatch.scope import bind

# Each is run by `install`, and puts on the stack whatever `uninstall` must do to take it back.
hooks: list[Callable[[ExitStack], None]] = []

_undo: ExitStack | None = None


def install() -> None:
    """Route SDPA through the dispatcher, in every model of this process. Safe to repeat."""
    global _undo
    if _undo is None:
        checkpointing.bind_recomputes(bind)
        with ExitStack() as undo:
            replace(undo, F, "scaled_dot_product_attention", attention_dispatch)
            for hook in hooks:
                hook(undo)
            _undo = undo.pop_all()
    F.scaled_dot_product_attention = attention_dispatch


def uninstall() -> None:
    """Undo `install`. Safe to repeat."""
    global _undo
    if _undo is not None:
        undo, _undo = _undo, None
        undo.close()
    if F.scaled_dot_product_attention is attention_dispatch:  # It was assigned by hand.
        F.scaled_dot_product_attention = torch._C._nn.scaled_dot_product_attention


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a module or class until `uninstall`."""
    undo.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)
