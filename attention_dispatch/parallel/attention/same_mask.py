"""Whether the ranks' masks hold the same values, found with no wait for the GPU.

Floats are left out, since ranks may round them differently. So are tensors with an element for each score,
which take too long to read, and a `BlockMask`, whose lists are padded with anything.
"""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.torch_names import assert_async, without_dispatch_modes
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import Biased, Combination, Dense, Mask
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.parts import is_causal_bias
from attention_dispatch.parallel.comm.ranks import Ranks

_MIXER = 0x5851F42D4C957F2D
_DIFFERENT = (
    "the context ranks disagree on the contents of the mask; "
    "give each the same batch and the same mask, which is for the whole sequence"
)


def require_same_mask(ranks: Ranks, mask: Any, device: torch.device) -> None:
    """Of masks with one kind and shape. A GPU fails when it gets here, as at an index out of range."""
    if not (tensors := _compared(mask)):
        return
    with without_dispatch_modes():  # Selective checkpointing expects a recompute to repeat every operator.
        checksums = ranks.spread(_checksum_of(mask, tensors, device))
        are_same = (checksums == checksums[0]).all()
        if not are_same.is_cpu:
            assert_async(are_same, _DIFFERENT)
        elif not are_same:
            raise InvalidArguments(_DIFFERENT)


def _compared(mask: Any) -> list[Tensor]:
    if isinstance(mask, Combination):
        return [tensor for part in mask.parts for tensor in _compared(part)]
    if isinstance(mask, (Biased, Dense)):
        return _compared(mask.mask if isinstance(mask, Biased) else mask.keep)
    if isinstance(mask, Mask):
        return [] if isinstance(mask, FlexBlocks) else mask.tensors()
    if not isinstance(mask, Tensor) or is_causal_bias(mask) or mask.dtype != torch.bool:
        return []
    return [mask] if mask.dim() < 2 or mask.shape[-2] == 1 else []


def _checksum_of(mask: Any, tensors: list[Tensor], device: torch.device) -> Tensor:
    kept = mask.cache if isinstance(mask, Mask) and mask.is_fixed else {}
    # What is left on a GPU is ready only for the stream that made it.
    key = "checksum", device, torch.cuda.current_stream(device) if device.type == "cuda" else None
    if key not in kept:
        kept[key] = _checksum(torch.cat([x.to(device, non_blocking=x.is_cpu).flatten() for x in tensors]))
    return kept[key]


def _checksum(values: Tensor) -> Tensor:
    """A sum in which each place has a weight that looks random. It overflows alike on every device."""
    weights = torch.arange(1, len(values) + 1, device=values.device)
    for _ in range(2):
        weights *= _MIXER
        weights ^= weights >> 29
    return weights.mul_(values).sum(0, keepdim=True)
