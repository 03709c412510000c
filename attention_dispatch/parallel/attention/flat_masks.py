"""A mask as an operator can take it: names of kinds, numbers and tensors, each in prefix order."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from attention_dispatch.masks.base import AllOf, AnyOf, Biased, Combination, Dense, Mask
from attention_dispatch.masks.kinds import BlockSparse, Documents, KeyPadding, Packed, PrefixLM, Window
from attention_dispatch.masks.parts import as_mask, is_causal_bias

_KINDS = (AllOf, AnyOf, Biased, BlockSparse, Dense, Documents, KeyPadding, Packed, PrefixLM, Window)
_BY_NAME: dict[str, Any] = {kind.__name__: kind for kind in _KINDS}


def can_flatten(mask: Any) -> bool:
    if isinstance(mask, Combination):
        return all([can_flatten(part) for part in mask.parts])
    if isinstance(mask, Biased):
        return can_flatten(mask.mask)
    return mask is None or isinstance(mask, Tensor) or any([type(mask) is kind for kind in _KINDS])


def flatten(mask: Any, kinds: list[str], numbers: list[int], tensors: list[Tensor]) -> None:
    """Adds to the three lists."""
    if isinstance(mask, Tensor) and is_causal_bias(mask):
        mask = as_mask(mask)
    kinds.append("None" if mask is None else "Tensor" if isinstance(mask, Tensor) else type(mask).__name__)
    if isinstance(mask, Tensor):
        tensors.append(mask)
    elif isinstance(mask, Combination):
        numbers.append(len(mask.parts))
        for part in mask.parts:
            flatten(part, kinds, numbers, tensors)
    elif isinstance(mask, Biased):
        flatten(mask.mask, kinds, numbers, tensors)
        tensors.append(mask.bias)
    elif isinstance(mask, Window):
        for side in (mask.left, mask.right):
            numbers.extend([0, 0] if side is None else [1, side])
        numbers.append(1 if mask.bottom_right else 0)
    elif mask is not None:
        tensors.extend(mask.tensors())
        if isinstance(mask, BlockSparse):
            numbers.extend([mask.block_rows, mask.block_keys])


def rebuilt(kinds: Iterator[str], numbers: Iterator[int], tensors: Iterator[Tensor]) -> Any:
    """The mask, for one call. Like any that is structured, it has copies of its tensors."""
    name = next(kinds)
    if name in ("None", "Tensor"):
        return None if name == "None" else next(tensors)
    kind = _BY_NAME[name]
    if issubclass(kind, Combination):
        return kind(*[rebuilt(kinds, numbers, tensors) for _ in range(next(numbers))])
    if kind is Window:
        has_left, left, has_right, right, bottom_right = (next(numbers) for _ in range(5))
        return Window(left if has_left else None, right if has_right else None, bool(bottom_right))
    mask: Mask
    if kind is Biased:
        mask = Biased(rebuilt(kinds, numbers, tensors), next(tensors).clone())
    else:
        sizes = [next(numbers), next(numbers)] if kind is BlockSparse else []
        mask = kind(*[next(tensors).clone() for _ in kind.tensor_fields], *sizes)
    mask.is_fixed = False  # Nothing is worth keeping for it.
    return mask
