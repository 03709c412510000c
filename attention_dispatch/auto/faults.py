"""When `auto` keeps off torch's kernels: for a known fault, or because the user has switched one off."""

import torch

from attention_dispatch.auto.sdpa_layout import kernel_of
from attention_dispatch.backends.lowering import faults
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.compat import torch_names
from attention_dispatch.compat.tracing import constant, is_exporting, is_jit_tracing
from attention_dispatch.request import Request

_SWITCHES = {
    "cudnn": torch_names.cudnn_enabled,
    "flash": torch_names.flash_enabled,
    "efficient": torch_names.efficient_enabled,
    "math": torch_names.math_enabled,
}
_KERNELS = {"native_cudnn": "cudnn", "native_flash": "flash", "native_efficient": "efficient"}


def of_provider(name: str, request: Request) -> str | None:
    """Why `auto` passes over one of torch's providers, though it may take the call."""
    if name == "native":
        # A trace or an exported program picks its kernel where it runs.
        return None if is_exporting() or is_jit_tracing() else of_sdpa(request)
    kernel = _KERNELS.get(name)
    return None if kernel is None or is_on(kernel) else "torch's switch for its kernel is off"


def of_sdpa(request: Request) -> str | None:
    """Why SDPA may refuse this call or get it wrong, whichever kernel it picks."""
    kernels = _possible_kernels(request)
    if not is_on("math") and (not kernels or kernel_of(request) is None):
        return "none of torch's kernels that are switched on takes it"
    possible = tuple([fault for fault in faults.FAULTS if any([x in fault.kernels for x in kernels])])
    effect = faults.first_of(possible, request)
    return None if effect is None else f"SDPA may pick a kernel that {effect}"


def _possible_kernels(request: Request) -> list[str]:
    cudnn, flash, efficient, math = [is_on(kernel) for kernel in _SWITCHES]
    if not request.query.is_cuda:
        return ["flash"] if flash else []
    half, generation = request.dtype in HALF, request.capability[0]
    if generation == 0:  # AMD's kernels are others.
        return ["flash"] if flash or efficient else []
    flash = flash and half and generation >= 8 and not faults.is_masked(request)
    # Flash goes before the efficient kernel. These are the calls that it takes on every GPU.
    takes_flash = flash and request.head_dim == request.value_dim <= 192 and request.band.is_open
    tries_cudnn = generation in faults.CUDNN_GENERATIONS or not math
    possible = {
        "cudnn": cudnn and half and request.head_dim <= faults.CUDNN_WIDEST and tries_cudnn,
        "flash": flash,
        "efficient": efficient and request.dtype != torch.float64 and not takes_flash,
    }
    return [kernel for kernel, may_run in possible.items() if may_run]


@constant
def is_on(kernel: str) -> bool:
    return _SWITCHES[kernel]()


def only_math_is_on() -> bool:
    return is_on("math") and not (is_on("flash") or is_on("efficient") or is_on("cudnn"))
