"""Which of torch's known faults SDPA may meet on a call, whichever kernel it picks."""

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.faults import (
    CUDNN_GENERATIONS,
    CUDNN_WIDEST,
    FAULTS,
    first_of,
    is_masked,
)
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.compat.torch_names import (
    cudnn_enabled,
    efficient_enabled,
    flash_enabled,
    math_enabled,
)
from attention_dispatch.compat.tracing import constant
from attention_dispatch.request import Request

_SWITCHES = {
    "cudnn": cudnn_enabled,
    "flash": flash_enabled,
    "efficient": efficient_enabled,
    "math": math_enabled,
}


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
        _switch("efficient"),
        _switch("math"),
    )
    if not request.query.is_cuda:
        return ["flash"] if flash else []
    half, generation = request.dtype in HALF, request.capability[0]
    if generation == 0:  # AMD's kernels are others.
        return ["flash"] if flash or efficient else []
    flash = flash and half and generation >= 8 and not is_masked(request)
    # Flash goes before the efficient kernel. These are the calls that it takes on every GPU.
    takes_flash = flash and request.head_dim == request.value_dim <= 192 and request.band.is_open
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
    return _SWITCHES[kernel]()


@constant
def sdpa_is_restricted() -> bool:
    """Whether `sdpa_kernel` has switched a backend off. The user then wants SDPA's own choice."""
    return not (flash_enabled() and efficient_enabled() and math_enabled() and cudnn_enabled())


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
