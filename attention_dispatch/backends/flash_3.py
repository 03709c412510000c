"""FlashAttention 3, from the full package or from the forward-only wheel."""

import importlib
import importlib.util
import inspect
from typing import Any

import torch

from attention_dispatch.backends.flash import FLASH_FEATURES, call_flash
from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.library import Library, installed_version, wrong_gpu
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.request import Request

# A build that leaves a feature out raises only when it is called.
_BUILD_FLAGS = {
    "BACKWARD": {"grad"},
    "LOCAL": {"window", "two_sided"},
    "SOFTCAP": {"softcap"},
    "VARLEN": {"varlen"},
}
_HEAD_DIMS = (64, 96, 128, 192, 256)


class Flash3(Library):
    KERNEL_FEATURES = FLASH_FEATURES
    INSTALL = "pip install fa3-fwd  # forward only; to train, build hopper/ in Dao-AILab/flash-attention"
    TRACEABLE = True

    has_ampere = True
    max_deterministic_head_dim = 192

    def version(self) -> str:
        full = importlib.util.find_spec("flash_attn_interface") is not None
        prefix, distribution = ("flash_attn", "flash_attn_3") if full else ("fa3_fwd", "fa3-fwd")
        self.module = importlib.import_module(f"{prefix}_interface")
        left_out = set()
        if importlib.util.find_spec(f"{prefix}_config") is not None:
            flags = importlib.import_module(f"{prefix}_config").CONFIG["build_flags"]
            left_out = {name.partition("_DISABLE_")[2].upper() for name, is_set in flags.items() if is_set}
        self.KERNEL_FEATURES = FLASH_FEATURES.difference(*(_BUILD_FLAGS.get(flag, ()) for flag in left_out))
        self.DTYPES = (torch.bfloat16,) if "FP16" in left_out else HALF
        sizes = [size for size in _HEAD_DIMS if f"HDIM{size}" not in left_out]
        self.MAX_HEAD_DIM = max(sizes)
        # A head is rounded up to a size that was built, and the kernel for 256 can't be deterministic.
        self.max_deterministic_head_dim = max([size for size in sizes if size < 256], default=0)
        self.has_ampere = not left_out & {"SM8X", "SM80"}
        # Up to 2.8.3 it had no way to ask for the LSE, and no custom operators.
        self.TRACEABLE = "return_attn_probs" in inspect.signature(self.module.flash_attn_func).parameters
        if not self.TRACEABLE:
            self.KERNEL_FEATURES -= {"lse"}
        return installed_version(distribution) + ("" if full else " (fa3-fwd)")

    def own_decline(self, request: Request) -> str | None:
        major = request.capability[0]
        if major != 9 and not (major == 8 and self.has_ampere):
            return wrong_gpu(request, "from Ampere to Hopper" if self.has_ampere else "a Hopper")
        limit = self.max_deterministic_head_dim
        wide = max(request.head_dim, request.value_dim) > limit
        if wide and request.needs_grad and torch.are_deterministic_algorithms_enabled():
            return f"it has no deterministic backward for head sizes over {limit}; use provider 'auto'"
        return None

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        flag = {"return_attn_probs": True} if call.want_lse else {}
        result = call_flash(self.functions(options), call, -1, **flag)
        return (result[0], result[1]) if isinstance(result, tuple) else (result, None)


FLASH_3 = Flash3("flash_3")
