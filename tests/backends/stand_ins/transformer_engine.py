"""Transformer Engine's `DotProductAttention`: causal and sequence-first unless told otherwise."""

import sys
from functools import partial

import torch

from tests.backends.stand_ins.core import attend, each_sequence, real


def _init(
    self,
    num_attention_heads,
    kv_channels,
    num_gqa_groups,
    attention_dropout,
    qkv_format,
    attn_mask_type,
    attention_type,
    softmax_scale,
):
    torch.nn.Module.__init__(self)
    self.sizes = num_attention_heads, num_gqa_groups or num_attention_heads, kv_channels, kv_channels
    self.format, self.mask_type = qkv_format, attn_mask_type
    assert not attention_dropout, "cuDNN gives groups of four queries the same draws"
    self.scale = softmax_scale
    self.unfused_attention = _Unfused()


class _Unfused(torch.nn.Module):
    """Plain torch ops, which hold the scores in the dtype of the inputs."""

    def forward(self, alibi_cache, q, k, v, *, attend_all):
        return attend_all(q, k, v, scores_dtype=q.dtype)


def _as_cudnn_reads(q, k, v):
    """It takes the layout for granted if the offsets are 0 and k and v have the same strides."""

    def passes_for_separate():
        return k.stride() == v.stride() and k.storage_offset() == v.storage_offset() == 0

    if not passes_for_separate():
        q, k, v = (x.contiguous() for x in (q, k, v))
    if not passes_for_separate():
        raise RuntimeError("The provided qkv memory layout is not supported!")
    assert all(x.is_contiguous() for x in (q, k, v)), "cuDNN reads strided inputs as contiguous ones"
    return q, k, v


def _forward(
    self,
    query_layer,
    key_layer,
    value_layer,
    qkv_format,
    cu_seqlens_q,
    cu_seqlens_kv,
    max_seqlen_q,
    max_seqlen_kv,
    attn_mask_type,
    window_size,
    softcap,
    core_attention_bias_type,
    core_attention_bias,
):
    qkv = query_layer, key_layer, value_layer
    assert self.sizes == (qkv[0].shape[-2], qkv[1].shape[-2], qkv[1].shape[-1], qkv[2].shape[-1])
    layout, mask_type = qkv_format or self.format, attn_mask_type or self.mask_type
    assert mask_type.removeprefix("padding_") in ("no_mask", "padding", "causal", "causal_bottom_right")
    assert ("padding" in mask_type) == (layout == "thd")
    left, right = window_size or (-1, 0 if "causal" in mask_type else -1)
    assert right == 0 if "causal" in mask_type else (left, right) == (-1, -1) or min(left, right) >= 0
    bias = core_attention_bias if core_attention_bias_type == "post_scale_bias" else None

    def one(q, k, v, scores_dtype):
        shift = q.shape[1] - k.shape[1] if mask_type.endswith("causal") else 0  # Top-left.
        sides = None if left < 0 else left - shift, None if right < 0 else right + shift
        out, lse = attend(q, k, v, self.scale, *sides, softcap=softcap, bias=bias, scores_dtype=scores_dtype)
        if q.requires_grad and mask_type == "no_mask" and bias is None and not softcap:
            # cuDNN gives the unfilled end of a tile scores of 0, whose weights overflow in the backward.
            zero_or_nan = 0 * (-lse.detach().min()).exp()
            if k.shape[1] % 128 == 64:
                q.register_hook(lambda grad: grad + zero_or_nan)
            if q.shape[1] == 1 and k.shape[1] % 64 == 0:
                k.register_hook(lambda grad: grad + zero_or_nan)
        return out, lse

    def attend_all(*qkv, scores_dtype=torch.float32):
        attend_one = partial(one, scores_dtype=scores_dtype)
        if layout == "thd":
            assert bias is None
            is_old = sys.modules["transformer_engine.pytorch.utils"].get_cudnn_version() < (9, 19)
            assert not (is_old and qkv[0].requires_grad and qkv[0].shape[-1] > 128), "its gradients are wrong"
            return each_sequence(attend_one, *qkv, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv)[
                0
            ]
        if layout == "sbhd":
            return attend_one(*(x.transpose(0, 1) for x in qkv))[0].transpose(0, 1)
        return attend_one(*qkv)[0]

    qkv = _as_cudnn_reads(*qkv)
    # cuDNN has no softcap.
    out = self.unfused_attention({}, *qkv, attend_all=attend_all) if softcap else attend_all(*qkv)
    return out.flatten(-2)


class DotProductAttention(torch.nn.Module):
    __init__ = real("transformer_engine", "DotProductAttention.__init__", _init)
    forward = real("transformer_engine", "DotProductAttention.forward", _forward)


TRANSFORMER_ENGINE = {
    "transformer_engine": {"__version__": "2.21.0"},
    "transformer_engine.pytorch": {"DotProductAttention": DotProductAttention},
    "transformer_engine.pytorch.utils": {"get_cudnn_version": lambda: (9, 19, 0)},
}
