"""Block sizes for each kernel, by GPU, head size and dtype. Nothing is tuned at run time."""

from typing import Any, NamedTuple

import torch

from attention_dispatch.kernels import regimes
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.request import capability_of

MAX_DIM = 512


class Tiling(NamedTuple):
    """With tiles, `keys` is at most 128. So is `rows`, and at most 64 for the key's and bias's gradients.

    With `once`, a program takes a single step. Compiled without the loop, it needs far fewer registers.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int = 255  # Left alone, ptxas takes so many that few programs fit on a multiprocessor.
    once: bool = False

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


def widths(dim: int, query: torch.Tensor) -> tuple[int, int]:
    """Of the one or two blocks that hold a head. Under 64, a tail costs more than its padding."""
    whole = padded(dim)
    tail = padded(dim - whole // 2)
    return (whole // 2, tail) if query.itemsize == 2 and whole > 64 and 2 * tail < whole else (whole, 0)


def blocks_in(length: int, size: int) -> int:
    """`triton.cdiv`, without the microseconds that it takes on the host."""
    return -(-length // size)


def decline(problem: Problem) -> str | None:
    most = MAX_DIM if problem.query.itemsize == 2 else MAX_DIM // 2
    if problem.widest > most:
        return f"the head size is over {most}"
    return "it has no float64" if problem.query.dtype == torch.float64 else None


def splits(problem: Problem) -> bool:
    """Whether float32 operands come in three parts, which only Hopper has the shared memory for."""
    query = problem.query
    if query.dtype != torch.float32 or decodes(problem) or _one_block_of_keys(problem):
        return False
    return padded_width(problem) <= 128 and on_hopper(query.get_device())


def is_short(problem: Problem) -> bool:
    return problem.tiles is None and regimes.is_short(problem.query.shape[2], problem.key.shape[2])


def decodes(problem: Problem) -> bool:
    few_queries = regimes.is_decoding(problem.query.shape[2], problem.key.shape[2])
    return few_queries and problem.tiles is None and not problem.dropout_p


def on_hopper(device_index: int) -> bool:
    return device_index >= 0 and capability_of(device_index) == (9, 0)


def _tilings(*rows: tuple[Any, ...]) -> Tilings:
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
    ("half", 512): _tilings((64, 32, 8, 2), (64, 32, 8, 1), (32, 32, 8, 2), (32, 32, 4, 1), (32, 64, 8, 2)),
    ("float", 256): _tilings(*[(32, 32, 4, 1)] * 4),
}
HOPPER["biased", 512] = HOPPER["half", 512]
# Without dropout, more of these fit in the 128 registers that allow four programs to a multiprocessor.
_BIASED_32 = _tilings((64, 64, 4, 3, 128), (64, 64, 4, 2, 128), (32, 64, 4, 2, 128), (64, 64, 4, 2))
_BIASED_64 = HOPPER["biased", 64]._replace(forward=_BIASED_32.forward)
# Heads of 192 with values of 128, as in MLA.
_NARROW_VALUES = _tilings((128, 64, 8, 3), (128, 64, 8, 3), (32, 128, 8, 3), (64, 64, 4, 1))
# These fit 99 KiB of shared memory, as on sm_86, sm_89 and sm_120.
ANY_GPU = {
    ("half", 64): _tilings((128, 32, 4, 3, 168), (128, 32, 4, 3), (16, 128, 4, 3), (64, 64, 4, 1)),
    ("half", 128): _tilings((128, 32, 4, 3), (64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 1)),
    ("biased", 64): _tilings((128, 64, 4, 2), (64, 64, 4, 2), (32, 64, 4, 2), (64, 64, 4, 1)),
    ("biased", 128): _tilings((64, 32, 4, 2), (64, 32, 4, 2), (32, 64, 4, 2), (64, 64, 4, 1)),
    **{(kind, 256): _tilings(*[(32, 32, 4, 1)] * 4) for kind in ("half", "biased")},
    **{(kind, 512): _tilings(*[(16, 16, 4, 1)] * 5) for kind in ("half", "biased")},
    ("float", 64): _tilings(*[(32, 32, 4, 1)] * 4),
    ("float", 128): _tilings(*[(32, 32, 4, 1)] * 4),
    ("float", 256): _tilings((32, 32, 4, 1), (16, 32, 4, 1), (32, 16, 4, 1), (32, 32, 4, 1)),
}


def choose(problem: Problem) -> Tilings:
    """A mask that is read as a matrix takes registers and shared memory, whether it is a bias or not."""
    width = padded_width(problem)
    biased = any([mask is not None and mask.shape[2] > 1 for mask in (problem.bias, problem.keep)])
    kind = "float" if problem.query.itemsize > 2 else "biased" if biased else "half"
    if not on_hopper(problem.query.get_device()):
        # The larger tiles leave no registers for these.
        crowded = problem.dropout_p or problem.bias is not None or problem.softcap is not None
        return ANY_GPU["biased" if kind == "half" and crowded else kind, width]
    if kind == "biased" and width == 64 and not problem.dropout_p:
        return _BIASED_32 if problem.widest <= 32 else _BIASED_64
    if kind == "half" and has_narrow_values(problem):
        return _NARROW_VALUES
    return HOPPER.get(("split" if splits(problem) else kind, width)) or ANY_GPU[kind, width]


def has_narrow_values(problem: Problem) -> bool:
    return problem.value.shape[3] <= 128 < problem.query.shape[3] <= 192


def _least_side(problem: Problem) -> int:
    """Each side is a variant to compile, for a job whose lengths vary."""
    batch, heads, _, _ = problem.query.shape
    return 16 if batch * heads >= regimes.MANY_HEADS else 64


def _holding(length: int, side: int, most: int) -> int:
    """The least side of a block that holds `length`, from `side` up to `most`."""
    while side < most and side < length:
        side *= 2
    return side


def _one_block_of_keys(problem: Problem) -> bool:
    """Whether the call is short, and a program has the registers for all its keys' gradients."""
    query, width = problem.query, padded_width(problem)
    budget = 2**15 if on_hopper(query.get_device()) else 2**15 // query.itemsize
    if not is_short(problem) or width * query.itemsize > 256:
        return False
    return (
        _holding(problem.key.shape[2], _least_side(problem), regimes.SHORT) * width * query.itemsize <= budget
    )


def choose_forward(problem: Problem) -> Tiling:
    query, k_len, width = problem.query, problem.key.shape[2], padded_width(problem)
    dim, hopper = problem.widest, on_hopper(query.get_device())
    if problem.tiles is not None or width * query.itemsize > 256 or splits(problem):
        return choose(problem).forward
    if k_len > regimes.SHORT:
        # Within 128 registers, a multiprocessor holds 16 warps.
        if hopper and query.itemsize == 2 and problem.keep is None and not problem.dropout_p:
            if problem.bias is not None and dim <= 80:
                return Tiling(128, 64, 8, 3, 128)
            if dim <= 64:
                return Tiling(64, 64, 4, 3, 128)
        return choose(problem).forward
    least = _least_side(problem)
    rows = _holding(query.shape[2], least, 64)
    if width * query.itemsize == 256:
        if k_len <= 64 or query.itemsize > 2:
            return Tiling(rows, _holding(k_len, least, 64), rows // 16, 1, once=k_len <= 64)
        return Tiling(rows, 32, rows // 16, 3)
    roomy = rows < 64 or not hopper
    if k_len > (64 if roomy else 128):
        return Tiling(rows, 64, rows // 16, 3 if hopper else 2, 255 if roomy else 128)
    registers = 255 if roomy else 128 if k_len > 64 else 96 if dim > 32 or problem.bias is not None else 80
    return Tiling(rows, _holding(k_len, least, 128), rows // 16, 1, registers, once=True)


def choose_short_backward(problem: Problem, bias_grad: bool) -> Tiling | None:
    """None if the call needs the two kernels."""
    query, key, bias, width = problem.query, problem.key, problem.bias, padded_width(problem)
    if not _one_block_of_keys(problem) or (bias_grad and bias is not None and bias.shape[2] == 1):
        return None
    keys, hopper = _holding(key.shape[2], _least_side(problem), regimes.SHORT), on_hopper(query.get_device())
    warps, narrow = min(keys // 16 * width // 64, 8), width * query.itemsize == 128
    largest_square = (128 if hopper and bias is None else 64) if narrow else 32
    if query.shape[2] <= keys <= largest_square and query.shape[1] == key.shape[1]:
        return Tiling(keys, keys, warps, 1, 168 if hopper and keys == 64 else 255, once=True)
    return Tiling(min(keys, 32), keys, warps, 1 if query.itemsize > 2 else 3 if narrow and hopper else 2)


def choose_decode(problem: Problem) -> Tiling:
    query, width = problem.query, padded_width(problem)
    lines, row_bytes = query.shape[1] // problem.key.shape[1] * query.shape[2], width * query.itemsize
    rows = _holding(lines, 16, 64 if width <= 128 and query.itemsize == 2 else 16)
    keys = min(2**14 // row_bytes, 64 if rows == 16 else 32)
    return Tiling(rows, keys, 4, 3 if on_hopper(query.get_device()) else 2)


def choose_8bit(problem: Problem) -> Tiling:
    # At the widest, Ada has no shared memory to prefetch into beside the 16-bit queries.
    return Tiling(
        64, 128, 4, 2 if padded_width(problem) < 256 or on_hopper(problem.query.get_device()) else 1
    )
