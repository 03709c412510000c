"""From the user's arguments to a `Request`: autocast, broadcasting and the checks that are always on."""

import math
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from attention_dispatch.compat.torch_names import is_any_autocast_enabled
from attention_dispatch.errors import InvalidArguments, InvalidDtype, InvalidRank, InvalidType
from attention_dispatch.masks.band import CAUSAL, OPEN
from attention_dispatch.masks.parts import split
from attention_dispatch.masks.tensors import moved
from attention_dispatch.masks.varlen import Alibi, Sequences
from attention_dispatch.request import Request, make_request

Leading = tuple[int, ...]


def normalise(arguments: tuple[Any, ...]) -> tuple[Request, Leading | None]:
    """The request for these `Arguments`, and the output's leading dimensions if not (batch, heads).

    Unlike any request that reaches an adapter, this one may have an empty dimension.
    """
    query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, softcap, sinks, mod, lse = (
        arguments
    )
    cast_to = autocast_dtype(query) if is_any_autocast_enabled() else None
    if cast_to is not None:
        query, key, value = (
            autocast_to(query, cast_to),
            autocast_to(key, cast_to),
            autocast_to(value, cast_to),
        )
    dtype, device = query.dtype, query.device
    if key.dtype != dtype or value.dtype != dtype or not dtype.is_floating_point:
        dtypes = f"{dtype}, {key.dtype} and {value.dtype}"
        error = InvalidDtype if key.dtype == value.dtype == dtype else InvalidArguments
        raise error(f"query, key and value are {dtypes}; cast them to one floating dtype")
    if key.device != device or value.device != device:
        devices = f"{device}, {key.device} and {value.device}"
        raise InvalidArguments(f"query, key and value are on {devices}; move them to one device")

    leading = None
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    # Self-attention is told quickly. In a trace, that comparison would tie one dynamic length to another.
    is_real = type(query) is torch.Tensor and not is_dynamo_compiling()
    all_alike = is_real and q_shape == k_shape == v_shape and len(q_shape) == 4
    if not (all_alike or _is_canonical(q_shape, k_shape, v_shape, enable_gqa)):
        query, key, value, leading = _broadcast(query, key, value, enable_gqa)
        q_shape, k_shape = query.shape, key.shape

    if scale is None:
        scale = 1 / math.sqrt(q_shape[3]) if q_shape[3] else 1.0
    elif type(scale) is not float:
        _check_number("scale", scale)
    fields: dict[str, Any] = {"query": query, "key": key, "value": value, "scale": float(scale)}
    if attn_mask is None:
        # Over one key, a causal mask hides nothing.
        fields["band"] = CAUSAL if is_causal and k_shape[2] > 1 else OPEN
    else:
        if leading is not None and isinstance(attn_mask, torch.Tensor):
            attn_mask = _flatten_mask(attn_mask, leading)
        band, structure, keep, bias = split(attn_mask, is_causal, q_shape[2], k_shape[2])
        scores = (q_shape[0], q_shape[1], q_shape[2], k_shape[2])
        if not isinstance(attn_mask, torch.Tensor):  # A structured mask suits any device.
            keep = None if keep is None else moved(keep, device)
            bias = None if bias is None else moved(bias, device)
        if structure is not None:
            structure.check_batch(q_shape[0], q_shape[1])
            trains = query.requires_grad or key.requires_grad or value.requires_grad
            if type(structure) is Sequences and structure.borrows and trains and torch.is_grad_enabled():
                # A backward may read it again. Our kernels' kept plans don't come here, and keep their tiles.
                structure = structure.copied()
                mod = Alibi(structure, mod.q_len, mod.k_len) if is_alibi_of(mod, attn_mask) else mod
        if keep is not None:
            _check_mask(keep, scores, device, attn_mask)
        if bias is not None:
            _check_mask(bias, scores, device, attn_mask)
            bias = bias if cast_to is None else autocast_to(bias, cast_to)
        fields["band"], fields["structure"], fields["keep"], fields["bias"] = band, structure, keep, bias

    if type(dropout_p) is not float:
        _check_number("dropout_p", dropout_p)
    if dropout_p != 0:
        if not 0 <= dropout_p <= 1:
            raise InvalidArguments(f"dropout_p={dropout_p} is out of range; pass a value from 0 to 1")
        fields["dropout_p"] = float(dropout_p)
    if softcap is not None:
        _check_number("softcap", softcap)
        if not 0 < softcap < math.inf:
            raise InvalidArguments(f"softcap={softcap} is out of range; pass a positive number, or None")
        fields["softcap"] = float(softcap)
    if sinks is not None:
        _check_sinks(sinks, q_shape[1], device)
        fields["sinks"] = sinks
    if mod is not None:
        if not callable(mod):
            raise InvalidArguments(f"score_mod={mod!r} is not a function of (score, b, h, q_idx, kv_idx)")
        fields["score_mod"] = mod
    if lse:
        fields["return_lse"] = True
    return make_request(fields), leading


def is_alibi_of(score_mod: Any, attn_mask: Any) -> bool:
    return type(score_mod) is Alibi and score_mod.sequences is attn_mask


def autocast_dtype(query: torch.Tensor) -> torch.dtype | None:
    """What autocast would cast this call to, or None while it is off on the query's device."""
    kind = query.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast_to(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


def _is_canonical(query: torch.Size, key: torch.Size, value: torch.Size, enable_gqa: bool) -> bool:
    if not len(query) == len(key) == len(value) == 4:
        return False
    batch, kv_heads, k_len, head_dim = key
    return (
        query[0] == batch == value[0]
        and value[1] == kv_heads
        and value[2] == k_len
        and query[3] == head_dim
        and (query[1] == kv_heads or (enable_gqa and 0 < kv_heads < query[1] and query[1] % kv_heads == 0))
    )


def _broadcast(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, Leading]:
    """Bring any shapes that SDPA takes to four dimensions."""
    qkv = (query, key, value)
    if min(query.dim(), key.dim(), value.dim()) < 2:
        raise _shape_error(qkv, "give each the layout (..., heads, length, dim)")
    if query.shape[-1] != key.shape[-1]:
        raise _shape_error(qkv, "query and key need the same head size, their last dimension")
    if key.shape[-2] != value.shape[-2]:
        raise _shape_error(qkv, "key and value need the same length, their last dimension but one")
    dims = max(query.dim(), key.dim(), value.dim())
    query, key, value = (x[(None,) * (max(dims, 3) - x.dim())] for x in qkv)

    batch_shape = []
    for axis in range(dims - 3):
        size = _common_size(query.shape[axis], key.shape[axis], value.shape[axis])
        if size is None:
            raise _shape_error(qkv, "their batch dimensions must be equal or 1")
        batch_shape.append(size)
    q_heads, k_heads, v_heads = query.shape[-3], key.shape[-3], value.shape[-3]
    heads = _common_size(q_heads, k_heads, v_heads)
    if heads is None:
        heads = q_heads
        if not (enable_gqa and k_heads and v_heads and heads % k_heads == 0 and heads % v_heads == 0):
            raise _shape_error(qkv, "the head counts must match, or divide query's with enable_gqa=True")
    kv_heads = k_heads if k_heads == v_heads else heads
    leading = (*batch_shape, heads) if dims > 2 else ()
    key, value = _flatten(key, batch_shape, kv_heads), _flatten(value, batch_shape, kv_heads)
    return _flatten(query, batch_shape, heads), key, value, leading


def _common_size(*sizes: int) -> int | None:
    wide = [size for size in sizes if size != 1]
    if any(size != wide[0] for size in wide):
        return None
    return wide[0] if wide else 1


def _flatten(tensor: torch.Tensor, batch_shape: list[int], heads: int) -> torch.Tensor:
    if 1 < tensor.shape[-3] < heads:
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    tail = (heads, tensor.shape[-2], tensor.shape[-1])
    return tensor.expand(*batch_shape, *tail).reshape(math.prod(batch_shape), *tail)


def _flatten_mask(mask: torch.Tensor, leading: Leading) -> torch.Tensor:
    """Fold several batch dimensions into one, as was done to the query."""
    batch_shape = leading[:-1]
    if len(batch_shape) < 2 or mask.dim() < 4:
        return mask
    own, tail = mask.shape[:-3], mask.shape[-3:]
    if len(own) > len(batch_shape) or any(a != 1 and a != b for a, b in zip(own[::-1], batch_shape[::-1])):  # noqa: B905
        raise InvalidArguments(f"attn_mask {tuple(mask.shape)} does not broadcast to batch {batch_shape}")
    return (mask if math.prod(own) == 1 else mask.expand(*batch_shape, *tail)).flatten(0, -4)


def _shape_error(qkv: tuple[torch.Tensor, ...], fix: str) -> InvalidArguments:
    query, key, value = (tuple(x.shape) for x in qkv)
    return InvalidArguments(f"query is {query}, key {key} and value {value}; {fix}")


def _check_number(name: str, value: Any) -> None:
    if isinstance(value, (str, bytes)) or (isinstance(value, torch.Tensor) and value.numel() != 1):
        raise InvalidType(f"{name} is a {type(value).__name__}; pass one number")
    if isinstance(value, torch.Tensor) and value.requires_grad:
        fix = "multiply query by it, and pass scale=1.0" if name == "scale" else "pass a float"
        raise InvalidType(f"{name} is a tensor that needs a gradient, which it would not get; {fix}")


def _check_mask(mask: torch.Tensor, scores: tuple[int, ...], device: torch.device, given: Any) -> None:
    shape = mask.shape
    if not (
        len(shape) == 4
        and (shape[0] == 1 or shape[0] == scores[0])
        and (shape[1] == 1 or shape[1] == scores[1])
        and (shape[2] == 1 or shape[2] == scores[2])
        and (shape[3] == 1 or shape[3] == scores[3])
    ):
        error = InvalidRank if isinstance(given, torch.Tensor) and given.dim() < 2 else InvalidArguments
        raise error(
            f"attn_mask {tuple(shape)} does not broadcast to (batch, heads, q_len, k_len) = {scores}; "
            "a per-key mask is (batch, 1, 1, k_len)"
        )
    if mask.device != device:
        raise InvalidArguments(f"attn_mask is on {mask.device} and query on {device}; move the mask there")


def _check_sinks(sinks: torch.Tensor, heads: int, device: torch.device) -> None:
    if not (isinstance(sinks, torch.Tensor) and sinks.is_floating_point() and sinks.shape == (heads,)):
        found = f"{sinks.dtype} {tuple(sinks.shape)}" if isinstance(sinks, torch.Tensor) else repr(sinks)
        raise InvalidArguments(f"sinks is {found}; pass a float tensor ({heads},), one logit per query head")
    if sinks.device != device:
        raise InvalidArguments(f"sinks is on {sinks.device} and query on {device}; move sinks there")
