"""The libraries compute in their inputs' dtype, while SDPA, and so the dispatcher, obeys autocast.

So in every drop-in, autocast leaves alone inputs that agree on a dtype. Mixed ones, which the libraries
refuse, have only its dtype to go by.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import is_any_autocast_enabled
from attention_dispatch.dispatch.entry import attention_dispatch
from attention_dispatch.dispatch.normalise import autocast_dtype


def dispatcher() -> Callable[..., Any]:
    """`attention_dispatch` under that rule. Passing arguments through a wrapper would slow every call."""
    return _despite_autocast if is_any_autocast_enabled() else attention_dispatch


def _despite_autocast(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
    if autocast_dtype(q) in (None, q.dtype) or not q.dtype == k.dtype == v.dtype:
        return attention_dispatch(q, k, v, *args, **kwargs)
    with torch.autocast(q.device.type, enabled=False):
        return attention_dispatch(q, k, v, *args, **kwargs)


def joined(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat`, which under the CPU's autocast refuses the other 16-bit dtype."""
    if not (is_any_autocast_enabled() and tensors[0].is_cpu):
        return torch.cat(tensors, dim)
    with torch.autocast("cpu", enabled=False):
        return torch.cat(tensors, dim)
