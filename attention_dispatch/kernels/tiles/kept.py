"""A structured mask's tiles, analysed once and kept with the mask."""

import weakref
from typing import Any, NamedTuple

import torch

from attention_dispatch.kernels.problem import TileMask
from attention_dispatch.kernels.tiles.evaluated import by_evaluating
from attention_dispatch.kernels.tiles.storage import KeptTiles, budget_for, current_queue
from attention_dispatch.kernels.tiles.structured import from_rule
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.rule import rule_of

_KEPT_ANALYSES = 8  # Of one mask, for different lengths, devices and streams.


class _FlexCache(NamedTuple):
    """A `BlockMask` is the caller's, so its analyses hold only while nothing that it reads has changed."""

    mask_mod: Any
    indices: torch.Tensor
    sources: list[torch.Tensor]
    versions: list[int]
    analyses: dict[Any, Any]


_flex_caches: "weakref.WeakKeyDictionary[Any, _FlexCache]" = weakref.WeakKeyDictionary()


def tiles_of(mask: Mask, query: torch.Tensor, k_len: int) -> TileMask:
    device, q_len = query.device, query.shape[2]
    queue = current_queue(device)
    if queue is None:
        return _analyse(mask, query, k_len)
    analyses = _flex_analyses(mask) if type(mask) is FlexBlocks else mask.cache.setdefault("tiles", {})
    kept = analyses.get((queue, q_len, k_len))
    if kept is None:
        if len(analyses) >= _KEPT_ANALYSES:
            analyses.clear()
        kept = KeptTiles(*_analyse(mask, query, k_len))
        kept.queue, kept.budget, kept.derived = queue, budget_for(query), {}
        analyses[queue, q_len, k_len] = kept
    return kept


def _analyse(mask: Mask, query: torch.Tensor, k_len: int) -> TileMask:
    device, q_len = query.device, query.shape[2]
    rule = rule_of(mask, q_len, k_len, device)
    return by_evaluating(mask, q_len, k_len, device) if rule is None else from_rule(rule, budget_for(query))


def _flex_analyses(mask: FlexBlocks) -> dict[Any, Any]:
    source = mask.block_mask
    cache = _flex_caches.get(source)
    if (
        cache is None
        or cache.mask_mod is not source.mask_mod
        or cache.indices is not source.kv_indices
        or cache.versions != [tensor._version for tensor in cache.sources]
    ):
        captured = mask.captured()
        if any(tensor.is_inference() for tensor in captured):  # These count no changes.
            return {}
        lists = [source.kv_num_blocks, source.kv_indices, source.full_kv_num_blocks, source.full_kv_indices]
        sources = captured + [tensor for tensor in lists if tensor is not None and not tensor.is_inference()]
        versions = [tensor._version for tensor in sources]
        cache = _flex_caches[source] = _FlexCache(source.mask_mod, source.kv_indices, sources, versions, {})
    return cache.analyses
