"""The calls on which torch's own kernels are known to be wrong. `auto` never gives them one.

Each fault was seen on torch 2.11. It has a `fixed_in` only where a later release's source shows the fix.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attention_dispatch.backends.lowering.tensors import past_32_bits
from attention_dispatch.compat.tracing import starts_aligned
from attention_dispatch.request import Request

CUDNN_TILE_KEYS = 128
CUDNN_WIDEST = 256
CUDNN_GENERATIONS = (9, 10)  # Where SDPA tries cuDNN first.
_TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


class Fault(NamedTuple):
    """`kernels` are among cudnn, flash (the CPU's too) and efficient."""

    kernels: tuple[str, ...]
    effect: str
    applies: Callable[[Request], bool]
    fixed_in: tuple[int, int] | None = None


def is_masked(request: Request) -> bool:
    """Whether SDPA would get a mask tensor."""
    tensors = request.keep is not None or request.bias is not None
    return tensors or request.structure is not None or not request.band.is_plain


def trains(request: Request) -> bool:
    # A reentrant checkpoint first runs without gradients, and its recompute must drop the same weights.
    return request.needs_grad or request.dropout_p > 0


def _misaligned(request: Request) -> bool:
    if request.query.is_cpu:
        return False
    for x in request.qkv:
        batch, head, row, _ = x.stride()
        if not starts_aligned(x, 16 // x.element_size()) or batch % 8 or head % 8 or row % 8:
            return True
    return request.bias is not None and not starts_aligned(request.bias, 16 // request.bias.element_size())


def _shares_keys(request: Request) -> bool:
    expanded = request.key.stride(1) == 0 and request.value.stride(1) == 0
    return expanded and (request.band.is_causal or request.dropout_p > 0)


def _huge_mask(request: Request) -> bool:
    # Rows are padded to 16 elements. A bias that is a slice may have longer ones.
    sliced = 0 if request.bias is None else request.bias.stride(2)
    return is_masked(request) and request.q_len * max(request.k_len + 15, sliced) >= 2**32


_FUSED = "cudnn", "flash", "efficient"

SCALE = Fault(
    _FUSED, "takes a row's top before it scales, which needs a positive scale", lambda r: r.scale <= 0
)
ALIGNMENT = Fault(_FUSED, "misreads rows that don't start on multiples of 16 bytes", _misaligned)
MASK = Fault(
    ("cudnn",),
    "crashes on some broadcast masks, lets large hidden keys through and leaves empty rows non-zero",
    is_masked,
)
SINGLE_QUERY = Fault(
    ("cudnn",),
    "gives NaN in dK and dV for a single query whose scores are all very low",
    lambda r: r.needs_grad and r.q_len == 1,
)
RAGGED_KEYS = Fault(
    ("cudnn",),
    "gives NaN in dQ if a row's scores are all very low and 128 does not divide the keys",
    lambda r: r.needs_grad and r.k_len % CUDNN_TILE_KEYS != 0,
)
GRADIENT_LAYOUT = Fault(
    ("cudnn",), "reads the output's gradient with the strides of the first one of its shape", trains
)
SHARED_KEYS = Fault(
    ("efficient",),
    "loses the causal mask and dropout's offsets in a block of one row, on keys expanded over the heads",
    _shares_keys,
)
INPUT_OFFSETS = Fault(
    ("efficient",), "reaches into its inputs with 32-bit offsets", lambda r: past_32_bits(r.qkv) is not None
)
MASK_OFFSETS = Fault(("efficient",), "reaches into a mask with 32-bit offsets", _huge_mask, fixed_in=(2, 13))
DROPOUT_OFFSETS = Fault(
    ("efficient",),
    "drops other weights in its backward than in its forward, past 2**32 scores",
    lambda r: r.dropout_p > 0 and r.batch * r.heads * r.q_len * r.k_len >= 2**32,
    fixed_in=(2, 14),
)

# GRADIENT_LAYOUT covers the two after it. They are here for `native_cudnn`, which works round it.
FAULTS = (
    *(SCALE, ALIGNMENT, MASK, GRADIENT_LAYOUT, SINGLE_QUERY, RAGGED_KEYS),
    *(SHARED_KEYS, INPUT_OFFSETS, MASK_OFFSETS, DROPOUT_OFFSETS),
)


def first_of(faults: tuple[Fault, ...], request: Request) -> str | None:
    """The effect of the first of these that this torch has on this call."""
    for fault in faults:
        if (fault.fixed_in is None or fault.fixed_in > _TORCH) and fault.applies(request):
            return fault.effect
    return None
