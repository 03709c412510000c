"""`flash_attn.flash_attn_interface`, as in FlashAttention 2.8.3. docs/drop-ins.md lists the differences.

It also has `_flash_attn_forward` and `_flash_attn_backward`, with their `varlen` and `_wrapped` forms. That
backward takes a ring's merged results, and runs the forward again.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.drop_in.calls import attend_batched, attend_packed
from attention_dispatch.drop_in.flash_conventions import NO_WINDOW, cap_of, reach_of, unstacked
from attention_dispatch.drop_in.kv_cache import Cache, Rotary, decoding_step, packed_pages
from attention_dispatch.drop_in.missing import missing_names, refuse

__getattr__ = missing_names(
    "flash_attn.flash_attn_interface",
    flash_attn_gpu="that is the compiled extension",
    flash_attn_cuda="that is the compiled extension",
    _get_block_size_n="it describes FlashAttention's own kernels",
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """On (batch, length, heads, dim). `return_attn_probs` gives `(out, lse, an empty tensor)`."""
    if return_attn_probs and dropout_p:
        _refuse_dropout_mask()
    window, cap = reach_of(causal, window_size), cap_of(softcap)
    out, lse = attend_batched(
        q, k, v, window, softmax_scale, dropout_p, cap, alibi_slopes, deterministic, return_attn_probs
    )
    return (out, _infinite_if_empty(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (batch, length, 2, heads, dim)."""
    k, v = unstacked("kv", kv, 2)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, length, 3, heads, dim)."""
    q, k, v = unstacked("qkv", qkv, 3)
    return flash_attn_func(
        q,
        k,
        v,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """On (total tokens, heads, dim). The log-sum-exp is (heads, total tokens)."""
    if return_attn_probs and dropout_p:
        _refuse_dropout_mask()
    used = None
    if block_table is not None:
        k, v, cu_seqlens_k, used = packed_pages(k, v, block_table, cu_seqlens_k)
    out, lse = attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, reach_of(causal, window_size), True, softmax_scale, dropout_p,
        cap_of(softcap), alibi_slopes, deterministic, return_attn_probs, None, used,
    )  # fmt: skip
    return (out, _infinite_if_empty(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is (total tokens, 2, heads, dim)."""
    k, v = unstacked("kv", kv, 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (total tokens, 3, heads, dim)."""
    q, k, v = unstacked("qkv", qkv, 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the cache in place, and attends to it. The provider chooses its own splits."""
    window = reach_of(causal, window_size)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, block_table)
    q, k, v, used = decoding_step(q, k, v, cache, Rotary(rotary_cos, rotary_sin, rotary_interleaved), window)
    out, lse = attend_batched(
        q, k, v, window, softmax_scale, 0.0, cap_of(softcap), alibi_slopes, False, return_softmax_lse,
        used, cache_leftpad,
    )  # fmt: skip
    return (out, _infinite_if_empty(lse)) if return_softmax_lse else out


@torch.no_grad()
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output and log-sum-exp, then placeholders for the dropout mask and the generator's state."""
    if return_softmax and dropout_p:
        _refuse_dropout_mask()
    window, cap = reach_of(causal, (window_size_left, window_size_right)), cap_of(softcap)
    return _raw(*attend_batched(q, k, v, window, softmax_scale, dropout_p, cap, alibi_slopes, False, True))


@torch.no_grad()
def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if return_softmax and dropout_p:
        _refuse_dropout_mask()
    if block_table is not None:
        k, v, cu_seqlens_k, used = packed_pages(k, v, block_table, cu_seqlens_k)
        seqused_k = used if seqused_k is None else seqused_k
    window = reach_of(causal, (window_size_left, window_size_right))
    out, lse = attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, window, True, softmax_scale, dropout_p, cap_of(softcap),
        alibi_slopes, False, True, None, seqused_k, leftpad_k,
    )  # fmt: skip
    return _raw(out, lse)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fills `dq`, `dk` and `dv`. `out` and `softmax_lse` may be over more keys than these, as in a ring."""
    window, cap = reach_of(causal, (window_size_left, window_size_right)), cap_of(softcap)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return attend_batched(q, k, v, window, softmax_scale, 0.0, cap, alibi_slopes, deterministic, True)

    return _fill_gradients(attend, (q, k, v), (dq, dk, dv), dout, out, softmax_lse, dropout_p)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = reach_of(causal, (window_size_left, window_size_right))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return attend_packed(
            q, k, v, cu_seqlens_q, cu_seqlens_k, window, True, softmax_scale, 0.0, cap_of(softcap),
            alibi_slopes, deterministic, True,
        )  # fmt: skip

    return _fill_gradients(attend, (q, k, v), (dq, dk, dv), dout, out, softmax_lse, dropout_p)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def _infinite_if_empty(lse: Tensor) -> Tensor:
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def _raw(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, _infinite_if_empty(lse), out.new_empty(0), out.new_empty(2, dtype=torch.int64)


def _refuse_dropout_mask() -> None:
    refuse("return_attn_probs with dropout, as no provider returns its mask", "pass one or the other")


def _fill_gradients(
    attend: Callable[..., tuple[Tensor, Tensor]],
    qkv: Sequence[Tensor],
    targets: Sequence[Tensor | None],
    grad_out: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
) -> Tensor:
    """Runs the forward again, and weighs it by these keys' share of each row. Returns each row's delta."""
    if dropout_p:
        refuse("dropout in a separate backward", "call flash_attn_func or flash_attn_varlen_func")
    inputs = [x.detach().requires_grad_() for x in qkv]
    with torch.enable_grad():
        own_out, own_lse = attend(*inputs)
    with torch.no_grad():
        wide = grad_out.to(own_lse.dtype)
        delta, own_delta = ((wide * x).sum(-1).mT for x in (out, own_out))
        share = torch.where(own_lse == -math.inf, 0, (own_lse - lse).exp())
        weights = (wide * share.mT[..., None]).to(own_out.dtype), share * (own_delta - delta)
        grads = torch.autograd.grad((own_out, own_lse), inputs, weights)
        for target, grad in zip(targets, grads, strict=True):
            if target is not None:
                target.copy_(grad)
    return delta
