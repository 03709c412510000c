"""torch's SDPA with its own choice of kernel, faults included."""

import torch

from attention_dispatch.backends.lowering.features import in_words
from attention_dispatch.backends.lowering.sdpa import SDPA_FEATURES, sdpa_mask
from attention_dispatch.backends.lowering.sequences import features_for_sdpa, lowered
from attention_dispatch.compat.torch_names import sdpa as sdpa
from attention_dispatch.request import Request, Result

FEATURES = SDPA_FEATURES
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLANNED = True
TRANSFORMABLE = True
PLANS_EACH_SHAPE = True
LINEAR = "attention_dispatch.linear.native"


def version() -> str:
    return torch.__version__


def decline(request: Request, options: None) -> str | None:
    if extra := features_for_sdpa(request) - FEATURES:
        return f"SDPA has no {in_words(extra)}; use provider 'auto'"
    return None


def run(request: Request, options: None) -> Result:
    request = lowered(request)
    mask, is_causal = sdpa_mask(request)
    grouped = False
    if request.heads != request.kv_heads:  # Only a branch turns a traced comparison into a real bool.
        grouped = True
    out = sdpa(*request.qkv, mask, request.dropout_p, is_causal, scale=request.scale, enable_gqa=grouped)
    return Result(out)
