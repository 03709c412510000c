"""Joins attention over separate sets of keys into attention over them all, in float32 or wider."""

import math
from collections.abc import Sequence

import torch

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.problem import Part

# For one pass: eight ranks and the sinks. More would hold more memory; fewer, write more float32 sums.
MOST_PARTS = 9


def merge(parts: Sequence[Part], out: torch.Tensor) -> torch.Tensor:
    """Fills `out`, which may be the first part's, and returns the LSE. Nothing is differentiated."""
    if out.is_cuda and out.numel() and out.dtype != torch.float64:
        try:
            from attention_dispatch.kernels.merge_kernel import merge_planned

            return merge_planned(parts, out)
        except (ImportError, KernelFailure):  # The plain form is right too, and our providers give the cause.
            pass
    return merge_plain(parts, out)


def merge_plain(parts: Sequence[Part], out: torch.Tensor) -> torch.Tensor:
    wide = torch.promote_types(out.dtype, torch.float32)
    rows = [slice(part.start, part.start + part.lse.shape[2]) for part in parts]
    lse = out.new_full(out.shape[:3], -math.inf, dtype=wide)
    for part, own in zip(parts, rows, strict=True):
        lse[:, :, own] = torch.logaddexp(lse[:, :, own], part.lse)
    acc = torch.zeros_like(out, dtype=wide)
    for part, own in zip(parts, rows, strict=True):
        acc[:, :, own].addcmul_(part.out, share(part.lse, lse[:, :, own]).unsqueeze(-1))
    out.copy_(acc)
    return lse


def share(part_lse: torch.Tensor, whole_lse: torch.Tensor) -> torch.Tensor:
    """The fraction of each row's softmax that a part holds; 0 where the row has no key at all."""
    return torch.exp(part_lse - whole_lse.masked_fill(whole_lse == -math.inf, 0))
