"""FlashAttention 4."""

from typing import Any

import torch

from attention_dispatch.backends.flash import FLASH_FEATURES, call_flash
from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.library import Library, installed_version, wrong_gpu
from attention_dispatch.request import Request

# It compiles a kernel for each pair of sizes, for seconds. These are the ones that every GPU has.
_HEAD_DIMS = (64, 96, 128, 256)
_HOPPER_HEAD_DIMS = (64, 96, 128, 192, 256)
_DEEPSEEK_SIZES = (192, 128)


class Flash4(Library):
    KERNEL_FEATURES = FLASH_FEATURES | {"sinks", "lse_grad"}
    INSTALL = "pip install --pre flash-attn-4"

    def version(self) -> str:
        import flash_attn.cute

        self.module = flash_attn.cute
        return installed_version("flash-attn-4")  # Its `__version__` reads 0.0.0.

    def own_decline(self, request: Request) -> str | None:
        return None if 8 <= request.capability[0] <= 12 else wrong_gpu(request, "from Ampere to Blackwell")

    def kernel_features(self, request: Request) -> frozenset[str]:
        major = request.capability[0]
        if major == 8:
            return self.KERNEL_FEATURES - {"grad"}
        if major == 12 and request.needs_grad:
            deterministic = {"grad"} if torch.are_deterministic_algorithms_enabled() else set()
            return self.KERNEL_FEATURES - {"softcap", "sinks"} - deterministic
        return self.KERNEL_FEATURES

    def head_sizes(self, request: Request) -> tuple[int, int]:
        major = request.capability[0]
        if (request.head_dim, request.value_dim) == _DEEPSEEK_SIZES and 9 <= major <= 11:
            return _DEEPSEEK_SIZES
        sizes = _HOPPER_HEAD_DIMS if major == 9 else _HEAD_DIMS
        size = min(size for size in sizes if size >= max(request.head_dim, request.value_dim))
        return size, size

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        return call_flash(self.module, call, None, learnable_sink=call.sinks, return_lse=call.want_lse)


FLASH_4 = Flash4("flash_4")
