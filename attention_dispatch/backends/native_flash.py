"""torch's flash kernels: its build of FlashAttention 2 on CUDA, and its own on the CPU."""

import torch
from torch import Tensor

from attention_dispatch.backends import native
from attention_dispatch.backends.lowering import fused
from attention_dispatch.backends.lowering.fused import Inputs
from attention_dispatch.backends.lowering.tensors import HALF, MAX_GRID, align_gradient, aligned
from attention_dispatch.compat.torch_names import eager_flash_on_cuda, flash_on_cpu, flash_on_cuda
from attention_dispatch.masks.band import Band
from attention_dispatch.request import Prepared, Request, Result, is_transformed

_CPU_FEATURES = fused.FEATURES - {"dropout", "bias_grad"}
_CUDA_FEATURES = fused.FEATURES - {"structure", "keep", "bias", "bias_grad"}
FEATURES = _CPU_FEATURES | _CUDA_FEATURES
DTYPES = native.DTYPES
PLANNED = True
version = native.version

_SMALL_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))


def decline(request: Request, options: None) -> str | None:
    if (flash_on_cpu if request.query.is_cpu else flash_on_cuda) is None:
        return fused.GONE
    if request.query.is_cpu:
        return fused.decline(request, _CPU_FEATURES, DTYPES)
    wrong_gpu = fused.wrong_gpu(request, (8, 0), "the CPU, or an Ampere or newer GPU")
    if reason := wrong_gpu or fused.decline(request, _CUDA_FEATURES, HALF):
        return reason
    limit = 192 if request.capability in _SMALL_SHARED_MEMORY and request.needs_grad else 256
    if request.head_dim > limit or request.value_dim > limit:
        return f"the head size is over {limit}; use provider 'native_efficient'"
    if not request.band.is_plain and not _is_bottom_right(request):
        return "on CUDA its only mask is a causal one; use provider 'auto'"
    return None


def plan(request: Request, options: None) -> Prepared | None:
    """For calls that the CUDA kernel takes as they are. Decoding has no host time to spare."""
    plain = request.band.is_open or (request.band.is_causal and request.q_len == request.k_len)
    if not (request.query.is_cuda and plain and request.scale > 0 and request.batch <= MAX_GRID):
        return None
    needs_padding = request.head_dim != request.value_dim or request.head_dim % 8
    if needs_padding or request.return_lse or request.sinks is not None:
        return None
    if is_transformed(request) or any(aligned(x) is not x for x in request.qkv):
        return None
    dropout_p, causal, scale = request.dropout_p, request.band.is_causal, request.scale

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: None) -> tuple[Tensor, None]:
        out = eager_flash_on_cuda(query, key, value, dropout_p, causal, scale=scale)[0]
        align_gradient(out)
        return out, None

    return Prepared(attend)


def run(request: Request, options: None) -> Result:
    if request.query.is_cpu:
        return fused.run(request, _on_cpu, one_head_size=True)
    kernel = _top_left if request.band.is_causal else _bottom_right
    return fused.run(request, kernel, causal=not request.band.is_open, one_head_size=True)


def _is_bottom_right(request: Request) -> bool:
    return request.q_len <= request.k_len and request.band == Band(None, request.k_len - request.q_len)


def _on_cpu(inputs: Inputs) -> tuple[Tensor, Tensor]:
    query, key, value, bias, causal, scale, _, _ = inputs
    if bias is not None:
        bias = bias.expand(-1, -1, query.shape[2], key.shape[2])
    return flash_on_cpu(query, key, value, 0.0, causal, attn_mask=bias, scale=scale)


def _bottom_right(inputs: Inputs) -> tuple[Tensor, Tensor]:
    query, key, value, _, causal, scale, dropout_p, _ = inputs
    results = flash_on_cuda(query, key, value, dropout_p, causal, scale=scale)
    return results[0], results[1]


def _top_left(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The kernel aligns a causal mask bottom-right, which is the same only on a square."""
    query, key, value = inputs.query, inputs.key, inputs.value
    q_len, k_len = query.shape[2], key.shape[2]
    if q_len == k_len:
        return _bottom_right(inputs)
    if q_len < k_len:
        return _bottom_right(Inputs(query, key[:, :, :q_len], value[:, :, :q_len], *inputs[3:]))
    square = _bottom_right(Inputs(query[:, :, :k_len], *inputs[1:]))
    below = _bottom_right(Inputs(query[:, :, k_len:], key, value, None, False, *inputs[5:]))
    return torch.cat([square[0], below[0]], 2), torch.cat([square[1], below[1]], 2)
