"""cuDNN's fused attention, through torch. It builds a plan for each new shape, which takes about 50 ms."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.backends import native
from attention_dispatch.backends.lowering import faults, fused
from attention_dispatch.backends.lowering.fused import Inputs
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.compat.torch_names import cudnn
from attention_dispatch.compat.tracing import constant
from attention_dispatch.request import Request, Result

# cuDNN rounds dropout_p to sixteenths, and its draws are correlated: counts of them spread twice as far.
FEATURES = fused.FEATURES - {"bias_grad", "dropout"}
DTYPES = HALF
PLANNED = True
PLANS_EACH_SHAPE = True
version = native.version
# torch keeps plans by the bytes of a call's settings. So ours are not shared with its other callers, whose
# gradients may have any layout.
_NO_DROPOUT = -0.0


def decline(request: Request, options: None) -> str | None:
    if cudnn is None:
        return fused.GONE
    wrong_gpu = fused.wrong_gpu(request, (8, 0), "an Ampere or newer NVIDIA GPU")
    if reason := wrong_gpu or fused.decline(request, FEATURES, DTYPES):
        return reason
    if _cudnn_version() < 90000:
        return "this torch has no cuDNN 9; use provider 'native_flash'"
    wide = request.capability == (9, 0) and (
        request.head_dim == request.value_dim or (request.head_dim, request.value_dim) == (192, 128)
    )
    limit = 256 if wide and _cudnn_version() >= 91000 else 128
    if request.head_dim > limit or request.value_dim > limit:
        return f"the head size is over {limit}; use provider 'auto'"
    if request.k_len == 1:
        return "cuDNN does not take a single key; use provider 'auto'"
    if effect := faults.first_of((faults.SINGLE_QUERY,), request):
        return f"cuDNN {effect}; use provider 'auto'"
    if request.needs_grad and torch.are_deterministic_algorithms_enabled():
        return "its backward pass is not deterministic; use provider 'native_flash'"
    return None


def run(request: Request, options: None) -> Result:
    return fused.run(request, _attend)


def _attend(inputs: Inputs) -> tuple[Tensor, Tensor | None]:
    query, key, value, bias, causal, scale, _, want_lse = inputs
    empty = None
    trains = query.requires_grad and torch.is_grad_enabled()
    if bias is None and not causal and trains and key.shape[2] % faults.CUDNN_TILE_KEYS:
        bias = query.new_zeros(1, 1, 1, key.shape[2])  # Only a bias can hide the keys that fill the tile.
    if bias is not None:
        # cuDNN leaves an empty row non-zero, so the row sees every key and its result is dropped.
        # The floor keeps the dtype's minimum from overflowing inside the kernel.
        empty = fused.empty_rows(bias)
        floor = max(torch.finfo(query.dtype).min, -(2.0**100))
        bias = torch.where(bias == -torch.inf, bias, bias.clamp_min(floor)).masked_fill(empty, 0)
        if want_lse and (padding := -key.shape[2] % faults.CUDNN_TILE_KEYS):
            # Or the backward pass lets the unfilled end of the last tile make dQ NaN.
            bias = F.pad(bias.expand(-1, -1, -1, key.shape[2]), (0, padding), value=-torch.inf)
            key, value = (F.pad(x, (0, 0, 0, padding)) for x in (key, value))
        bias = fused.aligned_bias(bias, query, key.shape[2])
    results = cudnn(query, key, value, bias, want_lse, _NO_DROPOUT, causal, scale=scale)
    out = _with_pinned_gradient(results[0])
    out = out if empty is None else torch.where(empty, 0, out)
    return out, results[1].reshape(query.shape[:3]) if want_lse else None


def _with_pinned_gradient(out: Tensor) -> Tensor:
    """Its gradient gets its own strides, since torch keeps one backward plan for all layouts of a shape."""
    if torch.compiler.is_compiling():
        return _PinnedGradient.apply(out) if out.requires_grad else out
    if (node := out.grad_fn) is not None:
        node.register_prehook(partial(_pin, out.stride()))
    return out


def _pin(strides: tuple[int, ...], grads: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...] | None:
    grad = grads[0]
    if grad is None or (grad.stride() == strides and grad.storage_offset() % 8 == 0):
        return None
    return grad.new_empty_strided(grad.shape, strides).copy_(grad), *grads[1:]


class _PinnedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.save_for_backward(out)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _copy_like(grad, ctx.saved_tensors[0])


@torch.library.custom_op("attention_dispatch::copy_like", mutates_args=())
def _copy_like(source: Tensor, like: Tensor) -> Tensor:
    """An op, since Inductor lays out a plain copy as it sees fit."""
    return torch.empty_like(like).copy_(source)


_copy_like.register_fake(lambda source, like: torch.empty_like(like))


@constant
def _cudnn_version() -> int:
    return torch.backends.cudnn.version() or 0
