"""Our 8-bit kernels: lossy and faster, with the masks of `triton` and a 16-bit backward that agrees."""

import torch

from attention_dispatch.backends.lowering import fp8_options, own_kernels
from attention_dispatch.request import Request, Result

FEATURES = own_kernels.FEATURES
DTYPES = (torch.float16, torch.bfloat16)
INSTALL = own_kernels.INSTALL
LOSSY = True
Options = fp8_options.Options
defers = fp8_options.defers
version = own_kernels.version


def decline(request: Request, options: Options) -> str | None:
    return own_kernels.objection(request, (8, 9), "Ada, Hopper", DTYPES, "fp8_emulated")


def run(request: Request, options: Options) -> Result:
    import attention_dispatch.kernels.ops as ops  # Late: the package works without triton.

    return ops.attend(request, options.qk, options.repair_tau)
