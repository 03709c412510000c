"""`fp8` in plain PyTorch, on any device: the kernels' oracle, and a preview of their error.

Rows are taken a chunk at a time, and recomputed in the backward pass, so memory is linear in length.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from attention_dispatch.backends import native_math
from attention_dispatch.backends.lowering import fp8_options, own_kernels
from attention_dispatch.backends.lowering.sequences import without_unused_tokens
from attention_dispatch.compat.tracing import is_jit_tracing
from attention_dispatch.kernels.fp8 import constants, emulated
from attention_dispatch.kernels.fp8.emulated_chunk import Chunk, Keys, attend, kept_in
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS
from attention_dispatch.kernels.tiles.storage import tile_shape
from attention_dispatch.request import DEFERRED, Request, Result

FEATURES = own_kernels.FEATURES
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
LOSSY = True
BUNDLED = True
REFERENCE = True
Options = fp8_options.Options
version = native_math.version


def decline(request: Request, options: Options) -> str | None:
    if request.query.shape[2] < options.min_seq:
        return DEFERRED
    if request.dtype not in DTYPES:
        return f"query is {request.dtype}; cast to float16, bfloat16 or float32"
    if request.has_alibi:
        return "the 8-bit kernels have no ALiBi; use provider 'auto'"
    if request.score_mod is not None:
        return "can't honour score_mod; pass its effect as a float attn_mask, or use provider 'flex'"
    if is_jit_tracing():
        return "torch.jit.trace can't record its rounding; use provider 'auto'"
    return None


def run(request: Request, options: Options) -> Result:
    request, spans = without_unused_tokens(request), _row_spans(request)
    lengths = [rows.stop - rows.start for rows in spans]
    query, key, value = (_first_order(x).float() for x in request.qkv)
    bias, sinks = (None if x is None else _first_order(x) for x in (request.bias, request.sinks))
    biases = [bias] * len(spans) if bias is None or bias.shape[2] == 1 else bias.split(lengths, 2)
    seen = _seen_keys(request, spans, biases)
    key, value = torch.where(seen, key, 0), torch.where(seen, value, 0)
    queries_8bit, keys = _prepared(request, options, (query, key, value), seen)

    recompute = request.needs_grad and len(spans) > 1
    results = []
    for rows, own_query, own_bias in zip(spans, query.split(lengths, 2), biases, strict=True):
        chunk = Chunk(rows, own_query, queries_8bit[:, :, rows], own_bias, sinks)
        call = request, chunk, keys, options.repair_tau
        results.append(checkpoint(attend, *call, use_reentrant=False) if recompute else attend(*call))
    out, lse = (torch.cat(parts, 2) for parts in zip(*results, strict=True))
    return Result(out.to(request.dtype), lse if request.return_lse else None)


def _prepared(request: Request, options: Options, qkv: Sequence[Tensor], seen: Tensor) -> tuple[Tensor, Keys]:
    """As `kernels/fp8/quantise.py` and `kernels/portable/backward_8bit_inputs.py` prepare them."""
    query, key, value = (x.detach() for x in qkv)
    rows_differ, k_tiles = _rows_differ(request), (request.k_len + TILE_KEYS - 1) // TILE_KEYS
    key_range = constants.keys_in_band(request.band, request.q_len, request.k_len)
    rounds = options.repair_tau < 0 and not rows_differ
    mean, offset = (emulated.sampled_mean(key, seen, key_range, only) for only in (False, not rounds))
    value_offset = emulated.sampled_mean(value, seen, key_range, only_offsets=True)
    means = emulated.tile_means(key, request.dtype) if rows_differ else mean.expand(-1, -1, k_tiles, -1)
    if request.softcap is not None:  # A soft cap does see a shift of the keys.
        offset, value_offset, means = (torch.zeros_like(x) for x in (offset, value_offset, means))
    uneven = emulated.is_uneven(key, seen, offset) if rows_differ else None
    offset = offset if uneven is None else offset.masked_fill(uneven, 0)
    query_8bit, key_8bit, value_8bit = emulated.round_inputs((query, key, value), options.qk, seen, means)
    replayed_key = key_8bit if rounds else torch.where(seen, key - offset, 0)
    replayed_value = torch.where(value_offset == 0, value_8bit, value) if rounds else value
    return query_8bit, Keys(
        key=qkv[1],
        value=qkv[2],
        key_8bit=key_8bit,
        value_8bit=value_8bit,
        means=means,
        replayed_key=replayed_key.to(request.dtype).float(),
        replayed_value=replayed_value.to(request.dtype).float(),
        mean=offset,
        uneven=uneven,
    )


def _rows_differ(request: Request) -> bool:
    keep, bias, structure, q_len = request.keep, request.bias, request.structure, request.q_len
    if structure is not None:
        return True
    shape = None if keep is None and bias is None else tile_shape(keep, bias, q_len, request.k_len)
    return constants.rows_differ(request.band, shape, bias is not None, q_len, request.kv_heads)


def _row_spans(request: Request) -> list[slice]:
    """Whole tiles of rows, as a repair takes a tile at a time."""
    tiles = (request.q_len + TILE_ROWS - 1) // TILE_ROWS
    count = native_math._chunk_count(request)
    while count > tiles:
        count //= 2
    edges = [tiles * index // count * TILE_ROWS for index in range(count)] + [request.q_len]
    return [slice(edges[index], edges[index + 1]) for index in range(count)]


def _seen_keys(request: Request, spans: list[slice], biases: Sequence[Tensor | None]) -> Tensor:
    """The keys that some query sees, as (batch or 1, kv_heads or 1, k_len, 1). No other may set a scale."""
    seen = torch.zeros((1, 1, request.k_len), dtype=torch.bool, device=request.device)
    for rows, bias in zip(spans, biases, strict=True):
        seen = seen | kept_in(request, rows, bias).any(2)
    if seen.shape[1] > 1:
        seen = seen.unflatten(1, (request.kv_heads, -1)).any(2)
    return seen[..., None]


def _first_order(x: Tensor) -> Tensor:
    """`x`, but differentiating its gradient raises. Compiled graphs refuse that by themselves."""
    if not (x.requires_grad and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return x

    def refuse(grad: Tensor) -> None:
        raise RuntimeError(
            "fp8_emulated has no second derivative; "
            "run the forward pass under attention_provider('native_math')"
        )

    def guard(grad: Tensor | None) -> None:
        if grad is not None and grad.requires_grad:
            grad.register_hook(refuse)

    x = x.view_as(x)
    x.register_hook(guard)
    return x
