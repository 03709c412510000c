"""torch's SDPA with its own choice of kernel, faults included."""

import torch

from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.masks.dense import visible
from attention_dispatch.request import Request, Result

FEATURES = frozenset({"causal", "band", "structure", "keep", "bias", "bias_grad", "dropout", "gqa", "grad"})
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# Not F's attribute, which is the dispatcher once installed.
sdpa = torch._C._nn.scaled_dot_product_attention

CUDNN_TILE_KEYS = 128


def version() -> str:
    return torch.__version__


def decline(request: Request, options: None) -> str | None:
    if extra := request.features - FEATURES:
        return f"SDPA has no {', '.join(sorted(extra))}; use provider 'auto'"
    return None


def known_fault(request: Request) -> str | None:
    """Why SDPA may get this request wrong, so that no timing should send `auto` here."""
    if request.scale <= 0:
        return "SDPA's fused kernels need a positive scale"
    if not request.query.is_cuda:
        return None
    tensors = request.keep is not None or request.bias is not None
    if tensors or request.structure is not None or request.band not in (OPEN, CAUSAL):
        return "with a mask, SDPA may pick cuDNN and give wrong results"
    if request.query.itemsize == 2 and risks_nan_gradient(request.query, request.k_len):
        return "SDPA may pick cuDNN, whose gradient can be NaN at this length"
    if not torch.compiler.is_dynamo_compiling():  # Inductor copies inputs that are not aligned.
        for x in request.qkv:
            if (x.storage_offset() | x.stride(2)) % 8:
                return "SDPA's CUDA kernels need rows that start on multiples of 16 bytes"
    return None


def risks_nan_gradient(query: torch.Tensor, k_len: int) -> bool:
    """cuDNN gives a NaN dQ if a row's scores are all very low and the last tile of keys is not full."""
    return query.requires_grad and torch.is_grad_enabled() and k_len % CUDNN_TILE_KEYS != 0


def run(request: Request, options: None) -> Result:
    mask, is_causal = sdpa_mask(request)
    grouped = False
    if request.heads != request.kv_heads:  # Only a branch turns a traced comparison into a real bool.
        grouped = True
    return Result(
        sdpa(*request.qkv, mask, request.dropout_p, is_causal, scale=request.scale, enable_gqa=grouped)
    )


def sdpa_mask(request: Request) -> tuple[torch.Tensor | None, bool]:
    """SDPA's `attn_mask` and `is_causal` for this request. It takes only one of the two."""
    band, structure, keep, bias = request.band, request.structure, request.keep, request.bias
    if structure is None and keep is None and bias is None and band in (OPEN, CAUSAL):
        return None, band == CAUSAL
    if structure is not None or band != OPEN:
        sizes = (request.batch, request.heads, request.q_len, request.k_len)
        keep = visible(band, structure, keep, *sizes, request.device)
    if bias is None:
        return keep, False
    if bias.dtype != torch.float32 or request.dtype == torch.float64:
        bias = bias.to(request.dtype)
    return (bias if keep is None else torch.where(keep, bias, -torch.inf)), False
