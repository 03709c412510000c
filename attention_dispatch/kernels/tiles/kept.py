"""A structured mask's tiles, analysed once and kept with the mask.

They are kept by the lengths, the device and stream, and whether tiles may share slots, and only for a mask
that copied its tensors and was not built in a graph. A `BlockMask`'s also go by its trace, its block size,
and each tensor's identity, address and version or contents.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import write_count
from attention_dispatch.kernels.problem import TileMask
from attention_dispatch.kernels.tiles.blocks import Cells, cells_of, from_blocks
from attention_dispatch.kernels.tiles.evaluated import by_evaluating
from attention_dispatch.kernels.tiles.storage import KeptTiles, budget_for, current_queue
from attention_dispatch.kernels.tiles.structured import from_rule
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.rule import rule_of

_KEPT_ANALYSES = 8  # Of one mask, for different lengths, devices and streams.

# By `BlockMask`, since each call wraps it anew.
_flex_analyses: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def tiles_of(mask: Mask, query: Tensor, k_len: int, alone: bool = False) -> TileMask:
    """With `alone`, they will meet no mask tensor."""
    queue, cells = current_queue(query.device), cells_of(mask, alone)
    if queue is not None and type(mask) is FlexBlocks:
        return _flex_tiles(mask, query, k_len, cells, queue)
    if queue is None or not mask.is_fixed:
        return _analyse(mask, query, k_len, cells)
    # Kept tiles have programs of their own. Blocks are often new on each call, so they wait for a second one.
    if cells is not None and "tiles" not in mask.cache:
        mask.cache["tiles"] = {}
        return _analyse(mask, query, k_len, cells)
    analyses, place = mask.cache.setdefault("tiles", {}), (queue, query.shape[2], k_len, cells)
    return analyses.get(place) or _store(analyses, place, _kept(mask, query, k_len, cells, queue))


def _analyse(mask: Mask, query: Tensor, k_len: int, cells: Cells | None) -> TileMask:
    device, q_len = query.device, query.shape[2]
    if cells is not None:
        return from_blocks(mask, cells, q_len, k_len, device)
    rule = rule_of(mask, q_len, k_len, device)
    return by_evaluating(mask, q_len, k_len, device) if rule is None else from_rule(rule, budget_for(query))


def _kept(mask: Mask, query: Tensor, k_len: int, cells: Cells | None, queue: Any) -> KeptTiles:
    kept = KeptTiles(*_analyse(mask, query, k_len, cells))
    kept.queue, kept.budget, kept.derived, kept.programs = queue, budget_for(query), {}, {}
    return kept


def _store(analyses: dict[Any, Any], place: tuple[Any, ...], analysis: Any) -> Any:
    if len(analyses) >= _KEPT_ANALYSES:
        analyses.clear()
    analyses[place] = analysis
    return analysis


def _flex_tiles(mask: FlexBlocks, query: Tensor, k_len: int, cells: Cells | None, queue: Any) -> TileMask:
    """A `BlockMask` is the caller's, so its analysis holds while it does the same with the same tensors."""
    traced = mask.trace_on(query.device)
    if cells is not None and mask.block_mask not in _flex_analyses:
        _flex_analyses[mask.block_mask], traced = {}, None
    if traced is None:
        return _analyse(mask, query, k_len, cells)
    tensors = mask.lists + traced.tensors
    stamps = [(id(x), x.data_ptr(), write_count(x)) for x in tensors]
    state = traced.steps, traced.result, mask.block_rows, mask.block_keys, stamps
    # Comparing contents waits for the GPU, so there it is only for tensors that count no writes.
    compared = [x for x in tensors if x.is_cpu or write_count(x) is None]

    analyses, place = _flex_analyses.setdefault(mask.block_mask, {}), (queue, query.shape[2], k_len, cells)
    kept, last_state, copies, _ = analyses.get(place, (None,) * 4)
    if last_state != state or not all(map(torch.equal, compared, copies)):
        kept = _kept(mask, query, k_len, cells, queue)
        held = [(x, x.detach()) for x in tensors]  # So that no other tensor gets these ids or addresses.
        _store(analyses, place, (kept, state, [x.detach().clone() for x in compared], held))
    return kept
