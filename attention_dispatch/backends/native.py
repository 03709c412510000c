"""torch's SDPA with its own choice of kernel, faults included."""

import torch

from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.masks.dense import visible
from attention_dispatch.request import Request, Result

FEATURES = frozenset({"causal", "band", "structure", "keep", "bias", "bias_grad", "dropout", "gqa", "grad"})
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

# Not F's attribute, which is the dispatcher once installed.
sdpa = torch._C._nn.scaled_dot_product_attention


def version() -> str:
    return torch.__version__


def decline(request: Request, options: None) -> str | None:
    if extra := request.features - FEATURES:
        return f"SDPA has no {', '.join(sorted(extra))}; use provider 'auto'"
    return None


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
