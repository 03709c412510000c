"""torch's memory-efficient CUDA kernel: any mask, float32 too."""

import torch
from torch import Tensor

from attention_dispatch.backends import native
from attention_dispatch.backends.lowering import faults, fused
from attention_dispatch.backends.lowering.fused import Inputs
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.compat.torch_names import efficient
from attention_dispatch.compat.tracing import in_torch_func, is_exporting
from attention_dispatch.request import Request, Result

FEATURES = fused.FEATURES
DTYPES = (*HALF, torch.float32)
PLANNED = True
version = native.version
_FAULTS = faults.INPUT_OFFSETS, faults.MASK_OFFSETS, faults.DROPOUT_OFFSETS  # `run` works round the others.


def decline(request: Request, options: None) -> str | None:
    if efficient is None:
        return fused.GONE
    least = (8, 0) if request.dtype == torch.bfloat16 else (5, 0)
    wrong_gpu = fused.wrong_gpu(request, least, "an NVIDIA GPU, Ampere or newer for bfloat16")
    if reason := wrong_gpu or fused.decline(request, FEATURES, DTYPES):
        return reason
    if in_torch_func() and faults.is_masked(request) and request.k_len % 8:
        return "vmap would copy the mask to rows that its kernel can't read; use provider 'native_math'"
    # An export may not branch on sizes.
    effect = None if is_exporting() else faults.first_of(_FAULTS, request)
    return None if effect is None else f"its kernel {effect}; use provider 'triton'"


def run(request: Request, options: None) -> Result:
    return fused.run(request, _attend)


def _attend(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    query, key, value, bias, causal, scale, dropout_p, want_lse = inputs
    batch, heads, q_len, _ = query.shape
    if key.shape[1] != heads:
        key, value = (x.repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    if bias is not None:
        bias = fused.aligned_bias(bias, query, key.shape[2]).expand(batch, heads, -1, -1)
    out, lse, _, _ = efficient(query, key, value, bias, want_lse, dropout_p, causal, scale=scale)
    return out, lse[..., :q_len] if want_lse else None  # It pads the rows to a multiple of 32.
