"""What `triton` and `fp8` share: when our kernels can take a call, and their late import."""

import os

import torch

from attention_dispatch.backends.lowering.features import wrong_dtype
from attention_dispatch.backends.lowering.sdpa import SDPA_FEATURES
from attention_dispatch.compat.tracing import is_jit_tracing
from attention_dispatch.request import Request

FEATURES = SDPA_FEATURES | {"softcap", "sinks", "lse"}
MAX_DIM = 256  # Twice that in 16 bits, on the exact kernels.
INSTALL = "pip install triton"

# Triton's interpreter runs the portable kernels on CPU tensors.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def version() -> str:
    import triton

    import attention_dispatch.kernels.ops  # noqa: F401

    return triton.__version__


def decline(
    request: Request,
    least: tuple[int, int],
    gpus: str,
    dtypes: tuple[torch.dtype, ...],
    instead: str,
    widest: int = MAX_DIM,
) -> str | None:
    query = request.query
    if request.capability < least and not (INTERPRETED and query.is_cpu):
        where = "an older or non-NVIDIA GPU" if query.is_cuda else query.device.type
        return f"query is on {where}; use an NVIDIA {gpus} or newer GPU, or provider {instead!r}"
    if query.dtype not in dtypes:
        return wrong_dtype(query.dtype, dtypes)
    if query.shape[3] > widest or request.value.shape[3] > widest:
        sizes = f"query has head size {query.shape[3]}, value {request.value.shape[3]}"
        return f"{sizes}; use sizes up to {widest}, or provider 'auto'"
    # The one feature that `FEATURES` lacks. Building the request's set would cost 2 µs on every call.
    if request.score_mod is not None and not request.has_alibi:
        return "can't honour score_mod; pass its effect as a float attn_mask, or use provider 'flex'"
    if is_jit_tracing():
        return "torch.jit.trace can't record its kernels; use torch.export, or provider 'auto'"
    return None
