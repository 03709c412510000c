"""Any mask as one additive tensor, for the libraries that take one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall
from attention_dispatch.backends.lowering.tensors import ALIGNMENT, aligned, round_up

# A row that lies wholly below this is shifted up: kernels would round its scores away, or overflow to NaN.
_LOW_BIAS = -1e4
# Beside this even float64 loses the scores, so that SDPA and the definition both weigh such keys equally.
_SWAMPING_BIAS = -(2.0**53)


def attend_additive(attend: Attend, call: LibraryCall, keep: Tensor | None, bias: Tensor | None) -> Answer:
    q_len, k_len = call.query.shape[1], call.key.shape[1]
    can_swamp = bias is not None and torch.finfo(call.query.dtype).min < _SWAMPING_BIAS
    bias = call.query.new_zeros(1, 1, 1, 1) if bias is None else bias.to(call.query.dtype)
    if keep is not None:
        bias = torch.where(keep, bias, -math.inf)
    row_max = bias.detach().amax(3, keepdim=True)
    empty = row_max == -math.inf
    shift = torch.where(row_max <= _LOW_BIAS, row_max, 0).masked_fill(empty, 0)
    if can_swamp:
        swamped = (shift <= _SWAMPING_BIAS).transpose(1, 2)
        call = call._replace(query=aligned(call.query - call.query.detach() * swamped))
    # Libraries disagree on a row with no key, so it sees them all, and its result is dropped.
    bias = (bias - shift).masked_fill(empty, 0).expand(-1, -1, -1, k_len)
    padding = round_up(k_len, ALIGNMENT // bias.element_size()) - k_len
    bias = aligned(F.pad(bias, (0, padding)) if padding else bias)[..., :k_len]
    out, lse = attend(call._replace(bias=bias.expand(-1, -1, q_len, -1)))
    if lse is not None:
        lse = (lse + shift[..., 0]).masked_fill(empty[..., 0], -math.inf)
    return out.masked_fill(empty.transpose(1, 2), 0), lse
