"""The object that carries a structured mask through a transformers model to its attention layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from attention_dispatch.masks import Mask


class LayerMask:
    """Stands where the model expects SDPA's bool mask of (batch, 1, q_len, k_len).

    Most models only pass it on. For those that slice or combine it, it becomes that tensor.
    """

    ndim = 4
    dtype = torch.bool

    def __init__(self, structure: Mask, shape: tuple[int, int, int, int], device: torch.device) -> None:
        self.structure, self.shape, self.device = structure, shape, device
        self.tensor: torch.Tensor | None = None

    def for_attention(self) -> Mask | torch.Tensor:
        # A model that has seen the tensor may have written to it.
        return self.structure if self.tensor is None else self.tensor

    def dense(self) -> torch.Tensor:
        if self.tensor is None:
            keep = self.structure.to_dense(self.shape[2], self.shape[3], device=self.device)
            self.tensor = keep.expand(self.shape)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def to(self, *args: Any, **kwargs: Any) -> "LayerMask | torch.Tensor":
        """A move between devices, as `device_map` makes before each layer, keeps the structure."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.tensor is not None or like.dtype != self.dtype:
            return self.dense().to(*args, **kwargs)
        return LayerMask(self.structure, self.shape, like.device)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*tree_map(_as_tensor, args), **tree_map(_as_tensor, kwargs or {}))

    def __repr__(self) -> str:
        return f"LayerMask({self.structure!r}, shape={self.shape})"


def _as_tensor(value: Any) -> Any:
    return value.dense() if isinstance(value, LayerMask) else value


def _on_the_tensor(name: str) -> Callable[..., Any]:
    def operator(mask: LayerMask, *operands: Any) -> Any:
        return getattr(mask.dense(), name)(*[_as_tensor(operand) for operand in operands])

    return operator


# Python looks operators up on the class, past `__getattr__`.
_OPERATORS = "getitem setitem invert eq ne lt le gt ge and rand or ror add radd sub rsub mul rmul"
for _name in _OPERATORS.split():
    setattr(LayerMask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
