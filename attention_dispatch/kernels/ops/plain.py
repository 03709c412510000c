"""A call in plain PyTorch: for batched and second derivatives, and for an op whose kernels have failed."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.ops.passes import Operands, Settings, Tensors
from attention_dispatch.kernels.portable.dropout import survivors
from attention_dispatch.kernels.problem import SequenceTiles, Structure
from attention_dispatch.kernels.tiles.plain import keep_of_tiles
from attention_dispatch.kernels.tiles.storage import unflattened
from attention_dispatch.masks.tensors import hiding_bias
from attention_dispatch.utils.log import warn_once

INPUTS = "query", "key", "value", "bias", "sinks"
_SCORES_AT_ONCE = 2**26


def warn(failure: KernelFailure) -> None:
    warn_once(f"{failure}, so plain PyTorch runs in its place, slowly; use provider 'native'")


def forward(operands: Operands, structure: Structure | None, settings: Settings) -> tuple[Tensor, Tensor]:
    outs, lses = zip(
        *[_attend(operands, structure, settings, rows) for rows in _strips(operands)], strict=True
    )
    return torch.cat(outs, 2), torch.cat(lses, 2)


def gradients(
    operands: Operands,
    structure: Structure | None,
    settings: Settings,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
    wanted: Sequence[bool],
) -> Tensors:
    """Of those `wanted` among the `INPUTS`. In grad mode they can be differentiated."""
    twice, sums = torch.is_grad_enabled(), dict[str, Any]()
    given = {name: getattr(operands, name) for name, on in zip(INPUTS, wanted, strict=True) if on}
    with torch.enable_grad():
        inputs = {name: as_input(x) for name, x in given.items()}
        for rows in _strips(operands):
            results = _attend(operands._replace(**inputs), structure, settings, rows)
            pairs = zip(results, (grad_out, grad_lse), strict=True)
            used = {x: grad for x, grad in pairs if grad is not None and x.requires_grad}
            grads = [grad.narrow(2, rows.start, rows.stop - rows.start) for grad in used.values()]
            found = torch.autograd.grad([*used], [*inputs.values()], grads, twice, twice, allow_unused=True)
            for name, grad in zip(inputs, found, strict=True):
                if grad is not None:
                    sums[name] = grad if name not in sums else sums[name].float() + grad
    return [sums[name].to(given[name].dtype) if name in sums else None for name in INPUTS]


def as_input(x: Tensor) -> Tensor:
    """A new node, so that derivatives by it are partial ones, though `x` may have other roles too."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


def _strips(operands: Operands) -> list[slice]:
    batch, heads, q_len, _ = operands.query.shape
    step = max(_SCORES_AT_ONCE // (batch * heads * operands.key.shape[2]), 1)
    return [slice(start, min(start + step, q_len)) for start in range(0, q_len, step)]


def _attend(operands: Operands, structure: Structure | None, settings: Settings, strip: slice) -> Any:
    query, key, value, bias, sinks, seed, flat, _ = operands
    query, (batch, heads, _, _), k_len = query[:, :, strip], query.shape, key.shape[2]
    rows = torch.arange(strip.start, strip.stop, device=query.device)[:, None]
    keys = torch.arange(k_len, device=query.device)
    keep = settings.band.keeps(rows, keys)
    bias = bias if bias is None or bias.shape[2] == 1 else bias[:, :, strip]
    if not settings.tile_shape:
        raw, flat = operands.raw_keep, None
        keep = keep if raw is None else keep & (raw if raw.shape[2] == 1 else raw[:, :, strip])
        keep = keep if bias is None else keep & ~(bias <= hiding_bias(bias.dtype))
    alibi = None
    if isinstance(structure, SequenceTiles):
        if structure.spans is not None:
            first, end, diagonal = structure.spans[:, :, strip, None].split(1, 1)
            keep = keep & (keys >= first) & (keys < end)
            if structure.slopes is not None:
                alibi = structure.slopes[:, :, strip, None] * (keys - diagonal).abs()
            if structure.tiles is None:  # As in the decoding kernel, keys that no row sees may hold NaN.
                key, value = (torch.where(keep.any(2)[..., None], x, 0) for x in (key, value))
        if (ends := structure.ends) is not None:
            query = torch.where(rows < ends[0], query, 0)
            key, value = (torch.where(keys[:, None] < ends[1], x, 0) for x in (key, value))
        structure = structure.tiles
    for tiles in (structure, None if flat is None else unflattened(flat, settings.tile_shape)):
        keep = keep if tiles is None else keep & keep_of_tiles(tiles, rows, keys)

    wide = torch.float64 if query.dtype == torch.float32 else torch.float32  # float32 products may be TF32.
    with torch.autocast(query.device.type, enabled=False):
        key, value = (x.to(wide).repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
        scores = query.to(wide) @ key.mT * settings.scale
        if settings.softcap is not None:
            scores = settings.softcap * torch.tanh(scores / settings.softcap)
        if bias is not None:
            scores = scores + bias.to(wide)
        if alibi is not None:
            scores = scores - alibi
        scores = scores.masked_fill(~keep, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(wide)[:, None, None].expand(*query.shape[:3], 1)], 3)
        empty = (scores == -math.inf).all(3, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        weights = scores.softmax(3).masked_fill(empty, 0)[..., :k_len]
        if seed is not None:
            weights = weights * survivors(seed, settings.dropout_p, batch, heads, rows, keys)
        lse = scores.logsumexp(3).masked_fill(empty[..., 0], -math.inf)
        return (weights @ value).to(query.dtype), lse.float()
