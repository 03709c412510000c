"""Transformer Engine's `DotProductAttention`."""

import inspect
from functools import lru_cache
from typing import Any

import torch

from attention_dispatch.backends.lowering.call import Answer, Call
from attention_dispatch.backends.lowering.library import Library
from attention_dispatch.request import Request


@lru_cache(maxsize=64)
def _layer(
    kind: Any, heads: int, kv_heads: int, head_dim: int, scale: float, dropout_p: float, _: bool
) -> Any:
    """The last argument is torch's deterministic switch, which a layer reads only when it is built."""
    # It stays in training mode, on which both its dropout and its backward depend.
    return kind(
        heads,
        head_dim,
        num_gqa_groups=kv_heads,
        attention_dropout=dropout_p,
        softmax_scale=scale,
        attn_mask_type="no_mask",
        attention_type="cross",
    )


class TransformerEngine(Library):
    ABILITIES = frozenset(
        {"open", "causal", "offset", "window", "two_sided", "varlen"}
        | {"keep", "bias", "dropout", "softcap", "grad"}
    )
    INSTALL = "pip install --no-build-isolation 'transformer-engine[pytorch]'"

    has_softcap = True  # From 2.21.

    def version(self) -> str:
        import transformer_engine
        from transformer_engine.pytorch import DotProductAttention

        self.kind = DotProductAttention
        self.has_softcap = "softcap" in inspect.signature(DotProductAttention.forward).parameters
        return transformer_engine.__version__

    def abilities(self, request: Request) -> frozenset[str]:
        return self.ABILITIES if self.has_softcap else self.ABILITIES - {"softcap"}

    def attend(self, call: Call, options: Any) -> Answer:
        window, sequences = call.window, call.sequences
        heads, head_dim = call.query.shape[-2:]
        if sequences is None:
            mask_type = "causal_bottom_right" if call.causal else "no_mask"
            square = call.query.shape[1] == call.key.shape[1]
            arguments: dict[str, Any] = {"qkv_format": "bshd"}
        else:
            mask_type = "padding_causal_bottom_right" if call.causal else "padding"
            square = sequences.q_lengths == sequences.k_lengths
            arguments = {
                "qkv_format": "thd",
                "cu_seqlens_q": sequences.q_offsets,
                "cu_seqlens_kv": sequences.k_offsets,
                "max_seqlen_q": max(sequences.q_lengths),
                "max_seqlen_kv": max(sequences.k_lengths),
            }
        if square:  # The alignments agree, and more of its kernels have top-left.
            mask_type = mask_type.removesuffix("_bottom_right")
        if call.bias is not None:
            arguments["core_attention_bias_type"] = "post_scale_bias"
            arguments["core_attention_bias"] = call.bias.contiguous()
        if call.softcap is not None:
            arguments["softcap"] = call.softcap
        sides = (-1, -1) if window is None else (-1 if window.left is None else window.left, window.right)
        settings = call.scale, call.dropout_p, torch.are_deterministic_algorithms_enabled()
        layer = _layer(self.kind, heads, call.key.shape[-2], head_dim, *settings)
        out = layer(*call.qkv, attn_mask_type=mask_type, window_size=sides, **arguments)
        return out.unflatten(-1, (heads, head_dim)), None


TRANSFORMER_ENGINE = TransformerEngine("transformer_engine")
