"""A request's masks and score changes as FlexAttention's functions of one score."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import and_masks, or_masks

from attention_dispatch.backends.lowering.packing import document_ids
from attention_dispatch.masks.band import Band
from attention_dispatch.masks.base import AllOf, AnyOf, Dense, Mask
from attention_dispatch.masks.dense import ALL_ROWS, visible
from attention_dispatch.masks.kinds import BlockSparse, Documents, KeyPadding, Packed, PrefixLM, Window
from attention_dispatch.masks.tensors import hiding_bias, moved
from attention_dispatch.request import Request

Mod = Callable[..., Tensor]

_HUGELY_NEGATIVE = -1e3  # Above it, float32 holds a log-sum-exp to 1e-4.
_CHUNK_SCORES = 2**27


def row_shift(request: Request) -> Tensor | None:
    """What to take off each row's scores, as (batch, heads, q_len, 1) that broadcasts. It is usually 0.

    On a GPU, flex multiplies scores by log2(e) and keeps one float32 log-sum-exp a row. A row whose visible
    bias is all hugely negative would overflow the first, and lose the count of its keys in the second.
    """
    if request.bias is None:
        return None
    bias, q_len = request.bias.detach(), request.q_len
    sizes = request.batch, request.heads, q_len, request.k_len

    def row_max(rows: slice) -> Tensor:
        keep = visible(request.band, request.structure, request.keep, *sizes, request.device, rows)
        own = bias if bias.shape[2] == 1 else bias[:, :, rows]
        return (own if keep is None else torch.where(keep, own, -torch.inf)).amax(3, keepdim=True)

    by_row = not request.band.is_open or request.structure is not None or request.keep is not None
    if torch.compiler.is_compiling() or not by_row:
        maxima = row_max(ALL_ROWS)
    else:
        step = max(1, _CHUNK_SCORES // (request.batch * request.heads * request.k_len))
        chunks = [(row_max(slice(at, at + step)), min(step, q_len - at)) for at in range(0, q_len, step)]
        maxima = torch.cat([chunk.expand(-1, -1, rows, -1) for chunk, rows in chunks], 2)
    # A row that is all at the minimum of bfloat16 or float32 is hidden, and overflows as it does in SDPA.
    hidden = hiding_bias(bias.dtype)
    return torch.where((maxima > hidden) & (maxima < _HUGELY_NEGATIVE), maxima, 0).float()


def score_mod(request: Request, shift: Tensor | None) -> Mod | None:
    softcap, own = request.softcap, request.score_mod
    bias = None if request.bias is None else _reader(request.bias, request.k_len)
    less = None if shift is None else _reader(shift, request.k_len)
    if softcap is None and bias is None:
        return own

    def modify(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor) -> Tensor:
        if softcap is not None:
            score = softcap * torch.tanh(score / softcap)
        if own is not None:
            score = own(score, b, h, q_idx, k_idx)
        if bias is None or less is None:
            return score
        return score + bias(b, h, q_idx, k_idx) - less(b, h, q_idx, k_idx)

    return modify


def scaling(after: Mod | None, scale: float, device: torch.device) -> Mod:
    """Scales each score first. flex rounds a score's gradient before its own scale, and float16 overflows."""
    factor = torch.full((), scale, dtype=torch.float32, device=device)

    def modify(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor) -> Tensor:
        return score * factor if after is None else after(score * factor, b, h, q_idx, k_idx)

    return modify


def holds_parameters(request: Request) -> bool:
    """Whether `score_mod` reads a tensor that needs a gradient."""
    if request.score_mod is None or not torch.is_grad_enabled():
        return False
    return one_score(request.score_mod, request.device).requires_grad


def one_score(score_mod: Mod, device: torch.device) -> Tensor:
    """Its result on one score, which shows whether the tensors that it captures are differentiated."""
    index = torch.zeros(1, dtype=torch.int64, device=device)
    return torch.vmap(score_mod)(index.float(), index, index, index, index)


def mask_mod(request: Request) -> Mod:
    parts = [_band(request.band, request.device)] if not request.band.is_open else []
    if request.structure is not None:
        parts.append(_structure(request.structure, request))
    if request.keep is not None:
        parts.append(_reader(request.keep, request.k_len))
    return and_masks(*parts)


def _structure(mask: Mask, request: Request) -> Mod:
    device, q_len, k_len = request.device, request.q_len, request.k_len
    if isinstance(mask, (AllOf, AnyOf)):
        join = and_masks if isinstance(mask, AllOf) else or_masks
        return join(*[_structure(part, request) for part in mask.parts])
    if isinstance(mask, Window):
        return _band(mask.band(q_len, k_len), device)
    if isinstance(mask, (KeyPadding, Dense)):
        keep = mask.keep if isinstance(mask, Dense) else mask.keep[:, None, None]
        return _reader(moved(keep, device), k_len)
    if isinstance(mask, (Documents, Packed)):
        of_queries, of_keys = (moved(tensor, device) for tensor in mask.tensors())
        on_device = type(mask)(of_queries, of_keys)
        q_ids, k_ids = (ids.contiguous() for ids in document_ids(on_device, request))
        return lambda b, h, q_idx, k_idx: q_ids[b, q_idx] == k_ids[b, k_idx]
    if isinstance(mask, PrefixLM):
        lengths = moved(mask.lengths, device).expand(request.batch).contiguous()
        return lambda b, h, q_idx, k_idx: (k_idx < lengths[b]) | (k_idx <= q_idx)
    if isinstance(mask, BlockSparse):
        rows, keys = mask.block_rows, mask.block_keys
        blocks = _reader(moved(mask.blocks, device), -(-k_len // keys))
        return lambda b, h, q_idx, k_idx: blocks(b, h, q_idx // rows, k_idx // keys)
    return _reader(mask.to_dense(q_len, k_len, device=device), k_len)


def _band(band: Band, device: torch.device) -> Mod:
    if band.is_causal:
        return lambda b, h, q_idx, k_idx: k_idx <= q_idx
    # As tensors: a decoder's band moves at every step, and a new number would mean a new kernel.
    far = 2**30
    bounds = -far if band.lower is None else band.lower, far if band.upper is None else band.upper
    sides = [min(max(side, -far), far) for side in bounds]
    lower, upper = (torch.full((), side, dtype=torch.int32, device=device) for side in sides)
    return lambda b, h, q_idx, k_idx: (k_idx - q_idx >= lower) & (k_idx - q_idx <= upper)


def _reader(tensor: Tensor, k_len: int) -> Mod:
    """Reads a 4-D tensor whose dimensions of size 1 broadcast."""
    varies = [bool(size != 1) for size in tensor.shape[:3]]
    table = tensor[tuple([slice(None) if used else 0 for used in varies])]
    table = table.expand(*table.shape[:-1], k_len) if table.shape[-1] == 1 else table

    def read(b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor) -> Tensor:
        indices = [index for index, used in zip((b, h, q_idx), varies, strict=True) if used]
        return table[(*indices, k_idx)]

    return read
