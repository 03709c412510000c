"""Block sizes for each kernel, by GPU, head size and dtype. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from attention_dispatch.kernels.problem import Problem

MAX_DIM = 256


class Tiling(NamedTuple):
    """`keys` is 32, 64 or 128. `rows` is at most 128, and at most 64 for the key's and bias's gradients."""

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int = 255  # Left alone, ptxas takes so many that few programs fit on a multiprocessor.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tilings(NamedTuple):
    forward: Tiling
    grad_query: Tiling
    grad_key_value: Tiling
    grad_bias: Tiling


def padded(dim: int) -> int:
    """Triton's blocks have sides that are powers of two, and its products sum over at least 16."""
    return max(16, 1 << (dim - 1).bit_length())


def blocks_in(length: int, size: int) -> int:
    """`triton.cdiv`, without the microseconds that it takes on the host."""
    return -(-length // size)


def covers(problem: Problem) -> bool:
    query = problem.query
    small = max(query.shape[3], problem.value.shape[3]) <= MAX_DIM
    return small and query.dtype in (torch.float16, torch.bfloat16, torch.float32)


def choose(problem: Problem) -> Tilings:
    if problem.query.dtype == torch.float32 or max(problem.query.shape[3], problem.value.shape[3]) > 128:
        return Tilings(*[Tiling(32, 32, 4, 1)] * 4)
    return Tilings(Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(32, 128, 8, 3), Tiling(64, 64, 4, 1))


def choose_8bit(problem: Problem) -> Tiling:
    return Tiling(64, 128, 4, 2)
