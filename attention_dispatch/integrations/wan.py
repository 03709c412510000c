"""Wan's video models, on our drop-ins.

Wan prefers FlashAttention 3, and takes `[0]` of the `(out, lse)` that it once returned. It now returns `out`
alone, as does the drop-in. No one value suits both, but Wan's branch for FlashAttention 2 is the same call.
"""

from contextlib import ExitStack
from functools import partial
from types import ModuleType

from attention_dispatch.utils.import_hooks import when_imported
from attention_dispatch.utils.replacing import add

MODULE = "wan.modules.attention"


def offer(undo: ExitStack, library: str) -> None:
    """Tell Wan of a library that has just been replaced."""
    if library == "flash_attn_interface":
        when_imported(undo, MODULE, partial(_prefer_flash_2, undo))


def _prefer_flash_2(undo: ExitStack, attention: ModuleType) -> None:
    if not (
        getattr(attention, "FLASH_ATTN_3_AVAILABLE", False) and _has_ours(attention, "flash_attn_interface")
    ):
        return
    from attention_dispatch.drop_in import flash_attn  # Late: `install` alone loads no drop-in.

    # These calls were ours, so they stay ours even if `flash_attn` is not replaced.
    switch = {"flash_attn": flash_attn, "FLASH_ATTN_2_AVAILABLE": True, "FLASH_ATTN_3_AVAILABLE": False}
    for name, value in switch.items():
        add(undo, vars(attention), name, value)


def _has_ours(module: ModuleType, library: str) -> bool:
    return getattr(getattr(module, library, None), "__name__", "").startswith("attention_dispatch.")
