"""The policy behind `auto`: the fastest exact provider for a call, steering round SDPA's known faults."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.auto.faults import are_harmless
from attention_dispatch.backends import native, native_cudnn
from attention_dispatch.backends.lowering import faults
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.compat.tracing import in_torch_func, is_dynamic, is_exporting, is_jit_tracing
from attention_dispatch.request import Request, capability_of

FEATURES = native.FEATURES | {"softcap", "sinks", "score_mod", "lse"}
DTYPES = native.DTYPES

# A function with SDPA's signature, which serves a call as `native`.
Direct = Callable[..., Tensor]

# Past this many scores a head, a structured mask is not made dense.
DENSE_MASK_SCORES = 2**26

# From these sizes on, our unmasked kernels beat cuDNN on an H100. Work is query elements times keys.
LONG_ROWS, LONG_WORK = 2048, 2**34
# cuDNN takes 50 ms to plan each new shape. It gets this many for each count and size of heads.
MOST_PLANS = 8
_planned: dict[tuple[int, int], set[tuple[torch.Size, torch.Size]]] = defaultdict(set)
# With a backward they beat it from this work on. Below it host time sets the pace, and they take more.
TRAINING_WORK = 2**33


def shortcut(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Direct | None:
    """SDPA, if it is right and best for these arguments, or None to ask `candidates`.

    It runs before a request is built, on unchecked tensors of any shape, and has about a microsecond.
    """
    if is_jit_tracing():  # A trace, and an ONNX file, hold SDPA as they did.
        return native.sdpa
    if scale is not None and scale <= 0:
        return None
    if not query.is_cuda:
        return native.sdpa
    if attn_mask is not None or query.is_nested or key.is_nested or value.is_nested:
        return None
    traced = torch.compiler.is_compiling() or in_torch_func()
    if traced or not are_harmless(query, key, value, dropout_p):
        # SDPA runs other ranks on its math kernel.
        return None if query.dim() == key.dim() == value.dim() == 4 else native.sdpa
    wants_grad = query.requires_grad or key.requires_grad or value.requires_grad
    trains = dropout_p > 0 or (wants_grad and torch.is_grad_enabled())
    ahead = _ahead_of_sdpa(query, key, value, trains)
    if not ahead:
        return native.sdpa
    return native_cudnn.sdpa_with_pinned_gradient if ahead[0] == "native_cudnn" else None


def candidates(request: Request) -> Sequence[str]:
    """Provider names, best first. The first that accepts with no known fault runs, or `native_math`."""
    if request.scale <= 0:
        return ("native_math",)
    structured = request.structure is not None or not request.band.is_plain
    masked = faults.is_masked(request)
    made_dense = structured or (masked and request.band.is_causal)
    too_large = made_dense and request.q_len * request.k_len > DENSE_MASK_SCORES
    if request.capability == (0, 0):  # The CPU, or any other device that is not NVIDIA's.
        return ("native_math",) if too_large else ("native", "native_flash")
    if too_large:
        return ("triton",)
    if is_exporting():  # A program of torch's own operators loads anywhere.
        return "native", "triton"
    if masked:
        return "triton", "native_efficient"
    ahead = _ahead_of_sdpa(*request.qkv, faults.trains(request))
    return (*ahead, "native", "triton", "native_flash", "native_efficient")


def _ahead_of_sdpa(query: Tensor, key: Tensor, value: Tensor, trains: bool) -> tuple[str, ...]:
    """Providers that are faster or safer than SDPA on this 4-D CUDA call, whose only mask is `is_causal`."""
    shapes = q_shape, k_shape = query.shape, key.shape
    _, heads, q_len, head_dim = q_shape
    k_len = k_shape[2]
    compiling = torch.compiler.is_compiling()
    if not (compiling or trains) and shapes in _planned[heads, head_dim]:
        return ()

    capability = capability_of(query.get_device())
    if (
        capability[0] not in faults.CUDNN_GENERATIONS
        or not (query.dtype in HALF or torch.is_autocast_enabled("cuda"))  # The shortcut is before the cast.
        or head_dim > faults.CUDNN_WIDEST
    ):
        return ()
    tuned = capability == (9, 0) and head_dim <= 128 and value.shape[3] <= 128
    instead = ("triton", "native_flash") if tuned else ("native_flash",)
    # A comparison of a dynamic length would tie the graph to a range of lengths.
    if compiling and (is_dynamic(q_len) or is_dynamic(k_len)):
        return instead
    work = query.numel() * k_len
    if tuned and work >= LONG_WORK and min(q_len, k_len) >= LONG_ROWS:
        return "triton", "flash_3", "flash_4"
    if trains and (
        q_len == 1 or k_len % faults.CUDNN_TILE_KEYS or (tuned and (compiling or work >= TRAINING_WORK))
    ):
        return instead
    if not (compiling or _may_plan(_planned[heads, head_dim], shapes)):
        return instead
    return ("native_cudnn", *instead) if trains else ()  # That provider works round `faults.GRADIENT_LAYOUT`.


def _may_plan(planned: set[Any], shapes: tuple[torch.Size, torch.Size]) -> bool:
    """A shape keeps its first answer, so that a checkpoint's recompute runs where its forward did."""
    if len(planned) < MOST_PLANS:
        planned.add(shapes)
    return shapes in planned
