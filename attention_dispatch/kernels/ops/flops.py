"""What `FlopCounterMode` counts for our ops: every score, hidden or not, as it does for SDPA."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, register_flop_formula

import attention_dispatch.kernels.ops.library  # noqa: F401 - it defines the ops.
from attention_dispatch.compat.torch_names import dispatch_modes

_OPS = torch.ops.attention_dispatch.attention, torch.ops.attention_dispatch.attention_backward


@register_flop_formula(_OPS[0])
def _forward(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * query[:3].numel() * key[2] * (query[3] + value[3])


@register_flop_formula(_OPS[1])
def _backward(*arguments: Any, **others: Any) -> int:
    """The scores again, then the gradients of the weights, values, queries and keys."""
    _, _, _, _, _, _, query, key, value, *_ = arguments
    return 2 * query[:3].numel() * key[2] * (3 * query[3] + 2 * value[3])


def teach_counters() -> None:
    """A counter copies the formulas when it is made, which may be before the first call has loaded ours."""
    for mode in dispatch_modes():
        formulas = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if formulas is not None:
            for op in _OPS:
                formulas.setdefault(op, flop_registry[op])
