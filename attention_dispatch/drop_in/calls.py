"""Calls in the libraries' layouts, made on `attention_dispatch`. Every line here is paid for on each call."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from attention_dispatch.drop_in.autocast import dispatcher
from attention_dispatch.drop_in.missing import refuse
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.constructors import check_offsets, index_vector
from attention_dispatch.masks.kinds import Window
from attention_dispatch.masks.varlen import Alibi, Sequences, Vectors
from attention_dispatch.scope.state import state

# The keys that a query sees before its diagonal, and after it. None leaves that side open.
Reach = tuple[int | None, int | None]
OPEN: Reach = None, None
CAUSAL: Reach = None, 0


def attend_batched(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: Reach = OPEN,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """On (batch, length, heads, dim), with the window aligned bottom-right in the keys that each row uses.

    Returns a contiguous output, and the (batch, heads, length) log-sum-exp or None.
    """
    if not q.ndim == k.ndim == v.ndim == 4:
        raise _layout_error(q, k, v, "(batch, length, heads, dim)")
    if q.is_cpu:
        check_value_count(k, v, 1)
    (left, right), is_causal, alibi = window, False, None
    mask: Any = None
    deterministic = deterministic and _may_vary(q, k, v)
    if slopes is not None or key_lengths is not None or key_starts is not None or deterministic:
        vectors = Vectors(None, None, *_per_sequence(q.shape[0], None, key_lengths, key_starts))
        slopes = None if slopes is None else _checked_slopes(slopes, q.shape[0], q.shape[2])
        mask = Sequences(vectors, left, right, True, slopes, deterministic, True)
        alibi = None if slopes is None else _alibi(mask, q.shape[1], k.shape[1])
    elif left is not None or right is not None:
        if left is None and right == 0 and q.shape[1] == k.shape[1]:
            is_causal = True
        else:
            mask = Window(left, right, True)
    found = dispatcher()(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, dropout_p, is_causal, scale, True,
        softcap=softcap, score_mod=alibi, return_lse=return_lse,
    )  # fmt: skip
    if return_lse:
        return found[0].transpose(1, 2).contiguous(), found[1].contiguous()
    return found.transpose(1, 2).contiguous(), None


def attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    window: Reach = OPEN,
    bottom_right: bool = True,
    scale: float | None = None,
    dropout_p: float = 0.0,
    softcap: float | None = None,
    slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    lengths: Tensor | None = None,
    key_lengths: Tensor | None = None,
    key_starts: Tensor | None = None,
    provider: str | None = None,
) -> tuple[Tensor, Any]:
    """On (tokens, heads, dim), with the window aligned within each sequence. Other rows get zeros.

    Returns a contiguous output, and the (heads, tokens) log-sum-exp or None.
    """
    if not q.ndim == k.ndim == v.ndim == 3:
        raise _layout_error(q, k, v, "(total tokens, heads, dim)")
    offsets = key_offsets = index_vector("cu_seqlens_q", cu_seqlens_q)
    count = offsets.shape[0] - 1
    if cu_seqlens_k is not cu_seqlens_q:
        key_offsets = index_vector("cu_seqlens_k", cu_seqlens_k, count + 1)
    if offsets.is_cpu or count < 1:
        check_offsets(offsets, key_offsets, q.shape[0], k.shape[0])
    (left, right), is_causal, alibi = window, False, None
    if lengths is not None or key_lengths is not None or key_starts is not None:
        lengths, key_lengths, key_starts = _per_sequence(count, lengths, key_lengths, key_starts)
    elif key_offsets is offsets and left is None and right == 0:
        right, is_causal = None, True  # All diagonals are the call's own, which kernels need no bits for.
    slopes = None if slopes is None else _checked_slopes(slopes, count, q.shape[1])
    vectors = Vectors(offsets, key_offsets, lengths, key_lengths, key_starts)
    mask = Sequences(vectors, left, right, bottom_right, slopes, deterministic and _may_vary(q, k, v), True)
    if slopes is not None:
        alibi = _alibi(mask, q.shape[0], k.shape[0])
    found = dispatcher()(
        _as_batch(q), _as_batch(k), _as_batch(v), mask, dropout_p, is_causal, scale, True,
        provider=provider, softcap=softcap, score_mod=alibi, return_lse=return_lse,
    )  # fmt: skip
    if return_lse:
        return _as_tokens(found[0]), found[1].squeeze(0).contiguous()
    return _as_tokens(found), None


def check_value_count(k: Tensor, v: Tensor, dim: int) -> None:
    """The libraries refuse a mismatch. SDPA's CPU kernel would go by one length, and give no error."""
    if k.shape[dim] != v.shape[dim]:
        raise InvalidArguments(
            f"there are {k.shape[dim]} keys and {v.shape[dim]} values; pass one for each key"
        )


def _as_batch(x: Tensor) -> Tensor:
    """One view takes half the time of two, but the backward of `as_strided` copies."""
    if x.requires_grad or is_dynamo_compiling():
        return x.unsqueeze(0).transpose(1, 2)
    (tokens, heads, dim), (token_stride, head_stride, stride) = x.shape, x.stride()
    return x.as_strided((1, heads, tokens, dim), (tokens * token_stride, head_stride, token_stride, stride))


def _as_tokens(out: Tensor) -> Tensor:
    return out.squeeze(0).transpose(0, 1).contiguous()


def _may_vary(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether there is a backward whose sums might come in any order."""
    return q.is_cuda and torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def _per_sequence(count: int, *vectors: Tensor | None) -> list[Any]:
    names = "the used query lengths", "the used key lengths", "the keys' left padding"
    return [x if x is None else index_vector(name, x, count) for name, x in zip(names, vectors, strict=True)]


def _checked_slopes(slopes: Tensor, count: int, heads: int) -> Tensor:
    is_float = isinstance(slopes, Tensor) and slopes.is_floating_point()
    if not is_float or slopes.shape != ((heads,) if slopes.ndim == 1 else (count, heads)):
        found = f"{slopes.dtype} {tuple(slopes.shape)}" if isinstance(slopes, Tensor) else repr(slopes)
        raise InvalidArguments(
            f"alibi_slopes is {found}; pass floats of shape ({heads},) or ({count}, {heads})"
        )
    # As in FlashAttention, slopes get no gradient.
    return (slopes.detach() if slopes.requires_grad else slopes).float().contiguous()


def _alibi(mask: Sequences, q_len: int, k_len: int) -> Alibi:
    if state.interceptor is not None and (q_len != k_len or mask.tensors()):
        refuse("alibi_slopes on sequences of different lengths under context parallelism", "leave that block")
    return Alibi(mask, q_len, k_len)


def _layout_error(q: Tensor, k: Tensor, v: Tensor, layout: str) -> InvalidArguments:
    return InvalidArguments(
        f"q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}; give each the layout {layout}"
    )
