"""The policy behind `auto`: the fastest exact provider for a call, steering round SDPA's known faults."""

from collections.abc import Callable, Sequence

import torch

from attention_dispatch.backends import native
from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.request import Request
from attention_dispatch.tracing import constant

FEATURES = native.FEATURES | {"softcap", "sinks", "score_mod", "lse"}
DTYPES = native.DTYPES

# The providers that `shortcut` may name, each as a function with SDPA's signature.
DIRECT: dict[str, Callable[..., torch.Tensor]] = {"native": native.sdpa}

# Past this many scores a head, a structured mask is not made dense.
DENSE_MASK_SCORES = 2**26


def shortcut(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> str | None:
    """A provider of `DIRECT` that is right and best for these arguments, or None to ask `candidates`.

    It runs before a request is built, on unchecked tensors of any shape, and has about a microsecond.
    """
    if scale is not None and scale <= 0:
        return None
    if not query.is_cuda:
        return "native"
    if attn_mask is None and not query.is_nested and _aligned(query, key, value):
        return "native"
    return None


def candidates(request: Request) -> Sequence[str]:
    """Provider names, best first. The dispatcher takes the first that accepts, and else `native_math`."""
    # torch's fused kernels scale after masking and after taking the row's top, which needs a positive scale.
    if request.scale <= 0:
        return ("native_math",)
    structured = request.structure is not None or request.band not in (OPEN, CAUSAL)
    masked = structured or request.keep is not None or request.bias is not None
    made_dense = structured or (masked and request.band == CAUSAL)
    too_large = made_dense and request.q_len * request.k_len > DENSE_MASK_SCORES
    if not request.query.is_cuda:
        return ("native_math",) if too_large else ("native", "native_flash")
    if masked:
        # With a mask SDPA may pick cuDNN, which crashes on some broadcasts, lets large hidden keys through,
        # leaves empty rows non-zero and can return a NaN gradient.
        return ("triton",) if too_large else ("triton", "native_efficient")
    if _aligned(*request.qkv):
        return ("native", "triton", "native_flash", "native_efficient")
    return ("triton", "native_flash", "native_efficient")


@constant
def sdpa_is_restricted() -> bool:
    """Whether `sdpa_kernel` has switched a backend off. The user then wants SDPA's own choice."""
    flags = torch._C
    return not (
        flags._get_flash_sdp_enabled()
        and flags._get_mem_efficient_sdp_enabled()
        and flags._get_math_sdp_enabled()
        and flags._get_cudnn_sdp_enabled()
    )


def _aligned(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """SDPA's CUDA kernels assume, and don't check, that rows start on multiples of 16 bytes."""
    if query.dim() < 2 or key.dim() < 2 or value.dim() < 2:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True  # A trace can't see offsets. Inductor copies inputs that are not aligned.
    starts = query.storage_offset() | key.storage_offset() | value.storage_offset()
    return (starts | query.stride(-2) | key.stride(-2) | value.stride(-2)) % 8 == 0
