"""FlexAttention's `BlockMask` as a structured mask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.tensors import as_4d, look_up, unexpanded
from attention_dispatch.masks.trace import Trace, trace

_ANY_LENGTH = 1 << 30  # The block size of flex's own "no mask".


class FlexBlocks(Mask):
    """Full blocks are kept whole, partial ones ask `mask_mod`, and the rest are hidden, as in flex's kernel.

    It stands for `block_mask` in one call, the backward included: it holds the lists, and a trace of
    `mask_mod`, as they are now. Their tensors are still the caller's.
    """

    def __init__(self, block_mask: Any) -> None:
        indices = block_mask.kv_indices
        self.block_mask = block_mask
        self.block_rows, self.block_keys = block_mask.BLOCK_SIZE
        q_len, k_len = (None, None) if self.block_rows == _ANY_LENGTH else block_mask.seq_lengths
        batch, heads = (1, 1, *indices.shape)[-4:-2]
        super().__init__(batch, heads, q_len, k_len)
        self.lists = [block_mask.kv_num_blocks, indices]
        if block_mask.full_kv_indices is not None:
            self.lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
        self.mask_mod = block_mask.mask_mod
        self._trace = None if torch.compiler.is_compiling() else trace(self.mask_mod, indices.device)

    def tensors(self) -> list[Tensor]:
        return self.lists

    @property
    def keeps_whole_blocks(self) -> bool:
        """Whether it has flex's default `mask_mod`, which keeps everything."""
        from torch.nn.attention.flex_attention import noop_mask  # Late: only a `BlockMask` needs flex.

        return self.mask_mod is noop_mask

    def trace_on(self, device: torch.device) -> Trace | None:
        return self._trace if self._trace is not None and self._trace.device in (None, device) else None

    def tables(self, k_len: int) -> tuple[Tensor, Tensor]:
        """The partial and the full blocks, each bool (batch, heads, row blocks, key blocks)."""
        key_blocks = (k_len + self.block_keys - 1) // self.block_keys
        partial = _table(self.lists[0], self.lists[1], key_blocks)
        if len(self.lists) == 2:
            return partial, torch.zeros_like(partial)
        return partial, _table(self.lists[2], self.lists[3], key_blocks)

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return self.keeps_given(self.tables(k_len), b, h, q_idx, k_idx)

    def keeps_given(
        self, tables: tuple[Tensor, Tensor], b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor
    ) -> Tensor:
        """`keeps`, for a caller that asks many times."""
        block = (b, h, q_idx // self.block_rows, k_idx // self.block_keys)
        partial, full = tables
        traced = self.trace_on(k_idx.device)
        asked = pointwise(self.mask_mod if traced is None else traced.run, b, h, q_idx, k_idx)
        return look_up(full, *block) | (look_up(partial, *block) & asked)

    def __repr__(self) -> str:
        return f"BlockMask{tuple(self.block_mask.shape)}"


def _table(counts: Tensor, indices: Tensor, key_blocks: int) -> Tensor:
    listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    columns = torch.where(listed, indices.long().clamp(max=key_blocks), key_blocks)
    table = torch.zeros((*indices.shape[:-1], key_blocks + 1), dtype=torch.bool, device=indices.device)
    return as_4d(table.scatter(-1, columns, True)[..., :key_blocks])


def pointwise(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Applies a function of scalars to tensors that broadcast. What it ignores adds nothing to the shape."""
    from attention_dispatch.compat.dynamo_names import gather_on_indexing

    rank = max([argument.dim() for argument in arguments])
    padded = [argument[(None,) * (rank - argument.dim())] for argument in arguments]
    varies = [[size != 1 for size in argument.shape] for argument in padded]
    mapped = [any([row[dim] for row in varies]) for dim in range(rank)]
    for dim in reversed(range(rank)):
        if mapped[dim]:
            function = torch.vmap(function, in_dims=tuple([0 if row[dim] else None for row in varies]))
    with gather_on_indexing():
        result = function(*[argument.squeeze() for argument in padded])
    return unexpanded(result[tuple([slice(None) if used else None for used in mapped])])
