"""Ways round the faults of SageAttention's kernels."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall

_KEY_BLOCK = 64
# The kernels with 16-bit values cast them to float16, and sum a block of keys in it.
_LARGEST_VALUE = 2**15 // _KEY_BLOCK
# The kernels with 8-bit values take 448 over a channel's range, in float32.
_SMALLEST_RANGE = 2 * 448 / torch.finfo(torch.float32).max
_SAMPLED_KEYS = 16  # A channel that varies is all but sure to vary among these.
_side_stream = cache(torch.cuda.Stream)


def with_any_inputs(attend: Attend, call: LibraryCall, float16_values: bool) -> Answer:
    """Few inputs need a repair, and each costs passes over memory. So they are read while the call runs."""
    if torch.cuda.is_current_stream_capturing():  # Only the Triton kernels get here, with 16-bit values.
        return _keep_nan(_attend_scaled(attend, call), call)
    if call.value.is_cuda:
        aside = _side_stream(call.value.device)
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            extremes = _extremes(call, float16_values).to("cpu", non_blocking=True)
        answer = attend(call)
        aside.synchronize()
    else:
        extremes, answer = _extremes(call, float16_values), attend(call)
    of_query, of_key, of_value = extremes.tolist()
    if float16_values and not of_value <= _LARGEST_VALUE:
        answer = _attend_scaled(attend, call)
    elif not float16_values and not of_value > _SMALLEST_RANGE:
        answer = _fill_constant_channels(answer, call)
    return answer if math.isfinite(of_query + of_key) else _keep_nan(answer, call)


def _extremes(call: LibraryCall, float16_values: bool) -> Tensor:
    """The largest magnitude in each input; for 8-bit values, no more than the least range of a channel."""
    if float16_values:
        return torch.stack([_largest(x) for x in call.qkv])
    low, high = call.value[:, :: max(1, call.value.shape[1] // _SAMPLED_KEYS)].aminmax(dim=1)
    return torch.stack([_largest(call.query), _largest(call.key), (high - low).min()])


def _largest(x: Tensor, dims: int | tuple[int, ...] | None = None) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dims)


def _attend_scaled(attend: Attend, call: LibraryCall) -> Answer:
    amax = _largest(call.value.nan_to_num(0, 0, 0)).float()
    factor = (amax / _LARGEST_VALUE).log2().ceil().clamp_min(0).exp2()
    out, lse = attend(call._replace(value=call.value / factor))
    return out * factor, lse


def _fill_constant_channels(answer: Answer, call: LibraryCall) -> Answer:
    """The kernels with 8-bit values divide each channel by its range, and give NaN where that is 0."""
    out, lse = answer
    low, high = call.value[:, :, :, None].aminmax(dim=1, keepdim=True)
    grouped = out.unflatten(2, (call.value.shape[2], -1))
    # Every average of such a channel is its one value.
    return torch.where(high - low <= _SMALLEST_RANGE, high, grouped).flatten(2, 3), lse


def _keep_nan(answer: Answer, call: LibraryCall) -> Answer:
    """Rounding to integers loses a NaN. One in a key spoils its whole head, through the keys' mean."""
    out, lse = answer
    rows = _largest(call.query, -1).unflatten(-1, (call.key.shape[-2], -1))
    heads = _largest(call.key, (-3, -1))[..., None, :, None]
    zero_or_nan = torch.maximum(rows, heads).flatten(-2) * 0
    return out + zero_or_nan[..., None], None if lse is None else lse + zero_or_nan.mT


def with_a_full_block(attend: Attend, call: LibraryCall) -> Answer:
    """The CUDA kernel with 16-bit values leaves the end of a first block as it finds it, perhaps NaN.

    Copies of the keys fill it. They come too late for a causal row, and only multiply the sums of others.
    """
    q_len, k_len = call.query.shape[1], call.key.shape[1]
    if k_len >= _KEY_BLOCK:
        return attend(call)
    copies = -(-_KEY_BLOCK // k_len)
    key, value = (x.repeat(1, copies, 1, 1) for x in (call.key, call.value))
    if call.causal:
        out, lse = attend(call._replace(query=call.query.repeat(1, copies, 1, 1), key=key, value=value))
        return out[:, :q_len].contiguous(), None if lse is None else lse[..., :q_len]
    out, lse = attend(call._replace(key=key, value=value))
    return out, None if lse is None else lse - math.log(copies)


def version_1(kernel: Callable[..., Tensor], call: LibraryCall, smooth_k: bool) -> Tensor:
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
