"""Pickles name each class and function by its module. Those that have moved are found here."""

import pkgutil
import sys
from types import ModuleType

# By the module that a pickle of commit 5380346 names: the present module, and the names.
_MOVED = {
    "dispatch": ("dispatch.entry", "attention_dispatch", "explain"),
    "modules": ("scope.modules", "_ScopedForward", "ProviderHandle"),
    "providers": ("registry", "AttentionProvider"),
    "scope": ("scope.blocks", "attention_provider"),
}


def restore_moved_names() -> None:
    """pickle imports the package before it looks for one of its modules, so this runs in time."""
    for stored, (present, *names) in _MOVED.items():
        path = f"attention_dispatch.{stored}"
        module = sys.modules.setdefault(path, ModuleType(path))
        for name in names:
            setattr(module, name, pkgutil.resolve_name(f"attention_dispatch.{present}:{name}"))
