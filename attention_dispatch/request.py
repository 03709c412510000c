"""One attention call in the form that every adapter receives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch

from attention_dispatch.masks.band import CAUSAL, OPEN, Band

if TYPE_CHECKING:
    from attention_dispatch.masks.base import Mask


@dataclass(frozen=True)
class Request:
    """A checked call. No dimension is empty, and autocast has been applied.

    `query` is (batch, heads, q_len, head_dim), `key` is (batch, kv_heads, k_len, head_dim) and `value` is
    (batch, kv_heads, k_len, value_dim). They share a dtype and a device, and may have any strides.

    A key is visible when `band`, `structure` and `keep` all keep it. `keep` and `bias` are 4-D, and each of
    their dimensions is 1 or that of (batch, heads, q_len, k_len).
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    band: Band = OPEN
    structure: "Mask | None" = None
    keep: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    score_mod: Callable[..., torch.Tensor] | None = None
    return_lse: bool = False

    @property
    def qkv(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        return self.query, self.key, self.value

    @property
    def batch(self) -> int:
        return self.query.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.key.shape[1]

    @property
    def q_len(self) -> int:
        return self.query.shape[2]

    @property
    def k_len(self) -> int:
        return self.key.shape[2]

    @property
    def head_dim(self) -> int:
        return self.query.shape[3]

    @property
    def value_dim(self) -> int:
        return self.value.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def capability(self) -> tuple[int, int]:
        """The NVIDIA compute capability, and (0, 0) on any other device."""
        if not self.query.is_cuda or torch.version.hip:
            return (0, 0)
        return torch.cuda.get_device_capability(self.device)

    @property
    def needs_grad(self) -> bool:
        inputs = (self.query, self.key, self.value, self.bias, self.sinks)
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)

    @property
    def features(self) -> frozenset[str]:
        """What the call asks beyond plain attention. An adapter declines any that it does not list."""
        asked = {
            "causal": self.band == CAUSAL,
            "band": self.band not in (OPEN, CAUSAL),
            "structure": self.structure is not None,
            "keep": self.keep is not None,
            "bias": self.bias is not None,
            "bias_grad": self.bias is not None and self.bias.requires_grad and torch.is_grad_enabled(),
            "dropout": self.dropout_p > 0,
            "softcap": self.softcap is not None,
            "sinks": self.sinks is not None,
            "score_mod": self.score_mod is not None,
            "lse": self.return_lse,
            "gqa": self.heads != self.kv_heads,
            "grad": self.needs_grad,
        }
        return frozenset(name for name, wanted in asked.items() if wanted)


class Result(NamedTuple):
    """`out` is (batch, heads, q_len, value_dim). `lse` is (batch, heads, q_len), in natural log."""

    out: torch.Tensor
    lse: torch.Tensor | None = None
