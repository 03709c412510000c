"""The baseline for structured masks."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from attention_dispatch.bench.measure import Contender
from attention_dispatch.bench.patterns import Predicate
from attention_dispatch.bench.workloads import Workload


def _flex(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, block_mask: BlockMask) -> Any:
    return flex_attention(query, key, value, block_mask=block_mask, enable_gqa=query.shape[1] != key.shape[1])


@cache
def _compiled(workload: Workload) -> Callable[..., torch.Tensor]:
    # Dynamo keeps its graphs by code object. With one for each workload, the recompile limit is never near.
    own = FunctionType(_flex.__code__.replace(), globals())
    return torch.compile(own, dynamic=False, fullgraph=True)


def contender(workload: Workload, keeps: Predicate, device: torch.device) -> Contender:
    """flex at its best: compiled for this shape, with its block mask built outside the timing."""
    sizes = workload.shape[0], None, workload.shape[2], workload.key_shape[2]

    @cache
    def block_mask() -> BlockMask:
        return create_block_mask(lambda b, h, q_idx, k_idx: keeps(b, q_idx, k_idx), *sizes, device)

    def decline(*qkv: torch.Tensor) -> str | None:
        return "flex has no backward on the CPU" if qkv[0].requires_grad and qkv[0].is_cpu else None

    compiled = _compiled(workload)
    return Contender(
        "flex-prebuilt", lambda *qkv: compiled(*qkv, block_mask()), baseline=True, decline=decline
    )
