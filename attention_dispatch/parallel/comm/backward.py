"""How the backward of a function that transfers is run."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Backward = TypeVar("Backward", bound=Callable[..., Any])


def outside_autocast(backward: Backward) -> Backward:
    """The CPU's autocast, unlike a GPU's, makes `torch.cat` refuse the 16-bit dtype that is not its own."""

    @functools.wraps(backward)
    def wrapped(*arguments: Any) -> Any:
        if not torch.is_autocast_enabled("cpu"):
            return backward(*arguments)
        with torch.autocast("cpu", enabled=False):
            return backward(*arguments)

    return cast(Backward, wrapped)
