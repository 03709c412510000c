"""The object that carries a structured mask through a transformers model to its attention layers."""

from collections.abc import Callable
from typing import Any

import torch

from attention_dispatch.compat.torch_names import tree_map
from attention_dispatch.masks import Mask
from attention_dispatch.masks.base import Combination
from attention_dispatch.masks.kinds import Documents, KeyPadding, Window

# A start and a length. A `slice` would tie a compiled graph to their values.
_Range = tuple[int, int]


class LayerMask:
    """Stands where the model expects SDPA's bool mask of (batch, 1, q_len, k_len).

    Most models only pass it on, or take a range of its rows or keys. Any other use makes it that tensor.
    """

    ndim = 4
    dtype = torch.bool

    def __init__(self, structure: Mask, shape: tuple[int, int, int, int], device: torch.device) -> None:
        self.structure, self.shape, self.device = structure, shape, device
        self.tensor: torch.Tensor | None = None

    @property
    def is_dense(self) -> bool:
        """Whether the model has seen the tensor, and so may have written to it."""
        return self.tensor is not None

    def for_attention(self) -> Mask | torch.Tensor:
        return self.dense() if self.is_dense else self.structure

    def dense(self) -> torch.Tensor:
        if self.tensor is None:
            keep = self.structure.to_dense(self.shape[2], self.shape[3], device=self.device)
            self.tensor = keep.expand(self.shape)
        return self.tensor

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return torch.Size(self.shape) if dim is None else self.shape[dim]

    def __getitem__(self, index: Any) -> "LayerMask | torch.Tensor":
        ranges = None if self.is_dense else _rows_and_keys(index, self.shape)
        return self.dense()[tree_map(_as_tensor, index)] if ranges is None else _Slice(self, *ranges)

    def to(self, *args: Any, **kwargs: Any) -> "LayerMask | torch.Tensor":
        """A move between devices, as `device_map` makes before each layer, keeps the structure."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if self.is_dense or like.dtype != self.dtype:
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


class _Slice(LayerMask):
    """A range of rows and keys. Like a tensor's view, it shares any writes with the whole."""

    def __init__(self, whole: LayerMask, rows: _Range, keys: _Range) -> None:
        shape = (whole.shape[0], 1, rows[1], keys[1])
        super().__init__(_cropped(whole.structure, rows, keys), shape, whole.device)
        self.whole, self.rows, self.keys = whole, rows, keys

    @property
    def is_dense(self) -> bool:
        return self.whole.is_dense

    def dense(self) -> torch.Tensor:
        return self.whole.dense().narrow(2, *self.rows).narrow(3, *self.keys)


def _rows_and_keys(index: Any, shape: tuple[int, int, int, int]) -> tuple[_Range, _Range] | None:
    """The ranges that `index` takes of the last two dimensions, or None if it does anything else."""
    parts = list(index) if isinstance(index, tuple) else [index]
    whole = [slice(None)] * (4 - len(parts))
    parts = [slice(None), *whole, *parts[1:]] if parts and parts[0] is Ellipsis else parts + whole
    if len(parts) != 4 or not all([isinstance(part, slice) and part.step is None for part in parts]):
        return None
    if any([part.start is not None or part.stop is not None for part in parts[:2]]):
        return None
    if any([isinstance(end, torch.Tensor) for part in parts[2:] for end in (part.start, part.stop)]):
        return None
    rows, keys = _range(parts[2], shape[2]), _range(parts[3], shape[3])
    return (rows, keys) if rows[1] > 0 and keys[1] > 0 else None


def _range(part: slice, length: int) -> _Range:
    start = 0 if part.start is None else _place(part.start, length)
    return start, (length if part.stop is None else _place(part.stop, length)) - start


def _place(end: int, length: int) -> int:
    return max(end + length, 0) if end < 0 else min(end, length)


def _cropped(mask: Mask, rows: _Range, keys: _Range) -> Mask:
    """`mask` is made of the kinds that `build_mask` uses."""
    if isinstance(mask, Combination):
        return type(mask)(*[_cropped(part, rows, keys) for part in mask.parts])
    if isinstance(mask, KeyPadding):
        return KeyPadding(mask.keep.narrow(1, *keys))
    if isinstance(mask, Documents):
        return Documents(mask.ids.narrow(1, *rows), mask.key_ids.narrow(1, *keys))
    assert isinstance(mask, Window) and not mask.bottom_right
    left, right, shift = mask.left, mask.right, rows[0] - keys[0]
    return Window(None if left is None else left - shift, None if right is None else right + shift)


def _as_tensor(value: Any) -> Any:
    return value.dense() if isinstance(value, LayerMask) else value


def _on_the_tensor(name: str) -> Callable[..., Any]:
    def operator(mask: LayerMask, *operands: Any) -> Any:
        return getattr(mask.dense(), name)(*[_as_tensor(operand) for operand in operands])

    return operator


# Python looks operators up on the class, past `__getattr__`.
_OPERATORS = "setitem invert eq ne lt le gt ge and rand or ror add radd sub rsub mul rmul"
for _name in _OPERATORS.split():
    setattr(LayerMask, f"__{_name}__", _on_the_tensor(f"__{_name}__"))
