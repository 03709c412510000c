"""FlashAttention 2."""

from typing import Any

import torch

from attention_dispatch.backends.lowering.call import Answer, LibraryCall, Sequences
from attention_dispatch.backends.lowering.library import Library
from attention_dispatch.request import Request

FLASH_FEATURES = frozenset(
    {"open", "causal", "offset", "window", "two_sided", "varlen", "softcap", "lse", "grad"}
)


def call_flash(functions: Any, call: LibraryCall, no_limit: int | None = -1, **own: Any) -> Any:
    """Makes the call that versions 2, 3 and 4 share. They order their arguments differently."""
    left, right = (None, None) if call.window is None or call.window.left is None else call.window
    arguments = {
        "softmax_scale": call.scale,
        "causal": call.causal,
        "window_size": (no_limit, no_limit) if left is None else (left, right),
        "softcap": call.softcap or 0.0,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        **own,
    }
    if call.sequences is None:
        return functions.flash_attn_func(*call.qkv, **arguments)
    return functions.flash_attn_varlen_func(
        *call.qkv,
        cu_seqlens_q=call.sequences.q_offsets,
        cu_seqlens_k=call.sequences.k_offsets,
        max_seqlen_q=max(call.sequences.q_lengths),
        max_seqlen_k=max(call.sequences.k_lengths),
        **arguments,
    )


def as_sequences(call: LibraryCall) -> LibraryCall:
    """A batched call as a variable-length one, with a sequence for each row of the batch."""
    batch, q_len, k_len = call.query.shape[0], call.query.shape[1], call.key.shape[1]
    q_offsets, k_offsets = (
        torch.arange(0, (batch + 1) * length, length, dtype=torch.int32, device=call.query.device)
        for length in (q_len, k_len)
    )
    query, key, value = (x.flatten(0, 1) for x in call.qkv)
    sequences = Sequences([q_len] * batch, [k_len] * batch, q_offsets, k_offsets)
    return call._replace(query=query, key=key, value=value, sequences=sequences)


class Flash2(Library):
    KERNEL_FEATURES = FLASH_FEATURES | {"dropout"}
    INSTALL = "pip install flash-attn --no-build-isolation"
    TRACEABLE = True

    def version(self) -> str:
        # FlashAttention 4 installs into `flash_attn` too, so the package's import proves nothing.
        import flash_attn.flash_attn_interface

        self.module = flash_attn.flash_attn_interface
        return flash_attn.__version__

    def kernel_features(self, request: Request) -> frozenset[str]:
        if not request.dropout_p:
            return self.KERNEL_FEATURES
        # With dropout it raises on softcap, and returns the LSE only beside the whole matrix of weights.
        ruled_out = {"softcap", "lse"}
        wide = max(request.head_dim, request.value_dim) > 192
        if wide and request.capability not in ((8, 0), (9, 0)):
            ruled_out.add("grad")  # That backward needs more shared memory than these GPUs have.
        return self.KERNEL_FEATURES - ruled_out

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        functions = self.functions(options)
        result = call_flash(functions, call, dropout_p=call.dropout_p, return_attn_probs=call.want_lse)
        return (result[0], result[1]) if call.want_lse else (result, None)


class Flash2Varlen(Flash2):
    """Sends every call to the variable-length function, masked or not."""

    TRACEABLE = False

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        if call.sequences is not None:
            return super().attend(call, options)
        out, lse = super().attend(as_sequences(call), options)
        rows = call.query.shape[:2]
        return out.unflatten(0, rows), None if lse is None else lse.unflatten(1, rows).transpose(0, 1)


FLASH = Flash2("flash")
VARLEN = Flash2Varlen("flash_varlen")
