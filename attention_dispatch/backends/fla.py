"""flash-linear-attention's softmax attention, which is always causal."""

from typing import Any

from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.library import Library
from attention_dispatch.request import Request


class Fla(Library):
    KERNEL_FEATURES = frozenset({"causal", "window", "varlen", "sinks", "grad"})
    INSTALL = "pip install fla-core"
    HEAD_DIM_STEP = 16
    LINEAR = "attention_dispatch.linear.fla"

    def version(self) -> str:
        import fla
        from fla.ops.attn import parallel_attn

        self.parallel_attn = parallel_attn
        return fla.__version__

    def own_decline(self, request: Request) -> str | None:
        # There it picks tiles that need 256 KiB of shared memory, and the GPU has 227.
        if request.capability[0] in (9, 10) and max(request.head_dim, request.value_dim) > 128:
            return "on this GPU its kernel can't launch with a head size over 128; use provider 'auto'"
        return super().own_decline(request)

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        assert call.window is not None
        sequences, left = call.sequences, call.window.left
        out = self.parallel_attn(
            *(call.qkv if sequences is None else (x[None] for x in call.qkv)),
            scale=call.scale,
            window_size=None if left is None else left + 1,
            cu_seqlens=None if sequences is None else sequences.q_offsets,
            sink_bias=call.sinks,
        )
        return out if sequences is None else out[0], None


FLA = Fla("fla")
