"""What FlashAttention 2 and 3 mean by the arguments that they share."""

import operator
from typing import Any

from torch import Tensor

from attention_dispatch.drop_in.calls import Reach
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.tensors import MAX_LENGTH

NO_WINDOW = -1, -1


def reach_of(causal: bool, window_size: Any) -> Reach:
    """A negative side is open, and `causal` replaces the right one."""
    try:
        left, right = window_size
        if type(left) is not int or type(right) is not int:  # FlashAttention's own tests pass a tensor.
            left, right = operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise InvalidArguments(
            f"window_size={window_size!r} is not valid; pass two integers (left, right), with -1 for no limit"
        ) from None
    return (
        left if 0 <= left < MAX_LENGTH else None,
        0 if causal else right if 0 <= right < MAX_LENGTH else None,
    )


def cap_of(softcap: float | None) -> float | None:
    return softcap if softcap is not None and softcap > 0 else None


def unstacked(name: str, stacked: Tensor, count: int) -> tuple[Tensor, ...]:
    if stacked.ndim < 4 or stacked.shape[-3] != count:
        raise InvalidArguments(
            f"{name} is {tuple(stacked.shape)}; give it the layout (..., {count}, heads, dim)"
        )
    return stacked.unbind(-3)
