"""`sageattention.core`. Those who call it accept 8 bits, so it runs on `fp8` unless a provider was chosen.

Options that tune Sage's quantisation are taken and not used: the provider's own arithmetic applies.
"""

from typing import Any

from torch import Tensor

from attention_dispatch.drop_in.autocast import dispatcher
from attention_dispatch.drop_in.calls import CAUSAL, OPEN, attend_packed, check_value_count
from attention_dispatch.drop_in.missing import missing_names, refuse
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.blocks import is_chosen

__getattr__ = missing_names("sageattention.core")

_DEFAULT = "fp8,auto"  # With `auto` named, a call that `fp8` declines gives no warning.
_TUNING = frozenset({"smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend"})
# Programs put `sageattn` in SDPA's place. Sage drops these without a word, and we honour them.
_OF_SDPA = frozenset({"attn_mask", "dropout_p", "scale", "enable_gqa"})


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """On (batch, heads, length, dim), or with "NHD", (batch, length, heads, dim). The LSE has heads first."""
    mask, dropout_p = None, 0.0
    if kwargs:
        mask, dropout_p, sm_scale = _from_sdpa(kwargs, sm_scale)
    if not q.ndim == k.ndim == v.ndim == 4:
        shapes = f"q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}"
        raise InvalidArguments(f"{shapes}; give each the four dimensions of tensor_layout")
    length_first = tensor_layout != "HND"
    if length_first:
        if not isinstance(tensor_layout, str) or tensor_layout != "NHD":
            raise InvalidArguments(f"tensor_layout={tensor_layout!r} is unknown; pass 'HND' or 'NHD'")
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if q.is_cpu:
        check_value_count(k, v, 2)
    provider = None if is_chosen() else _DEFAULT
    found = dispatcher()(
        q, k, v, mask, dropout_p, is_causal, sm_scale, True, provider=provider, return_lse=return_lse
    )
    out = found[0] if return_lse else found
    out = (out.transpose(1, 2) if length_first else out).contiguous()
    return (out, found[1].contiguous()) if return_lse else out


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """On (total tokens, heads, dim). Unlike FlashAttention's, its causal mask is aligned top-left."""
    dropout_p = 0.0
    if kwargs:
        mask, dropout_p, sm_scale = _from_sdpa(kwargs, sm_scale)
        if mask is not None:
            refuse("attn_mask in sageattn_varlen", "leave the hidden tokens out of the sequences")
    window, provider = CAUSAL if is_causal else OPEN, None if is_chosen() else _DEFAULT
    return attend_packed(
        q, k, v, cu_seqlens_q, cu_seqlens_k, window, False, sm_scale, dropout_p, provider=provider
    )[0]


def sageattn_qk_int8_pv_fp16_triton(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the signature of this kernel of Sage's."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs)


def sageattn_qk_int8_pv_fp16_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the signature of this kernel of Sage's."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp16",
    smooth_k: bool = True,
    smooth_v: bool = False,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the signature of this kernel of Sage's."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn`, with the signature of this kernel of Sage's."""
    return sageattn(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)


def _from_sdpa(kwargs: dict[str, Any], sm_scale: float | None) -> tuple[Any, float, float | None]:
    """The mask, dropout and scale. Any keyword that neither Sage nor SDPA knows is refused."""
    for name in kwargs:
        if name not in _TUNING and name not in _OF_SDPA:
            refuse(f"the argument {name!r}, which this function of Sage would drop", "leave it out")
    scale = kwargs.get("scale")
    if scale is not None and sm_scale is not None and scale != sm_scale:
        raise InvalidArguments(f"scale={scale} and sm_scale={sm_scale} disagree; pass only one")
    return kwargs.get("attn_mask"), kwargs.get("dropout_p", 0.0), sm_scale if scale is None else scale
