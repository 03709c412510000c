"""Buys accuracy with time: tiles that hold a large probability are computed by the exact kernel instead."""

from collections.abc import Callable

import torch

from attention_dispatch.kernels.merge_kernel import merge_fused
from attention_dispatch.kernels.problem import EMPTY, Part, Problem, TileMask
from attention_dispatch.kernels.tiles.storage import count_tiles, empty_bits

Forward = Callable[..., tuple[torch.Tensor, torch.Tensor | None]]


def forward(
    attend_8bit: Forward, attend_exact: Forward, problem: Problem, want_lse: bool, qk: str, tau: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The 8-bit pass leaves such tiles out and notes their states, which are then the exact pass's mask."""
    if tau < 0:
        return attend_8bit(problem, want_lse, qk, tau, None)
    query = problem.query
    shape = (*query.shape[:2], *count_tiles(query.shape[2], problem.key.shape[2]))
    repairs = query.new_full(shape, EMPTY, dtype=torch.int32)
    out, lse = attend_8bit(problem, True, qk, tau, repairs)
    bits = empty_bits(1, query) if problem.tiles is None else problem.tiles.bits
    exact_out, exact_lse = attend_exact(problem._replace(tiles=TileMask(repairs, bits), sinks=None), True)
    assert lse is not None and exact_lse is not None
    lse = merge_fused([Part(out, lse), Part(exact_out, exact_lse)], out)
    return out, lse if want_lse else None
