"""Our 8-bit kernels: lossy and faster, with the masks of `triton` and a 16-bit backward that agrees."""

import torch

from attention_dispatch.backends.lowering import fp8_options, own_kernels
from attention_dispatch.request import DEFERRED, Prepared, Request, Result

FEATURES = own_kernels.FEATURES
DTYPES = (torch.float16, torch.bfloat16)
INSTALL = own_kernels.INSTALL
LOSSY = True
PLANNED = True
BUNDLED = True
Options = fp8_options.Options
version = own_kernels.version


def decline(request: Request, options: Options) -> str | None:
    if request.query.shape[2] < options.min_seq:
        return DEFERRED
    if request.has_alibi:
        return "the 8-bit kernels have no ALiBi; use provider 'triton'"
    return own_kernels.decline(request, (8, 9), "Ada, Hopper", DTYPES, "fp8_emulated")


def plan(request: Request, options: Options) -> Prepared | None:
    import attention_dispatch.kernels.ops as ops  # Late: the package works without triton.

    return ops.plan(request, options.qk, options.repair_tau)


def run(request: Request, options: Options) -> Result:
    import attention_dispatch.kernels.ops as ops

    return ops.attend(request, options.qk, options.repair_tau)
