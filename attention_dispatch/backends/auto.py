"""The policy behind `auto`: the fastest exact provider for a call, steering round SDPA's known faults."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.backends import native
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.request import Request, capability_of
from attention_dispatch.tracing import constant, is_dynamic, is_exporting

FEATURES = native.FEATURES | {"softcap", "sinks", "score_mod", "lse"}
DTYPES = native.DTYPES

# The providers that `shortcut` may name, each as a function with SDPA's signature.
DIRECT: dict[str, Callable[..., Tensor]] = {"native": native.sdpa}

# Past this many scores a head, a structured mask is not made dense.
DENSE_MASK_SCORES = 2**26

# From these sizes on, our unmasked kernels beat cuDNN on an H100. Work is query elements times keys.
LONG_ROWS, LONG_WORK = 2048, 2**34
# cuDNN takes 50 ms to plan each new shape. It gets this many for each count and size of heads.
MOST_PLANS = 8
_planned: dict[tuple[int, int], set[tuple[torch.Size, torch.Size]]] = defaultdict(set)
_CUDNN_GPUS = ((9, 0), (10, 0))  # Where SDPA tries cuDNN first.


def shortcut(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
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
        return None if _ahead_of_sdpa(query, key, value, dropout_p) else "native"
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
    if request.capability == (0, 0):  # The CPU, or any other device that is not NVIDIA's.
        return ("native_math",) if too_large else ("native", "native_flash")
    if masked:
        # With a mask SDPA may pick cuDNN, which crashes on some broadcasts, lets large hidden keys through,
        # leaves empty rows non-zero and can return a NaN gradient.
        return ("triton",) if too_large else ("triton", "native_efficient")
    if _aligned(*request.qkv):
        ahead = _ahead_of_sdpa(*request.qkv, request.dropout_p)
        return (*ahead, "native", "triton", "native_flash", "native_efficient")
    return ("triton", "native_flash", "native_efficient")


def _ahead_of_sdpa(query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> tuple[str, ...]:
    """Providers that are faster or safer than SDPA on this CUDA call, whose only mask is `is_causal`."""
    shapes = q_shape, k_shape = query.shape, key.shape
    if len(q_shape) != 4:
        return ()
    _, heads, q_len, head_dim = q_shape
    k_len = k_shape[-2]
    compiling = torch.compiler.is_compiling()
    # A comparison of a dynamic length would tie the graph to a range of lengths.
    dynamic = compiling and (is_dynamic(q_len) or is_dynamic(k_len))
    # A reentrant checkpoint first runs without gradients, and its recompute must drop the same weights.
    ragged = not dynamic and k_len % native.CUDNN_TILE_KEYS != 0
    risky = ragged and (dropout_p > 0 or native.risks_nan_gradient(query, k_len))
    if not (compiling or risky) and shapes in _planned[heads, head_dim]:
        return ()

    capability = capability_of(query.get_device())
    # An exported program of torch's own operators loads anywhere.
    if capability not in _CUDNN_GPUS or query.dtype not in HALF or (compiling and is_exporting()):
        return ()
    tuned = capability == (9, 0) and head_dim <= 128 and value.shape[-1] <= 128
    if tuned and not dynamic and min(q_len, k_len) >= LONG_ROWS and query.numel() * k_len >= LONG_WORK:
        return "triton", "flash_3", "flash_4"
    if dynamic or risky or not (compiling or _may_plan(_planned[heads, head_dim], shapes)):
        return ("triton", "native_flash") if tuned else ("native_flash",)
    return ()


def _may_plan(planned: set[Any], shapes: tuple[torch.Size, torch.Size]) -> bool:
    """A shape keeps its first answer, so that a checkpoint's recompute runs where its forward did."""
    if len(planned) < MOST_PLANS:
        planned.add(shapes)
    return shapes in planned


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


def _aligned(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """SDPA's CUDA kernels assume, and don't check, that rows start on multiples of 16 bytes."""
    q_strides, k_strides, v_strides = query.stride(), key.stride(), value.stride()
    if len(q_strides) < 2 or len(k_strides) < 2 or len(v_strides) < 2:
        return False
    if torch.compiler.is_dynamo_compiling():
        return True  # A trace can't see offsets. Inductor copies inputs that are not aligned.
    starts = query.storage_offset() | key.storage_offset() | value.storage_offset()  # type: ignore[operator]
    return (starts | q_strides[-2] | k_strides[-2] | v_strides[-2]) % 8 == 0
