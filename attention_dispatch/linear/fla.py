"""flash-linear-attention's kernels: chunked for training and prompts, recurrent for decoding."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.linear.request import LinearRequest, LinearResult

_MAX_KEY_DIM = 256
_RECURRENT_LENGTH = 64  # Up to one chunk, a single launch beats the chunked form's several.
# The chunked backward reads out of bounds on smaller 16-bit heads, and refuses odd ones.
_MIN_KEY_DIM, _MIN_VALUE_DIM, _DIM_STEP = 64, 32, 16
# The chunked kernels subtract running sums of log decays, which gives NaN for -inf and loses the small
# after the huge. exp(-30) is nothing in 16 bits.
_MIN_LOG_DECAY = -30.0

_Call = tuple[Callable[..., Any], dict[str, Tensor | None]]  # A kernel and its gate arguments.


def decline(request: LinearRequest, options: None) -> str | None:
    query, value = request.query, request.value
    if not query.is_cuda:
        return f"query is on {query.device.type}; use a GPU, or provider 'native'"
    if not torch.version.hip and torch.cuda.get_device_capability(query.device) < (8, 0):
        return "the GPU is older than Ampere; use provider 'native'"
    if query.dtype not in (torch.float16, torch.bfloat16):
        return f"query is {query.dtype}; cast to float16 or bfloat16, or use provider 'native'"
    if query.shape[3] > _MAX_KEY_DIM:
        return f"the key dim is {query.shape[3]}; use up to {_MAX_KEY_DIM}, or provider 'native'"
    if query.numel() == 0 or value.numel() == 0:
        return "the call is empty; use provider 'native'"
    return None


def run(request: LinearRequest, options: None) -> LinearResult:
    sequences, _, key_dim, value_dim = request.state_shape
    offsets, state = request.offsets, request.initial_state
    longest = request.key.shape[2] if offsets is None else max(map(operator.sub, offsets[1:], offsets))
    q_blhd, k_blhd, v_blhd = (x.transpose(1, 2) for x in (request.query, request.key, request.value))
    beta_blh = None if request.beta is None else request.beta.transpose(1, 2)

    if longest <= _RECURRENT_LENGTH and not request.needs_grad:  # Some have no backward.
        kernel, gates = _recurrent(request.log_decay, beta_blh, k_blhd)
    else:
        key_pad = max(_MIN_KEY_DIM - key_dim, -key_dim % _DIM_STEP)
        value_pad = max(_MIN_VALUE_DIM - value_dim, -value_dim % _DIM_STEP)
        q_blhd, k_blhd, v_blhd = _pad(q_blhd, key_pad), _pad(k_blhd, key_pad), _pad(v_blhd, value_pad)
        if state is not None and (key_pad or value_pad):
            state = F.pad(state, (0, value_pad, 0, key_pad))
        kernel, gates = _chunked(request.log_decay, beta_blh, k_blhd, request.needs_grad)

    # By keyword: the order of the gates differs from kernel to kernel.
    out_blhd, state = kernel(
        q=q_blhd,
        k=k_blhd,
        v=v_blhd,
        **gates,
        scale=request.scale,
        initial_state=state,
        output_final_state=request.return_state,
        cu_seqlens=None if request.cu_seqlens is None else request.cu_seqlens.to(k_blhd.device),
    )
    if (k_blhd.shape[3], v_blhd.shape[3]) != (key_dim, value_dim):
        out_blhd = out_blhd[..., :value_dim]
        state = None if state is None else state[..., :key_dim, :value_dim]
    return LinearResult(out_blhd.transpose(1, 2), state)


def _pad(x: Tensor, channels: int) -> Tensor:
    return F.pad(x, (0, channels)) if channels else x


def _length_first(log_decay: Tensor, k_blhd: Tensor) -> Tensor:
    """(batch, length, heads), followed by the key dim if the decay has one."""
    return log_decay.expand(k_blhd.shape[:3]) if log_decay.dim() == 1 else log_decay.transpose(1, 2)


def _recurrent(log_decay: Tensor | None, beta_blh: Tensor | None, k_blhd: Tensor) -> _Call:
    from fla import ops

    gate = None if log_decay is None else _length_first(log_decay, k_blhd)
    by_channel = gate is not None and gate.dim() == 4
    if beta_blh is not None:  # Ungated too: fused_recurrent_delta_rule refuses a scale of 0 or less.
        return ops.fused_recurrent_gated_delta_rule, {"gk" if by_channel else "g": gate, "beta": beta_blh}
    if by_channel:
        return ops.fused_recurrent_gla, {"gk": gate}
    return ops.fused_recurrent_simple_gla, {"g": gate}


def _chunked(log_decay: Tensor | None, beta_blh: Tensor | None, k_blhd: Tensor, needs_grad: bool) -> _Call:
    from fla import ops

    if log_decay is None:
        return (ops.chunk_simple_gla, {}) if beta_blh is None else (ops.chunk_delta_rule, {"beta": beta_blh})
    log_decay = log_decay.float().clamp_min(_MIN_LOG_DECAY)
    if log_decay.dim() == 1 and beta_blh is None and not log_decay.requires_grad:  # g_gamma gets none.
        return ops.chunk_simple_gla, {"g_gamma": log_decay}

    gate = _length_first(log_decay, k_blhd)
    if gate.dim() == 4:
        gate = _pad(gate, k_blhd.shape[3] - gate.shape[3])
    elif needs_grad and _scalar_gate_backward_is_refused():
        gate = gate[..., None].expand(k_blhd.shape)  # The kernels with a gate per channel are not affected.
    if beta_blh is None:
        return ops.chunk_gla if gate.dim() == 4 else ops.chunk_simple_gla, {"g": gate}
    return ops.chunk_kda if gate.dim() == 4 else ops.chunk_gated_delta_rule, {"g": gate, "beta": beta_blh}


def _scalar_gate_backward_is_refused() -> bool:
    """Triton before 3.7.1 miscompiles that kernel for Hopper, so fla raises there, in the backward pass."""
    from fla import utils

    return bool(utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1)
