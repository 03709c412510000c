"""flash-linear-attention's kernels: chunked for training and prompts, recurrent for decoding."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.compat.torch_names import disable_dynamo
from attention_dispatch.dispatch.checks import holds_values
from attention_dispatch.linear.request import LinearRequest, LinearResult
from attention_dispatch.linear.rewrites import without_beta, without_bonus

FEATURES = frozenset({"low_rank", "bonus"})

_MAX_KEY_DIM = 256
_MAX_ROWS = 65535  # The chunked kernels put batch x heads on a grid axis that CUDA limits.
_RECURRENT_LENGTH = 64  # Up to one chunk, a single launch beats the chunked form's several.
# The chunked backward reads out of bounds on smaller 16-bit heads, and refuses odd ones.
_MIN_KEY_DIM, _MIN_VALUE_DIM, _DIM_STEP = 64, 32, 16
# The chunked kernels subtract running sums of log decays, which gives NaN for -inf and loses the small
# after the huge. exp(-30) is nothing in 16 bits.
_MIN_LOG_DECAY = -30.0
# With `low_rank`, the gradient of a log decay is a difference of 16-bit terms that don't shrink with it. In
# bfloat16 its relative error is about 0.003 over the decay.
_MIN_TRAINED_DECAY = 0.25

_Call = tuple[Callable[..., Any], dict[str, Tensor | None]]  # A kernel and its own arguments.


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
    if (rows := query.shape[0] * query.shape[1]) > _MAX_ROWS and not _is_recurrent(request):
        return f"batch x heads is {rows}; use up to {_MAX_ROWS}, or provider 'native'"
    return None


def blurs_decay_gradient(request: LinearRequest) -> bool:
    """Whether rounding may swamp the gradient of `log_decay`, in some head or channel."""
    log_decay = request.log_decay
    if request.low_rank is None or log_decay is None or not (log_decay.requires_grad and request.needs_grad):
        return False
    return not _decays_weakly(log_decay.detach())


@disable_dynamo  # The kernels break the graph anyway.
def _decays_weakly(log_decay: Tensor) -> bool:
    """It waits for the GPU, which costs far less than running all such calls on `native`."""
    if not holds_values(log_decay):
        return False
    decay = log_decay.exp()
    return bool((decay if decay.dim() == 1 else decay.mean((0, 2))).min() >= _MIN_TRAINED_DECAY)


def run(request: LinearRequest, options: None) -> LinearResult:
    return _run(request)


def _run(request: LinearRequest) -> LinearResult:
    if request.bonus is not None and not _is_rwkv6(request):
        return without_bonus(_run, request)
    if request.low_rank is not None and request.beta is not None:
        return without_beta(_run, request)
    return _launch(request)


def _is_rwkv6(request: LinearRequest) -> bool:
    by_channel = request.log_decay is not None and request.log_decay.dim() == 4
    return by_channel and request.beta is None and request.low_rank is None


def _is_recurrent(request: LinearRequest) -> bool:
    offsets = request.offsets
    longest = request.key.shape[2] if offsets is None else max(map(operator.sub, offsets[1:], offsets))
    if request.low_rank is not None and request.beta is not None:
        longest *= 2  # See `without_beta`.
    return longest <= _RECURRENT_LENGTH and not request.needs_grad  # Some have no backward.


def _launch(request: LinearRequest) -> LinearResult:
    _, _, key_dim, value_dim = request.state_shape
    state = request.initial_state
    q_blhd, k_blhd, v_blhd = (x.transpose(1, 2) for x in (request.query, request.key, request.value))
    beta_blh = None if request.beta is None else request.beta.transpose(1, 2)

    is_recurrent = _is_recurrent(request)
    if not is_recurrent:
        key_pad = max(_MIN_KEY_DIM - key_dim, -key_dim % _DIM_STEP)
        value_pad = max(_MIN_VALUE_DIM - value_dim, -value_dim % _DIM_STEP)
        q_blhd, k_blhd, v_blhd = _pad(q_blhd, key_pad), _pad(k_blhd, key_pad), _pad(v_blhd, value_pad)
        if state is not None and (key_pad or value_pad):
            state = F.pad(state, (0, value_pad, 0, key_pad))
    if request.low_rank is not None or request.bonus is not None:
        kernel, gates = _rwkv(request, k_blhd, is_recurrent)
    elif is_recurrent:
        kernel, gates = _recurrent(request.log_decay, beta_blh, k_blhd)
    else:
        kernel, gates = _chunked(request.log_decay, beta_blh, k_blhd, request.needs_grad)

    # RWKV-6 has its own name for the query, and the order of the gates differs from kernel to kernel.
    out_blhd, state = kernel(
        q_blhd,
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


def _rwkv(request: LinearRequest, k_blhd: Tensor, is_recurrent: bool) -> _Call:
    """RWKV-6's kernels for `bonus`, or RWKV-7's for `low_rank`. Both take only a gate for each channel."""
    from fla import ops

    key_pad = k_blhd.shape[3] - request.key.shape[3]
    if request.log_decay is None:
        gate = torch.zeros_like(k_blhd, dtype=torch.float32)
    else:
        log_decay = request.log_decay if is_recurrent else request.log_decay.float().clamp_min(_MIN_LOG_DECAY)
        gate = _length_first(log_decay, k_blhd)
        gate = _pad(gate, key_pad) if gate.dim() == 4 else gate[..., None].expand(k_blhd.shape)
    if request.bonus is not None:
        kernel = ops.fused_recurrent_rwkv6 if is_recurrent else ops.chunk_rwkv6
        return kernel, {"w": gate, "u": _pad(request.bonus.float(), key_pad)}
    assert request.low_rank is not None
    a, b = (_pad(x.transpose(1, 2).to(k_blhd.dtype), key_pad) for x in request.low_rank)
    kernel = ops.fused_recurrent_dplr_delta_rule if is_recurrent else ops.chunk_dplr_delta_rule
    return kernel, {"a": a, "b": b, "gk": gate}


def _scalar_gate_backward_is_refused() -> bool:
    """Triton before 3.7.1 miscompiles that kernel for Hopper, so fla raises there, in the backward pass."""
    from fla import utils

    return bool(utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1)
