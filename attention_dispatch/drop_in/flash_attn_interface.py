"""FlashAttention 3's `flash_attn_interface`, as on its main branch. docs/drop-ins.md lists the differences.

`num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` tune its own kernels, and change no result.
"""

from typing import Any

import torch
from torch import Tensor

from attention_dispatch.drop_in.autocast import joined
from attention_dispatch.drop_in.calls import attend_batched, attend_packed
from attention_dispatch.drop_in.flash_conventions import NO_WINDOW, cap_of, reach_of, unstacked
from attention_dispatch.drop_in.kv_cache import Cache, Rotary, decoding_step, packed_cache
from attention_dispatch.drop_in.missing import missing_names, refuse
from attention_dispatch.errors import InvalidArguments

_UNSTABLE = "its arguments change between commits, so call the public functions"
__getattr__ = missing_names(
    "flash_attn_interface",
    _flash_attn_forward=_UNSTABLE,
    _flash_attn_backward=_UNSTABLE,
    flash_attn_3_gpu="that is the compiled extension",
    flash_attn_3_cuda="that is the compiled extension",
    flash_attn_combine="it merges the splits of FlashAttention's own kernels",
    get_scheduler_metadata="it schedules FlashAttention's own kernels, so pass scheduler_metadata=None",
)

_E4M3 = torch.float8_e4m3fn


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """On (batch, length, heads, dim). `return_attn_probs` gives `(out, lse)`."""
    q, k, v = _operands(q, k, v, qv, q_descale, k_descale, v_descale, attention_chunk)
    window, cap = reach_of(causal, window_size), cap_of(softcap)
    out, lse = attend_batched(
        q, k, v, window, softmax_scale, 0.0, cap, None, deterministic, return_attn_probs
    )
    return (out, lse) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is (batch, length, 3, heads, dim), or (batch, length, num_heads_q + 2 * key heads, dim)."""
    if qkv.ndim != 4:
        q, k, v = unstacked("qkv", qkv, 3)
    elif num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise InvalidArguments(
            f"qkv has {qkv.shape[2]} heads in all, and num_heads_q={num_heads_q}; "
            "pass the count that leaves as many for the keys as for the values"
        )
    else:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """On (total tokens, heads, dim). The log-sum-exp is (heads, total tokens)."""
    q, k, v = _operands(q, k, v, qv, q_descale, k_descale, v_descale, attention_chunk)
    out, lse = attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, reach_of(causal, window_size), True, softmax_scale, 0.0,
        cap_of(softcap), None, deterministic, return_attn_probs, seqused_q, seqused_k,
    )  # fmt: skip
    return (out, lse) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` in place, and attends. With the log-sum-exp come two empty tensors, for splits."""
    window, cap = reach_of(causal, window_size), cap_of(softcap)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, page_table)
    appends = k is not None or v is not None or rotary_cos is not None or rotary_sin is not None
    if cu_seqlens_k_new is not None or (cu_seqlens_q is not None and appends):
        refuse("appending to the cache from packed tokens", "write them there first, and pass no k or v")
    _check(q, q_descale, k_descale, v_descale, attention_chunk)  # Before the cache changes.
    if cu_seqlens_q is None:
        rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)
        q, k, v, used = decoding_step(q, k, v, cache, rotary, window)
        q, k, v = _operands(q, k, v, qv, q_descale, k_descale, v_descale, 0)
        out, lse = attend_batched(
            q, k, v, window, softmax_scale, 0.0, cap, None, False, return_softmax_lse, used, cache_leftpad
        )
    else:
        k, v, offsets, used = packed_cache(cache, len(cu_seqlens_q) - 1)
        q, k, v = _operands(q, k, v, qv, None, None, None, 0)
        out, lse = attend_packed(
            q, k, v, cu_seqlens_q, offsets, window, True, softmax_scale, 0.0, cap, None, False,
            return_softmax_lse, None, used, cache_leftpad,
        )  # fmt: skip
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def _check(q: Tensor, q_descale: Any, k_descale: Any, v_descale: Any, chunk: int) -> None:
    if chunk:
        refuse("attention_chunk", "pass each chunk as a sequence of flash_attn_varlen_func")
    if (q_descale is not None or k_descale is not None or v_descale is not None) and (
        q.dtype is not _E4M3 or q.ndim != 4
    ):
        refuse("descales on inputs that are packed, or not float8_e4m3fn", "multiply the inputs by them")


def _operands(
    q: Tensor, k: Tensor, v: Tensor, qv: Any, q_descale: Any, k_descale: Any, v_descale: Any, chunk: int
) -> tuple[Tensor, Tensor, Tensor]:
    """8-bit inputs become bfloat16, which is FlashAttention's output for them. Scores gain `qv @ v`."""
    _check(q, q_descale, k_descale, v_descale, chunk)
    if q.dtype is _E4M3:
        q, k, v = (_descaled(x, scale) for x, scale in ((q, q_descale), (k, k_descale), (v, v_descale)))
    return (q, k, v) if qv is None else (joined([q, qv], -1), joined([k, v], -1), v)


def _descaled(x: Tensor, scale: Tensor | None) -> Tensor:
    """`scale` is (batch, key heads)."""
    if scale is None:
        return x.bfloat16()
    if scale.ndim != 2 or scale.shape[0] != x.shape[0] or x.shape[2] % scale.shape[1]:
        raise InvalidArguments(f"a descale is {tuple(scale.shape)}; pass one of shape (batch, key heads)")
    groups = x.float().unflatten(2, (scale.shape[1], -1))
    return (groups * scale[:, None, :, None, None]).flatten(2, 3).bfloat16()
