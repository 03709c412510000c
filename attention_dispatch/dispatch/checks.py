"""The costly checks that `checks=True` adds. They wait for the device."""

import torch

from attention_dispatch.compat.tracing import in_torch_func, is_jit_tracing
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.request import Request, is_transformed


def holds_values(tensor: torch.Tensor) -> bool:
    """False while tracing or capturing, when tensors have no values, or only an example's."""
    if torch.compiler.is_compiling() or tensor.is_meta or in_torch_func() or is_jit_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def can_read_values(request: Request) -> bool:
    return holds_values(request.query) and not is_transformed(request)


def check_inputs(request: Request) -> None:
    for name, tensor in zip(("query", "key", "value"), request.qkv, strict=True):
        _require(tensor.isfinite(), f"{name} holds NaN or infinity", "look at the layer that made it")
    for name, logits in (("attn_mask", request.bias), ("sinks", request.sinks)):
        if logits is not None:
            _require(logits < torch.inf, f"{name} holds NaN or +inf", "only -inf has a meaning there")


def check_output(out: torch.Tensor, provider: str) -> None:
    fault = f"provider {provider!r} turned finite inputs into NaN or infinity"
    _require(out.isfinite(), fault, "try a wider dtype, or provider 'native_math'")


def _require(good: torch.Tensor, fault: str, fix: str) -> None:
    if not good.all():
        first = tuple(int(index) for index in torch.unravel_index(good.byte().argmin(), good.shape))
        raise InvalidArguments(f"{fault}, first at index {first}; {fix}")
