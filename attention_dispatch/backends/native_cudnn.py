"""cuDNN's fused attention, through torch. It builds a plan for each new shape, which takes about 50 ms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.backends import native, native_fused
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.backends.native_fused import Inputs
from attention_dispatch.request import Request, Result
from attention_dispatch.tracing import constant

# cuDNN rounds dropout_p to sixteenths, and its draws are correlated: counts of them spread twice as far.
FEATURES = native_fused.FEATURES - {"bias_grad", "dropout"}
DTYPES = HALF
version = native.version


def decline(request: Request, options: None) -> str | None:
    if reason := native_fused.wrong_gpu(request, (8, 0), "an Ampere or newer NVIDIA GPU"):
        return reason
    if reason := native_fused.objection(request, FEATURES, DTYPES):
        return reason
    if _cudnn_version() < 90000:
        return "this torch has no cuDNN 9; use provider 'native_flash'"
    wide = request.capability == (9, 0) and request.head_dim == request.value_dim
    limit = 256 if wide and _cudnn_version() >= 91000 else 128
    if request.head_dim > limit or request.value_dim > limit:
        return f"the head size is over {limit}; use provider 'auto'"
    if request.k_len == 1:
        return "cuDNN does not take a single key; use provider 'auto'"
    if request.needs_grad and torch.are_deterministic_algorithms_enabled():
        return "its backward pass is not deterministic; use provider 'native_flash'"
    return None


def run(request: Request, options: None) -> Result:
    return native_fused.run(request, _attend)


def _attend(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    query, key, value, bias, causal, scale, dropout_p, want_lse = inputs
    empty = None
    if bias is None and not causal and native.risks_nan_gradient(query, key.shape[2]):
        bias = query.new_zeros(1, 1, 1, key.shape[2])  # Only a bias can hide the keys that fill the tile.
    if bias is not None:
        # cuDNN leaves an empty row non-zero, so the row sees every key and its result is dropped.
        # The floor keeps the dtype's minimum from overflowing inside the kernel.
        empty = native_fused.empty_rows(bias)
        floor = max(torch.finfo(query.dtype).min, -(2.0**100))
        bias = torch.where(bias == -torch.inf, bias, bias.clamp_min(floor)).masked_fill(empty, 0)
        if want_lse and (padding := -key.shape[2] % native.CUDNN_TILE_KEYS):
            # Or the backward pass lets the unfilled end of the last tile make dQ NaN.
            bias = F.pad(bias.expand(-1, -1, -1, key.shape[2]), (0, padding), value=-torch.inf)
            key, value = (F.pad(x, (0, 0, 0, padding)) for x in (key, value))
        bias = native_fused.aligned_bias(bias, query, key.shape[2])
    # Through `torch.ops`: the plain function returns its sizes as tensors, which Dynamo can't trace.
    results = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, key, value, bias, want_lse, dropout_p, causal, scale=scale
    )
    out = results[0] if empty is None else torch.where(empty, 0, results[0])
    return out, results[1].reshape(query.shape[:3]) if want_lse else None


@constant
def _cudnn_version() -> int:
    return torch.backends.cudnn.version() or 0
