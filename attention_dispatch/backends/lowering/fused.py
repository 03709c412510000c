"""The preparation that SDPA does for torch's fused kernels, and that their raw operators skip."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.features import in_words, wrong_dtype
from attention_dispatch.backends.lowering.lse import fold_sinks, with_lse_gradient
from attention_dispatch.backends.lowering.sdpa import SDPA_FEATURES, sdpa_mask
from attention_dispatch.backends.lowering.sequences import features_for_sdpa, lowered
from attention_dispatch.backends.lowering.tensors import (
    MAX_GRID,
    align_gradient,
    aligned,
    round_up,
    with_positive_scale,
)
from attention_dispatch.compat.torch_names import may_have_tangents
from attention_dispatch.compat.tracing import is_exporting
from attention_dispatch.request import Request, Result, is_transformed

FEATURES = SDPA_FEATURES | {"sinks", "lse"}
_FIX = "use provider 'auto'"
GONE = f"this release of torch has no such kernel; {_FIX}"


class Inputs(NamedTuple):
    """As in `Request`, with aligned rows. `bias` is 4-D and additive, and never comes with `causal`."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    causal: bool
    scale: float
    dropout_p: float
    want_lse: bool


# Returns the output and, if wanted, a (batch, heads, q_len) log-sum-exp. Empty rows must come out finite.
Kernel = Callable[[Inputs], Answer]


def decline(request: Request, features: frozenset[str], dtypes: tuple[torch.dtype, ...]) -> str | None:
    """The reasons to decline that the fused kernels share."""
    if reason := wrong_dtype(request.dtype, dtypes):
        return reason
    asked = features_for_sdpa(request)
    if extra := asked - features:
        return f"can't honour {in_words(extra)}; {_FIX}"
    if may_have_tangents() and is_transformed(request):
        return "it has no forward-mode derivative; use provider 'native_math'"
    if request.dropout_p == 1:
        return f"dropout_p is 1; pass less, or {_FIX}"
    if "sinks" in asked and request.dtype == torch.float64:
        return "sinks would be rounded to float32; use provider 'native_math'"
    if "grad" in asked and ("lse" in asked or "sinks" in asked):
        if "bias_grad" in asked:
            return f"the mask gets no gradient through the log-sum-exp; {_FIX}"
        if torch.compiler.is_compiling():
            return f"a gradient through the log-sum-exp can't be compiled; {_FIX}"
    if request.query.is_cuda:
        bias = request.bias
        if bias is not None and bias.dtype != request.dtype and request.dtype != torch.float32:
            return f"attn_mask is {bias.dtype}, and would be rounded; cast it to {request.dtype}"
        if request.heads > MAX_GRID:
            return f"there are over {MAX_GRID} heads; {_FIX}"
    return None


def wrong_gpu(request: Request, least: tuple[int, int], wanted: str) -> str | None:
    if request.capability >= least:
        return None
    where = "an older or non-NVIDIA GPU" if request.query.is_cuda else request.device.type
    return f"query is on {where}; use {wanted}"


def run(
    request: Request, kernel: Kernel, *, causal: bool | None = None, one_head_size: bool = False
) -> Result:
    """A given `causal` stands for the request's whole mask, in the kernel's own alignment."""
    request = lowered(request)
    query, key, value = request.qkv
    scale, head_dim, value_dim = request.scale, request.head_dim, request.value_dim
    query, scale = with_positive_scale(query, scale)
    sizes = (max(head_dim, value_dim),) * 2 if one_head_size else (head_dim, value_dim)
    query, key, value = _padded(query, sizes[0]), _padded(key, sizes[0]), _padded(value, sizes[1])

    bias = None
    if causal is None:
        bias, causal = sdpa_mask(request)
        if bias is not None and bias.dtype == torch.bool:
            bias = torch.where(bias, query.new_zeros(()), -torch.inf)
    needs_grad, gives_lse = request.needs_grad, request.return_lse or request.sinks is not None
    inputs = Inputs(query, key, value, bias, causal, scale, request.dropout_p, gives_lse or needs_grad)
    if gives_lse and needs_grad:
        out, lse = _with_lse_gradient(kernel, inputs)
    else:
        out, lse = _in_batches(kernel, inputs)

    if out.shape[3] != value_dim:
        out = out[..., :value_dim].contiguous()
    if lse is None or not gives_lse:
        return Result(out)
    if bias is not None:
        lse = lse.masked_fill(empty_rows(bias)[..., 0], -torch.inf)
    if request.sinks is not None:
        out_blhd, lse = fold_sinks(out.transpose(1, 2), lse, request.sinks)
        out = out_blhd.transpose(1, 2)
    return Result(out, lse if request.return_lse else None)


def empty_rows(bias: Tensor) -> Tensor:
    return bias.detach().amax(3, keepdim=True) == -torch.inf


def aligned_bias(bias: Tensor, query: Tensor, k_len: int) -> Tensor:
    """The bias in the query's dtype, with `q_len` rows of `k_len` that each start on an aligned address."""
    bias = bias.to(query.dtype).expand(-1, -1, -1, k_len)
    padding = -k_len % 8
    # While tracing, asking whether there is any padding would tie the graph to the length.
    if torch.compiler.is_compiling() or padding:
        bias = F.pad(bias, (0, padding))
    return aligned(bias)[..., :k_len].expand(-1, -1, query.shape[2], -1)


def _padded(tensor: Tensor, size: int) -> Tensor:
    padding = round_up(size, 8) - tensor.shape[3]
    return aligned(F.pad(tensor, (0, padding)) if padding else tensor)


def _in_batches(kernel: Kernel, inputs: Inputs) -> Answer:
    query, key, value, bias = inputs[:4]
    # An exported graph may not branch on its batch size.
    if not query.is_cuda or is_exporting() or query.shape[0] <= MAX_GRID:
        out, lse = kernel(inputs)
        align_gradient(out)
        return out, lse
    outs, lses = [], []
    for start in range(0, query.shape[0], MAX_GRID):
        rows = slice(start, start + MAX_GRID)
        own_bias = bias if bias is None or bias.shape[0] == 1 else bias[rows]
        out, lse = kernel(Inputs(query[rows], key[rows], value[rows], own_bias, *inputs[4:]))
        outs.append(out)
        lses += [] if lse is None else [lse]
    return torch.cat(outs), torch.cat(lses) if lses else None


def _with_lse_gradient(kernel: Kernel, inputs: Inputs) -> Answer:

    def attend(call: LibraryCall) -> Answer:
        query, key, value = (x.transpose(1, 2) for x in call.qkv)
        given = Inputs(query, key, value, inputs.bias, inputs.causal, call.scale, call.dropout_p, True)
        out, lse = _in_batches(kernel, given)
        return out.transpose(1, 2), lse

    q_blhd, k_blhd, v_blhd = (x.transpose(1, 2) for x in (inputs.query, inputs.key, inputs.value))
    call = LibraryCall(q_blhd, k_blhd, v_blhd, inputs.scale, dropout_p=inputs.dropout_p, want_lse=True)
    out_blhd, lse = with_lse_gradient(attend, call)
    return out_blhd.transpose(1, 2), lse
