"""Attention in plain PyTorch: every legal call, on any device, differentiable any number of times.

Query rows are taken a chunk at a time, and recomputed in the backward pass, so memory is linear in length.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attention_dispatch.backends import native
from attention_dispatch.backends.lowering.sequences import without_unused_tokens
from attention_dispatch.compat.tracing import constant, is_exporting
from attention_dispatch.masks.dense import visible
from attention_dispatch.masks.trace import as_of_now
from attention_dispatch.masks.varlen import Alibi
from attention_dispatch.request import Request, Result, is_transformed

FEATURES = native.FEATURES | {"softcap", "sinks", "score_mod", "lse"}
PLANNED = True
TRANSFORMABLE = True
REFERENCE = True
version = native.version

# Scores in a chunk. Each takes 4 bytes in a handful of temporaries; an accelerator needs more to keep busy.
CPU_CHUNK_SCORES = 2**22
ACCELERATOR_CHUNK_SCORES = 2**26


def decline(request: Request, options: None) -> None:
    return None


def run(request: Request, options: None) -> Result:
    request = without_unused_tokens(request)
    precise = lse_dtype = torch.promote_types(request.dtype, torch.float32)
    if request.dtype == torch.float32 and _rounds_float32(request.device.type):
        precise = torch.float64
    query, key, value = (x.to(precise) for x in request.qkv)
    chunks = _chunk_count(request)
    if chunks == 1:
        out, lse = _attend(request, slice(None), query, key, value, request.bias)
    else:
        out, lse = _attend_in_chunks(request, chunks, query, key, value)
    return Result(out.to(request.dtype), lse.to(lse_dtype) if request.return_lse else None)


@constant
def _rounds_float32(device_type: str) -> bool:
    """Whether torch's matmul setting rounds float32 products. SDPA's fused kernels ignore it."""
    if device_type == "cuda":
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return device_type == "cpu" and torch.backends.mkldnn.matmul.fp32_precision in ("tf32", "bf16")  # type: ignore[attr-defined]


def _chunk_count(request: Request) -> int:
    """A power of two, so that one compiled graph serves a wide range of lengths."""
    if is_exporting() or request.query.is_meta:
        return 1  # An exported graph must serve every length.
    budget = CPU_CHUNK_SCORES if request.query.is_cpu else ACCELERATOR_CHUNK_SCORES
    scores = request.batch * request.heads * request.q_len * request.k_len
    chunks = 1
    while scores > budget * chunks and 2 * chunks <= request.q_len:
        chunks *= 2
    return chunks


def _attend_in_chunks(
    request: Request, chunks: int, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor]:
    # A score_mod may hold parameters that `needs_grad` can't see.
    is_callers = request.score_mod is not None and type(request.score_mod) is not Alibi
    trains = request.needs_grad or (is_callers and torch.is_grad_enabled())
    recompute = trains and not is_transformed(request)
    if recompute and request.score_mod is not None and is_callers and not torch.compiler.is_compiling():
        request = replace(request, score_mod=as_of_now(request.score_mod, request.device))
    edges = [request.q_len * chunk // chunks for chunk in range(chunks + 1)]
    lengths = [edges[chunk + 1] - edges[chunk] for chunk in range(chunks)]
    # Split, not sliced: each slice's gradient would be as large as the whole.
    queries, bias = query.split(lengths, 2), request.bias
    biases = [bias] * chunks if bias is None or bias.shape[2] == 1 else bias.split(lengths, 2)
    key, value = key.contiguous(), value.contiguous()
    results = []
    for chunk in range(chunks):
        inputs = (request, slice(edges[chunk], edges[chunk + 1]), queries[chunk], key, value, biases[chunk])
        results.append(checkpoint(_attend, *inputs, use_reentrant=False) if recompute else _attend(*inputs))
    return torch.cat([out for out, _ in results], 2), torch.cat([lse for _, lse in results], 2)


def _attend(
    request: Request, rows: slice, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of `rows`, to which `query` and `bias` are already cut."""
    batch, heads, length, head_dim = query.shape
    kv_heads, k_len = key.shape[1], key.shape[2]
    # The query heads that share a key head are stacked as rows, so keys are never repeated.
    stacked = heads // kv_heads * length if kv_heads else 0
    scores = (query * request.scale).reshape(batch, kv_heads, stacked, head_dim) @ key.mT
    scores = scores.reshape(batch, heads, length, k_len)
    if request.softcap is not None:
        scores = request.softcap * torch.tanh(scores / request.softcap)
    if request.score_mod is not None and not request.is_empty:
        scores = _modify(request.score_mod, scores, rows.start or 0)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    sizes = (batch, heads, request.q_len, k_len)
    keep = visible(request.band, request.structure, request.keep, *sizes, query.device, rows=rows)
    if keep is not None:
        scores = torch.where(keep, scores, -torch.inf)

    row_max = scores.detach().amax(-1) if k_len else scores.new_full((batch, heads, length), -torch.inf)
    sinks = None if request.sinks is None else request.sinks.to(scores.dtype)[:, None]
    if sinks is not None:
        row_max = torch.maximum(row_max, sinks.detach())
    # An empty row gets a maximum of 0 and a sum of 1, which keeps NaN out of every derivative.
    empty = row_max == -torch.inf
    row_max = row_max.masked_fill(empty, 0)
    weights = (scores - row_max[..., None]).exp()
    row_sum = weights.sum(-1) if sinks is None else weights.sum(-1) + (sinks - row_max).exp()
    row_sum = row_sum.masked_fill(empty, 1)
    if request.dropout_p > 0:
        weights = torch.nn.functional.dropout(weights, request.dropout_p)
    out = weights.reshape(batch, kv_heads, stacked, k_len) @ value
    out = out.reshape(batch, heads, length, value.shape[3]) / row_sum[..., None]
    return out, (row_max + row_sum.log()).masked_fill(empty, -torch.inf)


def _modify(score_mod: Callable[..., Tensor], scores: Tensor, first_row: int) -> Tensor:
    """As in FlexAttention, `score_mod` is written for one score and its four indices."""
    b, h, q_idx, kv_idx = (torch.arange(size, device=scores.device) for size in scores.shape)
    if type(score_mod) is Alibi:  # It broadcasts by itself.
        return score_mod(scores, b[:, None, None, None], h[:, None, None], q_idx[:, None] + first_row, kv_idx)
    for axis in (3, 2, 1, 0):
        score_mod = torch.vmap(score_mod, in_dims=(0, *(0 if index == axis else None for index in range(4))))
    return score_mod(scores, b, h, q_idx + first_row, kv_idx).to(scores.dtype)
