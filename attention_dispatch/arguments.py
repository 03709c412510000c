"""One attention call as the user made it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Arguments(NamedTuple):
    """The arguments of `attention_dispatch` that say what to compute, unchecked and unchanged."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    score_mod: Callable[..., torch.Tensor] | None = None
    return_lse: bool = False
