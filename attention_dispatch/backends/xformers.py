"""xformers' memory-efficient attention."""

from typing import Any

import torch

from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.library import Library, wrong_gpu
from attention_dispatch.backends.lowering.tensors import HALF, past_32_bits, round_up
from attention_dispatch.request import Request

# It passes a call on to FlashAttention or to torch's efficient kernel, and only one has each of these.
_FLASH_ONLY = frozenset({"window", "two_sided"})
_EFFICIENT_ONLY = frozenset({"keep", "bias", "bias_grad"})
_BOTH = frozenset({"open", "causal", "offset", "varlen", "dropout", "lse", "grad"})


def _uses_flash(request: Request) -> bool:
    narrow = max(request.head_dim, request.value_dim) <= (192 if request.dropout_p else 256)
    return request.dtype in HALF and request.capability >= (8, 0) and narrow


class Xformers(Library):
    KERNEL_FEATURES = _BOTH | _FLASH_ONLY | _EFFICIENT_ONLY
    INSTALL = "pip install xformers  # from 0.0.36, with mslk from PyTorch's package index"
    DTYPES = (*HALF, torch.float32)
    MAX_HEAD_DIM = 65536

    def version(self) -> str:
        import xformers.ops

        # It still imports, and then refuses every call. From 0.0.36 there is no extension to load.
        if xformers._cpp_lib._cpp_library_load_exception is not None:
            raise ImportError(
                "its extension was built for another CUDA or torch; see: python -m xformers.info"
            )
        # From 0.0.36 these come from `mslk`. Without it, reading them says which build to install.
        self.with_autograd = xformers.ops.memory_efficient_attention
        self.with_lse = xformers.ops.memory_efficient_attention_forward_requires_grad
        self.biases = xformers.ops.fmha.attn_bias
        return xformers.__version__

    def own_decline(self, request: Request) -> str | None:
        if request.capability < (5, 0):
            return wrong_gpu(request, "Maxwell or newer")
        if request.dtype == torch.bfloat16 and request.capability < (8, 0):
            return wrong_gpu(request, "Ampere or newer for bfloat16")
        if request.capability > (9, 0) and not _uses_flash(request):
            return wrong_gpu(request, "up to Hopper for this dtype and head size")
        return past_32_bits(request.qkv)

    def kernel_features(self, request: Request) -> frozenset[str]:
        built_in = self.KERNEL_FEATURES if _uses_flash(request) else self.KERNEL_FEATURES - _FLASH_ONLY
        if request.capability > (9, 0):
            built_in -= _EFFICIENT_ONLY
        if request.needs_grad or request.dropout_p:
            return built_in - {"lse"}
        if request.return_lse or request.sinks is not None:
            return built_in - {"varlen"}  # The layout of that LSE depends on the kernel that it picks.
        return built_in

    def head_sizes(self, request: Request) -> tuple[int, int]:
        if _uses_flash(request):
            return super().head_sizes(request)
        return round_up(request.head_dim, 8), round_up(request.value_dim, 8)

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        query, key, value = call.qkv if call.sequences is None else (x[None] for x in call.qkv)
        batch, q_len, heads, _ = query.shape
        bias = self._mask(call) if call.bias is None else call.bias.expand(batch, heads, -1, -1)
        if call.bias is not None and call.bias.requires_grad and not query.requires_grad:
            query = query.detach().requires_grad_()  # It looks only at q, k and v before it skips autograd.
        group = heads // key.shape[2]
        # Its own form of grouped heads copies nothing, but has no backward.
        plain = call.bias is None and not call.want_lse and not call.dropout_p
        if group > 1 and plain and not any(x.requires_grad for x in call.qkv):
            query = query.unflatten(2, (-1, group))
            key, value = (x[:, :, :, None].expand(-1, -1, -1, group, -1) for x in (key, value))
        elif group > 1:
            key, value = (x.repeat_interleave(group, 2) for x in (key, value))
        if call.want_lse:
            out, lse = self.with_lse(query, key, value, attn_bias=bias, scale=call.scale)
            return out, lse[..., :q_len]
        out = self.with_autograd(query, key, value, attn_bias=bias, p=call.dropout_p, scale=call.scale)
        out = out.flatten(2, -2)
        return out if call.sequences is None else out[0], None

    def _mask(self, call: LibraryCall) -> Any:
        window = call.window
        if call.sequences is not None:
            lengths = call.sequences[:2]
            blocks = self.biases.BlockDiagonalMask.from_seqlens(*lengths, device=call.query.device)
            if window is None:
                return blocks
            if window.left is None:
                return blocks.make_causal_from_bottomright()
            return blocks.make_local_attention_from_bottomright(window.left + 1)
        if window is None:
            return None
        if window.left is None:
            return self.biases.LowerTriangularFromBottomRightMask()
        return self.biases.LocalAttentionFromBottomRightMask(window.left, window.right)


XFORMERS = Xformers("xformers")
