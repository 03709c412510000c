"""The calls on which torch's own kernels are known to be wrong. `auto` never gives them one.

Each fault was seen on torch 2.11. It has a `fixed_in` only where a later release's source shows the fix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.tensors import HALF, past_32_bits
from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.request import Request
from attention_dispatch.tracing import constant, starts_aligned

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
    return tensors or request.structure is not None or request.band not in (OPEN, CAUSAL)


def trains(request: Request) -> bool:
    # A reentrant checkpoint first runs without gradients, and its recompute must drop the same weights.
    return request.needs_grad or request.dropout_p > 0


def _misaligned(request: Request) -> bool:
    if request.query.is_cpu:
        return False
    for x in request.qkv:
        if not starts_aligned(x, 8) or x.stride(0) % 8 or x.stride(1) % 8 or x.stride(2) % 8:
            return True
    return request.bias is not None and not starts_aligned(request.bias, 8)


def _shares_keys(request: Request) -> bool:
    expanded = request.key.stride(1) == 0 and request.value.stride(1) == 0
    return expanded and (request.band == CAUSAL or request.dropout_p > 0)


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
MASK_OFFSETS = Fault(
    ("efficient",),
    "reaches into a mask with 32-bit offsets",
    # Rows are padded to 16 elements. A bias that is a slice may have longer ones.
    lambda r: (
        is_masked(r) and r.q_len * max(r.k_len + 15, 0 if r.bias is None else r.bias.stride(2)) >= 2**32
    ),
    fixed_in=(2, 13),
)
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


def of_sdpa(request: Request) -> str | None:
    """Why SDPA may get this call wrong, whichever kernel it picks."""
    kernels = _possible_kernels(request)
    faults = tuple([fault for fault in FAULTS if any([kernel in fault.kernels for kernel in kernels])])
    effect = first_of(faults, request)
    return None if effect is None else f"SDPA may pick a kernel that {effect}"


def _possible_kernels(request: Request) -> list[str]:
    cudnn, flash, efficient, math = (
        _switch("cudnn"),
        _switch("flash"),
        _switch("mem_efficient"),
        _switch("math"),
    )
    if not request.query.is_cuda:
        return ["flash"] if flash else []
    half, generation = request.dtype in HALF, request.capability[0]
    if generation == 0:  # AMD's kernels are others.
        return ["flash"] if flash or efficient else []
    flash = flash and half and generation >= 8 and not is_masked(request)
    # Flash goes before the efficient kernel. These are the calls that it takes on every GPU.
    takes_flash = flash and request.head_dim == request.value_dim <= 192 and request.band == OPEN
    possible = {
        "cudnn": cudnn
        and half
        and request.head_dim <= CUDNN_WIDEST
        and (generation in CUDNN_GENERATIONS or not math),
        "flash": flash,
        "efficient": efficient and request.dtype != torch.float64 and not takes_flash,
    }
    return [kernel for kernel, may_run in possible.items() if may_run]


@constant
def _switch(kernel: str) -> bool:
    return getattr(torch._C, f"_get_{kernel}_sdp_enabled")()


@constant
def sdpa_is_restricted() -> bool:
    """Whether `sdpa_kernel` has switched a backend off. The user then wants SDPA's own choice."""
    flags: Any = torch._C
    return not (
        flags._get_flash_sdp_enabled()
        and flags._get_mem_efficient_sdp_enabled()
        and flags._get_math_sdp_enabled()
        and flags._get_cudnn_sdp_enabled()
    )


def are_harmless(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> bool:
    """Whether, with no mask and a positive scale, only cuDNN's backward could get these CUDA tensors wrong.

    It sums up `FAULTS` in about a microsecond, for unchecked eager tensors, and says no when in doubt.
    """
    q_strides, k_strides, v_strides = query.stride(), key.stride(), value.stride()
    if not len(q_strides) == len(k_strides) == len(v_strides) == 4:
        return False
    (q0, q1, q2, _), (k0, k1, k2, _), (v0, v1, v2, _) = q_strides, k_strides, v_strides
    starts = query.storage_offset() | key.storage_offset() | value.storage_offset()  # type: ignore[operator]
    if (starts | q0 | q1 | q2 | k0 | k1 | k2 | v0 | v1 | v2) & 7 or not k1:
        return False
    (batch, heads, q_len, _), k_len = query.shape, key.shape[2]
    reach = batch * (q0 | k0 | v0) + heads * (q1 | k1 | v1) + q_len * q2 + k_len * (k2 | v2)
    return reach < 2**30 and not (dropout_p and batch * heads * q_len * k_len >= 2**32)
