"""Our exact kernels: any mask, with empty tiles skipped, forward and backward."""

import torch

from attention_dispatch.backends.lowering import own_kernels
from attention_dispatch.request import Differentiate, Prepared, Request, Result

FEATURES = own_kernels.FEATURES
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
INSTALL = own_kernels.INSTALL
PLANNED = True
BUNDLED = True
version = own_kernels.version


def decline(request: Request, options: None) -> str | None:
    widest = own_kernels.MAX_DIM * (1 if request.dtype == torch.float32 else 2)
    return own_kernels.decline(request, (8, 0), "Ampere", DTYPES, "auto", widest)


def plan(request: Request, options: None) -> Prepared | None:
    import attention_dispatch.kernels.ops as ops  # Late: the package works without triton.

    return ops.plan(request)


def run(request: Request, options: None) -> Result:
    import attention_dispatch.kernels.ops as ops

    return ops.attend(request)


def plan_backward(request: Request, options: None) -> Differentiate | None:
    """The backward alone, for ring attention."""
    import attention_dispatch.kernels.ops as ops

    return ops.plan_backward(request)
