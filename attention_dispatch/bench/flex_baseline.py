"""The baseline for structured masks."""

from functools import cache
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from attention_dispatch.bench.measure import Contender
from attention_dispatch.bench.patterns import Predicate


def _flex(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, block_mask: BlockMask) -> Any:
    return flex_attention(query, key, value, block_mask=block_mask, enable_gqa=query.shape[1] != key.shape[1])


def contender(keeps: Predicate, query: torch.Tensor, key: torch.Tensor) -> Contender:
    """flex at its best: compiled for this shape, with its block mask built outside the timing."""

    def mask_mod(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, k_idx: torch.Tensor) -> torch.Tensor:
        return keeps(b, q_idx, k_idx)

    @cache
    def block_mask() -> BlockMask:
        return create_block_mask(mask_mod, query.shape[0], None, query.shape[2], key.shape[2], query.device)

    def decline(*qkv: torch.Tensor) -> str | None:
        return "flex has no backward on the CPU" if qkv[0].requires_grad and qkv[0].is_cpu else None

    # With `fullgraph`, reaching the recompile limit raises, where it would otherwise time eager flex.
    compiled = torch.compile(_flex, dynamic=False, fullgraph=True)
    return Contender(
        "flex-prebuilt", lambda *qkv: compiled(*qkv, block_mask()), baseline=True, decline=decline
    )
