"""Pickles name each class and function by its module. Those that have moved are found here."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any

# Each module of commit 5380346 that defined something public, or part of a public result, and its successor.
_MOVED = {
    "dispatch": "dispatch.entry",
    "environment": "utils.environment",
    "modules": "scope.modules",
    "parallel.apply": "parallel.plans.apply",
    "parallel.context": "parallel.attention.context",
    "parallel.gradients": "parallel.comm.gradients",
    "parallel.marks": "parallel.attention.marks",
    "parallel.plan": "parallel.plans.entries",
    "patching": "integrations.patching",
    "providers": "registry",
    "recording": "scope.recording",
    "scope": "scope.blocks",
    "tuning_file": "auto.tuning_file",
}


def restore_moved_names() -> None:
    """pickle imports the package before it looks for one of its modules, so this runs in time."""
    for stored, present in _MOVED.items():
        path = f"attention_dispatch.{stored}"
        module = sys.modules.setdefault(path, ModuleType(path))
        vars(module)["__getattr__"] = partial(_defined_in, f"attention_dispatch.{present}")


def _defined_in(path: str, name: str) -> Any:
    # Tools that walk `sys.modules` ask for names such as `__file__`, and must not set off a slow import.
    found = None if name.startswith("__") else getattr(importlib.import_module(path), name, None)
    if getattr(found, "__module__", None) != path:
        raise AttributeError(f"{path} does not define {name!r}")
    return found
