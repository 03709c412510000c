"""diffusers' FlashAttention, xformers and Sage backends, on our drop-ins.

As its modules are imported, they note which libraries are installed and take their functions.
"""

import importlib
from contextlib import ExitStack
from functools import partial
from typing import Any

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.utils.aliasing import Alias, real_packages
from attention_dispatch.utils.import_hooks import when_imported
from attention_dispatch.utils.replacing import add

# Its name for each library, and the switch of that library's backends.
_NAMES = {
    "flash_attn": ("flash_attn", "_CAN_USE_FLASH_ATTN"),
    "flash_attn_interface": ("flash_attn_3", "_CAN_USE_FLASH_ATTN_3"),
    "xformers": ("xformers", "_CAN_USE_XFORMERS_ATTN"),
    "sageattention": ("sageattention", "_CAN_USE_SAGE_ATTN"),
}


def offer(undo: ExitStack, library: str, alias: Alias) -> None:
    """Tell diffusers of a library that has just been replaced."""
    target, version = alias.target, alias.version
    when_imported(undo, "diffusers.utils.import_utils", partial(_note_installed, undo, library, version))
    when_imported(undo, "diffusers.models.attention_dispatch", partial(_fill_backends, undo, library, target))
    if library == "xformers":
        for module, name in (("attention", "xops"), ("attention_processor", "xformers")):
            when_imported(undo, f"diffusers.models.{module}", partial(_set_package, undo, name, target))


@tolerating("diffusers does not know of the drop-ins, if it was imported before install()")
def _note_installed(undo: ExitStack, library: str, version: str, checks: Any) -> None:
    name = _NAMES[library][0]
    with real_packages():  # What `uninstall` goes back to. It may have seen only the drop-in.
        truth = checks._is_package_available(name)
    vars(checks)[f"_{name}_available"], vars(checks)[f"_{name}_version"] = truth
    add(undo, vars(checks), f"_{name}_available", True)
    add(undo, vars(checks), f"_{name}_version", version)
    forget = getattr(getattr(checks, f"is_{name}_version", None), "cache_clear", None)
    if forget is not None:
        forget()
        undo.callback(forget)


def _fill_backends(undo: ExitStack, library: str, target: str, backends: Any) -> None:
    ours = importlib.import_module(target)
    names: dict[str, Any]
    if library == "xformers":
        names = {"xops": ours.ops}
    elif library == "sageattention":
        names = {name: getattr(ours, name) for name in ours.__all__}
    else:
        prefix = _NAMES[library][0]
        names = {f"{prefix}_func": ours.flash_attn_func, f"{prefix}_varlen_func": ours.flash_attn_varlen_func}
    if library == "flash_attn":  # For its own context parallelism.
        for name in ("_wrapped_flash_attn_forward", "_wrapped_flash_attn_backward"):
            names[name] = getattr(ours.flash_attn_interface, name)
    for name, value in {**names, _NAMES[library][1]: True}.items():
        add(undo, vars(backends), name, value)


def _set_package(undo: ExitStack, name: str, target: str, module: Any) -> None:
    add(undo, vars(module), name, importlib.import_module(target))
