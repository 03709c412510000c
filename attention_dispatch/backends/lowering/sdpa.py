"""What SDPA can express, and a request's masks in its terms."""

import torch

from attention_dispatch.masks.dense import visible
from attention_dispatch.request import Request

SDPA_FEATURES = frozenset(
    {"causal", "band", "structure", "keep", "bias", "bias_grad", "dropout", "gqa", "grad"}
)


def sdpa_mask(request: Request) -> tuple[torch.Tensor | None, bool]:
    """SDPA's `attn_mask` and `is_causal` for this request. It takes only one of the two."""
    band, structure, keep, bias = request.band, request.structure, request.keep, request.bias
    if structure is None and keep is None and bias is None and band.is_plain:
        return None, band.is_causal
    if structure is not None or not band.is_open:
        sizes = (request.batch, request.heads, request.q_len, request.k_len)
        keep = visible(band, structure, keep, *sizes, request.device)
    if bias is None:
        return keep, False
    if bias.dtype != torch.float32 or request.dtype == torch.float64:
        bias = bias.to(request.dtype)
    return (bias if keep is None else torch.where(keep, bias, -torch.inf)), False
