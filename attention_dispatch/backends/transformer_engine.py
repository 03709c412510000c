"""Transformer Engine's `DotProductAttention`."""

import inspect
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.backends.flash import as_sequences
from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.library import Library
from attention_dispatch.request import Request

_CUDNN_TILE_KEYS = 128


@lru_cache(maxsize=64)
def _layer(kind: Any, heads: int, kv_heads: int, head_dim: int, scale: float, _: bool) -> Any:
    """The last argument is torch's deterministic switch, which a layer reads only when it is built."""
    # It stays in training mode, on which its backward depends.
    unmasked = {"attn_mask_type": "no_mask", "attention_type": "cross"}
    layer = kind(heads, head_dim, num_gqa_groups=kv_heads, softmax_scale=scale, **unmasked)
    # What no fused kernel takes goes to plain torch ops, which would round the scores to 16 bits.
    layer.unfused_attention.register_forward_pre_hook(_in_float32)
    return layer


def _in_float32(module: torch.nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.float() if isinstance(x, Tensor) else x for x in args)


def _contiguous(x: Tensor) -> Tensor:
    """It guesses a layout from addresses, and cuDNN then reads by that layout and not by the strides."""
    if x.storage_offset() or not x.is_contiguous():
        return x.clone(memory_format=torch.contiguous_format)
    return x.view(-1).view(x.shape)  # The guess compares the strides of sizes of 1 too.


class TransformerEngine(Library):
    # No dropout: cuDNN gives groups of four queries the same draws.
    KERNEL_FEATURES = frozenset(
        {"open", "causal", "offset", "window", "two_sided", "varlen", "keep", "bias", "softcap", "grad"}
    )
    INSTALL = "pip install --no-build-isolation 'transformer-engine[pytorch]'"

    trains_wide_heads = True

    def version(self) -> str:
        import transformer_engine
        from transformer_engine.pytorch import DotProductAttention
        from transformer_engine.pytorch.utils import get_cudnn_version

        self.kind = DotProductAttention
        has_softcap = "softcap" in inspect.signature(DotProductAttention.forward).parameters  # From 2.21.
        self.KERNEL_FEATURES = type(self).KERNEL_FEATURES - (set() if has_softcap else {"softcap"})
        # It prefers the system's cuDNN to torch's. Gradients of sequences are wrong on 9.14, right on 9.19.
        self.trains_wide_heads = get_cudnn_version() >= (9, 19)
        return transformer_engine.__version__

    def own_decline(self, request: Request) -> str | None:
        wide = max(request.head_dim, request.value_dim) > 128
        if wide and request.needs_grad and request.capability == (9, 0) and not self.trains_wide_heads:
            return "its cuDNN gets gradients wrong for head sizes over 128; upgrade that to 9.19 or newer"
        return super().own_decline(request)

    def head_sizes(self, request: Request) -> tuple[int, int]:
        # Only at 256 does it know that FlashAttention 3's widest kernel has no deterministic backward.
        sizes = super().head_sizes(request)
        return (256, 256) if sizes[0] > 192 else sizes

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in call.qkv)
        # Where a row's scores are all very low, cuDNN's backward for calls with no mask can give NaN.
        if trains and call.sequences is None and call.bias is None and not call.causal:
            if call.key.shape[1] % _CUDNN_TILE_KEYS:  # In dQ, from the unfilled end of the last tile.
                return self._call(as_sequences(call)).unflatten(0, call.query.shape[:2]), None
            if call.query.shape[1] == 1:  # In dK and dV.
                return self._call(call._replace(query=call.query.expand(-1, 2, -1, -1)))[:, :1], None
        return self._call(call), None

    def _call(self, call: LibraryCall) -> Tensor:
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
            arguments["core_attention_bias"] = _contiguous(call.bias)
        if call.softcap is not None:
            arguments["softcap"] = call.softcap
        sides = (-1, -1) if window is None else (-1 if window.left is None else window.left, window.right)
        settings = call.scale, torch.are_deterministic_algorithms_enabled()
        layer = _layer(self.kind, heads, call.key.shape[-2], head_dim, *settings)
        out = layer(*map(_contiguous, call.qkv), attn_mask_type=mask_type, window_size=sides, **arguments)
        return out.to(call.query.dtype).unflatten(-1, (heads, head_dim))


TRANSFORMER_ENGINE = TransformerEngine("transformer_engine")
