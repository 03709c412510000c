"""Block sizes for each kernel, by GPU, head size and dtype. Nothing is tuned at run time."""

from typing import NamedTuple

import torch

from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.request import capability_of

MAX_DIM = 256


class Tiling(NamedTuple):
    """`keys` is 32, 64 or 128, or 16 for the key's gradient.

    `rows` is at most 128, and at most 64 for the key's and bias's gradients.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int = 255  # Left alone, ptxas takes so many that few programs fit on a multiprocessor.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


class Tilings(NamedTuple):
    """With `grad_value`, that gradient has a launch of its own: one more product, for half the registers."""

    forward: Tiling
    grad_query: Tiling
    grad_key_value: Tiling
    grad_bias: Tiling
    grad_value: Tiling | None = None


def padded(dim: int) -> int:
    """Triton's blocks have sides that are powers of two, and its products sum over at least 16."""
    return max(16, 1 << (fixed(dim) - 1).bit_length())


def blocks_in(length: int, size: int) -> int:
    """`triton.cdiv`, without the microseconds that it takes on the host."""
    return -(-length // size)


def decline(problem: Problem) -> str | None:
    if max(problem.query.shape[3], problem.value.shape[3]) > MAX_DIM:
        return f"the head size is over {MAX_DIM}"
    return "it has no float64" if problem.query.dtype == torch.float64 else None


def splits(problem: Problem) -> bool:
    """Whether float32 operands come in three parts, which only Hopper has the shared memory for."""
    query = problem.query
    return query.dtype == torch.float32 and padded_width(problem) <= 128 and on_hopper(query.get_device())


def on_hopper(device_index: int) -> bool:
    return device_index >= 0 and capability_of(device_index) == (9, 0)


def _tilings(*rows: tuple[int, ...]) -> Tilings:
    return Tilings(*[Tiling(*row) for row in rows])


# By kind of operand and padded head size.
HOPPER = {
    ("half", 64): _tilings((64, 64, 4, 3, 168), (64, 32, 4, 3, 128), (64, 64, 4, 3), (64, 64, 4, 2)),
    ("half", 128): _tilings((128, 128, 8, 3), (128, 64, 8, 3), (32, 64, 4, 3), (64, 64, 4, 2)),
    ("half", 256): _tilings(
        (128, 64, 8, 2), (128, 32, 8, 3), (32, 128, 8, 3), (64, 64, 4, 1), (32, 128, 8, 3)
    ),
    ("biased", 64): _tilings((64, 64, 4, 2, 168), (64, 64, 4, 3), (32, 64, 4, 3), (64, 64, 4, 2)),
    ("biased", 128): _tilings((128, 64, 8, 3), (128, 32, 8, 3), (32, 64, 4, 2), (64, 64, 4, 2)),
    ("biased", 256): _tilings(
        (128, 32, 8, 2), (64, 32, 4, 3), (32, 128, 8, 2), (64, 64, 4, 1), (32, 128, 8, 2)
    ),
    ("split", 64): _tilings((128, 64, 8, 2), (128, 32, 8, 2), (32, 128, 8, 2), (64, 64, 4, 1)),
    ("split", 128): _tilings((128, 32, 8, 2), (64, 32, 4, 2), (32, 64, 4, 2), (64, 32, 4, 1)),
    ("float", 256): _tilings(*[(32, 32, 4, 1)] * 4),
}
# Without dropout, more of these fit in the 128 registers that allow four programs to a multiprocessor.
_BIASED_32 = _tilings((64, 64, 4, 3, 128), (64, 64, 4, 2, 128), (32, 64, 4, 2, 128), (64, 64, 4, 2))
_BIASED_64 = HOPPER["biased", 64]._replace(forward=_BIASED_32.forward)
ANY_GPU = {
    ("half", 64): _tilings((128, 64, 4, 2), (64, 64, 4, 2), (32, 64, 4, 2), (64, 64, 4, 1)),
    ("half", 128): _tilings((128, 32, 8, 2), (64, 32, 4, 2), (32, 64, 4, 2), (64, 64, 4, 1)),
    ("half", 256): _tilings(*[(32, 32, 4, 1)] * 4),
    ("float", 64): _tilings(*[(32, 32, 4, 1)] * 4),
    ("float", 128): _tilings(*[(32, 32, 4, 1)] * 4),
    # At 32 by 32 the backward takes 160 KiB of shared memory, where sm_86, sm_89 and sm_120 have 99.
    ("float", 256): _tilings((32, 32, 4, 1), (16, 32, 4, 1), (32, 16, 4, 1), (32, 32, 4, 1)),
}


def choose(problem: Problem) -> Tilings:
    width, bias = padded_width(problem), problem.bias
    kind = "half" if problem.query.itemsize == 2 else "float"
    if not on_hopper(problem.query.get_device()):
        return ANY_GPU[kind, width]
    if splits(problem):
        kind = "split"
    elif kind == "half" and bias is not None and bias.shape[2] > 1:
        if width == 64 and not problem.dropout_p:
            return _BIASED_32 if max(problem.query.shape[3], problem.value.shape[3]) <= 32 else _BIASED_64
        kind = "biased"
    return HOPPER.get((kind, width)) or ANY_GPU[kind, width]


def choose_8bit(problem: Problem) -> Tiling:
    # At the widest, Ada has no shared memory to prefetch into beside the 16-bit queries.
    return Tiling(
        64, 128, 4, 2 if padded_width(problem) < 256 or on_hopper(problem.query.get_device()) else 1
    )
