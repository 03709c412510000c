"""Transformer Engine's `DotProductAttention`: causal and sequence-first unless told otherwise."""

import torch

from tests.adapters.stand_ins.core import attend, each_sequence, real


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
    self.dropout_p, self.scale = attention_dropout, softmax_scale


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

    def one(q, k, v):
        shift = q.shape[1] - k.shape[1] if mask_type.endswith("causal") else 0  # Top-left.
        sides = None if left < 0 else left - shift, None if right < 0 else right + shift
        dropout_p = self.dropout_p if self.training else 0.0
        return attend(q, k, v, self.scale, *sides, softcap=softcap, bias=bias, dropout_p=dropout_p)

    if layout == "thd":
        assert bias is None
        out, _ = each_sequence(one, *qkv, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv)
    elif layout == "sbhd":
        out = one(*(x.transpose(0, 1) for x in qkv))[0].transpose(0, 1)
    else:
        out, _ = one(*qkv)
    return out.flatten(-2)


class DotProductAttention(torch.nn.Module):
    __init__ = real("transformer_engine", "DotProductAttention.__init__", _init)
    forward = real("transformer_engine", "DotProductAttention.forward", _forward)


TRANSFORMER_ENGINE = {
    "transformer_engine": {"__version__": "2.21.0"},
    "transformer_engine.pytorch": {"DotProductAttention": DotProductAttention},
}
