"""FlexAttention's `BlockMask` as a structured mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.tensors import as_4d, look_up, unexpanded

_ANY_LENGTH = 1 << 30  # The block size of flex's own "no mask".


class FlexBlocks(Mask):
    """Full blocks are kept whole, partial ones ask `mask_mod`, and the rest are hidden, as in flex's kernel.

    Unlike other masks it holds no copy: `block_mask` is the caller's.
    """

    def __init__(self, block_mask: Any) -> None:
        batch, heads = as_4d(block_mask.kv_indices).shape[:2]
        self.block_mask = block_mask
        self.block_rows, self.block_keys = block_mask.BLOCK_SIZE
        q_len, k_len = (None, None) if self.block_rows == _ANY_LENGTH else block_mask.seq_lengths
        super().__init__(batch, heads, q_len, k_len)

    def tensors(self) -> list[Tensor]:
        return [self.block_mask.kv_indices]

    def tables(self, k_len: int) -> tuple[Tensor, Tensor]:
        """The partial and the full blocks, each bool (batch, heads, row blocks, key blocks)."""
        source = self.block_mask
        key_blocks = (k_len + self.block_keys - 1) // self.block_keys
        partial = _table(source.kv_num_blocks, source.kv_indices, key_blocks)
        if source.full_kv_indices is None:
            return partial, torch.zeros_like(partial)
        return partial, _table(source.full_kv_num_blocks, source.full_kv_indices, key_blocks)

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        block = (b, h, q_idx // self.block_rows, k_idx // self.block_keys)
        partial, full = self.tables(k_len)
        asked = pointwise(self.block_mask.mask_mod, b, h, q_idx, k_idx)
        return look_up(full, *block) | (look_up(partial, *block) & asked)

    def captured(self) -> list[Tensor]:
        """The tensors that `mask_mod` reads besides its arguments."""
        index = self.block_mask.kv_indices.new_zeros((), dtype=torch.int64)
        with _Reads(index) as reads:
            self.block_mask.mask_mod(index, index, index, index)
        return reads.outside

    def __repr__(self) -> str:
        return f"BlockMask{tuple(self.block_mask.shape)}"


class _Reads(TorchFunctionMode):
    def __init__(self, *known: Tensor) -> None:
        super().__init__()
        self.known: list[Any] = list(known)
        self.outside: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and not any(leaf is known for known in self.known):
                self.outside.append(leaf)
        result = func(*args, **(kwargs or {}))
        self.known += tree_leaves(result)
        return result


def _table(counts: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = torch.where(listed, indices.long().clamp(max=key_blocks), key_blocks)
    table = torch.zeros((*indices.shape[:-1], key_blocks + 1), dtype=torch.bool, device=indices.device)
    return as_4d(table.scatter(-1, columns, True)[..., :key_blocks])


def pointwise(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Applies a function of scalars to tensors that broadcast. What it ignores adds nothing to the shape."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    rank = max([argument.dim() for argument in arguments])
    padded = [argument[(None,) * (rank - argument.dim())] for argument in arguments]
    varies = [[size != 1 for size in argument.shape] for argument in padded]
    mapped = [any([row[dim] for row in varies]) for dim in range(rank)]
    for dim in reversed(range(rank)):
        if mapped[dim]:
            function = torch.vmap(function, in_dims=tuple([0 if row[dim] else None for row in varies]))
    with TransformGetItemToIndex():  # Without it, `table[index]` asks for the index's value.
        result = function(*[argument.squeeze() for argument in padded])
    return unexpanded(result[tuple([slice(None) if used else None for used in mapped])])
