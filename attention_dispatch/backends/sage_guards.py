"""Ways round the faults of SageAttention's kernels."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.call import Answer, Attend, Call

_KEY_BLOCK = 64
# The kernels with 16-bit values cast them to float16, and sum a block of keys in it.
_LARGEST_VALUE = 2**15 // _KEY_BLOCK
# The kernels with 8-bit values take 448 over a channel's range, in float32.
_SMALLEST_RANGE = 2 * 448 / torch.finfo(torch.float32).max
_side_stream = cache(torch.cuda.Stream)


def with_any_values(attend: Attend, call: Call) -> Answer:
    """Scales down values that would overflow. Few do, so their size is read while the plain call runs."""
    if call.value.is_cuda and not torch.cuda.is_current_stream_capturing():
        aside = _side_stream(call.value.device)
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            on_host = torch.linalg.vector_norm(call.value, torch.inf).to("cpu", non_blocking=True)
        answer = attend(call)
        aside.synchronize()
        if on_host <= _LARGEST_VALUE:
            return answer
    top = torch.linalg.vector_norm(call.value, torch.inf)
    factor = (top.float() / _LARGEST_VALUE).log2().ceil().clamp_min(0).exp2()
    out, lse = attend(call._replace(value=call.value / factor))
    return out * factor, lse


def with_constant_channels(attend: Attend, call: Call) -> Answer:
    """The kernels with 8-bit values divide each channel by its range, and give NaN where that is 0."""
    out, lse = attend(call)
    low, high = call.value.aminmax(dim=1, keepdim=True)
    # Every average of such a channel is its one value.
    is_constant, constant = (high - low <= _SMALLEST_RANGE)[:, :, :, None], high[:, :, :, None]
    grouped = out.unflatten(2, (call.value.shape[2], -1))
    return torch.where(is_constant, constant, grouped).flatten(2, 3), lse


def with_nan_kept(attend: Attend, call: Call) -> Answer:
    """Rounding to integers loses a NaN. One in a key spoils its whole head, through the keys' mean."""
    out, lse = attend(call)
    rows = torch.linalg.vector_norm(call.query, torch.inf, -1).unflatten(-1, (call.key.shape[-2], -1))
    heads = torch.linalg.vector_norm(call.key, torch.inf, (-3, -1), keepdim=True)
    zero_or_nan = torch.maximum(rows, heads).flatten(-2) * 0
    return out.add_(zero_or_nan[..., None]), None if lse is None else lse + zero_or_nan.mT


def version_1(kernel: Callable[..., Tensor], call: Call, smooth_k: bool) -> Tensor:
    """Calls `kernel(q, k, v, smooth_k=...)` round two faults of version 1."""
    query, key, value = call.qkv
    if smooth_k:  # Its own smoothing overwrites the caller's keys.
        key = key - key.mean(-3, keepdim=True)
    out = kernel(query, key, value, smooth_k=False)

    # Unless it is causal, it fills the last block with keys of score 0 and value 0, and counts their weight.
    lengths = [key.shape[1]] if call.sequences is None else call.sequences.k_lengths
    fillers = max(-length % _KEY_BLOCK for length in lengths)
    # Centred scores have a mean weight of 1 or more, so here the fillers take under 1/64: Sage's own error.
    negligible = smooth_k and len(lengths) == 1 and fillers * _KEY_BLOCK <= lengths[0]
    if call.causal or not fillers or negligible:
        return out
    real_share = kernel(query, key, torch.ones_like(value), smooth_k=False)
    return out / real_share.clamp_min(torch.finfo(out.dtype).tiny)
