"""For `explain`: raises where torch would refuse a call that it is given. Calls leave that to torch."""

import torch
from torch import Tensor

from attention_dispatch.auto.sdpa_layout import kernel_of
from attention_dispatch.backends import native
from attention_dispatch.compat import torch_names
from attention_dispatch.compat.tracing import in_torch_func, is_jit_tracing
from attention_dispatch.dispatch.normalise import autocast_dtype, autocast_to, normalise
from attention_dispatch.dispatch.plan import Plan
from attention_dispatch.dispatch.selection import sdpa_only_kind
from attention_dispatch.errors import InvalidArguments, InvalidDtype, InvalidType
from attention_dispatch.request import Arguments


def rehearse(plan: Plan, arguments: Arguments) -> None:
    """Only the last resorts need this. Any other provider has declined what it can't run."""
    provider = plan.selection.step.name
    if provider not in ("native", "native_math") or is_jit_tracing():
        return
    for name, given in zip(("query", "key", "value"), arguments, strict=False):
        if not isinstance(given, Tensor):
            raise InvalidType(f"{name} is a {type(given).__name__}; pass a tensor")
    if sdpa_only_kind(arguments) is not None:
        return
    request, _ = normalise(arguments)
    if request.is_empty:
        return
    if request.dtype not in native.DTYPES:
        raise InvalidDtype(f"torch has no attention in {request.dtype}; cast the inputs to bfloat16")
    if provider != "native" or torch.compiler.is_compiling() or in_torch_func():  # Those can't ask torch.
        return
    if not torch_names.math_enabled() and kernel_of(request) is None:
        raise InvalidArguments("none of torch's kernels that are switched on takes it; widen sdpa_kernel")
    if plan.as_given:
        with torch_names.without_dispatch_modes():
            _check_as_sdpa_does(arguments)


def _check_as_sdpa_does(arguments: Arguments) -> None:
    """Where SDPA is stricter than a request."""
    *tensors, dropout_p, is_causal, scale, enable_gqa = arguments[:8]
    if (cast_to := autocast_dtype(arguments.query)) is not None:
        tensors = [x if x is None else autocast_to(x, cast_to) for x in tensors]
    torch_names.fused_sdp_choice(*tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    query, _, _, mask = tensors
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        raise InvalidArguments(f"attn_mask is {mask.dtype}; pass bool, float32 or query's {query.dtype}")
    if torch_names.math_enabled():
        # Releases differ in how batch and heads may broadcast. One number for each head lets SDPA say.
        stand_ins = [x if x is None else torch.zeros(*x.shape[:-2], 1, 1, device="cpu") for x in tensors]
        torch_names.sdpa(*stand_ins, enable_gqa=enable_gqa)
