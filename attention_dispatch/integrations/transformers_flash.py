"""`attn_implementation="flash_attention_2"` and `"flash_attention_3"` in transformers, on our drop-ins.

It asks once whether a library is installed, and keeps the answer and the functions.
"""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.utils.import_hooks import when_imported
from attention_dispatch.utils.replacing import add, replace

_VERSIONS = {"flash_attn": 2, "flash_attn_interface": 3}
_CHECKS = "transformers.utils.import_utils"


def offer(undo: ExitStack, library: str, distribution: str) -> None:
    """Tell transformers of a library that has just been replaced."""
    if library in _VERSIONS:
        when_imported(undo, _CHECKS, partial(_ask_again, undo, library, distribution))
        functions = partial(_use_on_any_device, undo, _VERSIONS[library])
        when_imported(undo, "transformers.modeling_flash_attention_utils", functions)


def _ask_again(undo: ExitStack, library: str, distribution: str, checks: Any) -> None:
    table = getattr(checks, "PACKAGE_DISTRIBUTION_MAPPING", None)  # Later releases have a cached function.
    if table is not None:
        add(undo, table, library, [distribution, *table.get(library, [])])
    _forget_answers()
    undo.callback(_forget_answers)


def _forget_answers() -> None:
    for name, function in vars(sys.modules[_CHECKS]).items():
        if name.startswith(("is_flash_attn", "_package_distribution")) and hasattr(function, "cache_clear"):
            function.cache_clear()


@tolerating(None)  # Releases with no such table go by the metadata, and take the drop-ins on a GPU.
def _use_on_any_device(undo: ExitStack, version: int, functions: Any) -> None:
    """Without a GPU it would refuse the name, or download a kernel in its place."""
    needs = functions.FLASH_ATTENTION_COMPATIBILITY_MATRIX[version]
    implementation = f"flash_attention_{version}"

    def unload() -> bool:
        loaded = functions._loaded_implementation == implementation
        if loaded:
            functions._loaded_implementation = ""  # None would fail the models that name no implementation.
        return loaded

    replace(undo, functions, f"is_flash_attn_{version}_available", _yes)
    add(undo, needs, "general_availability_check", _yes)
    add(undo, needs, "supported_devices", (*needs["supported_devices"], (_yes, "cpu")))
    undo.callback(unload)
    if unload():
        functions.lazy_import_flash_attention(implementation)


def _yes(*args: Any, **kwargs: Any) -> bool:
    return True
