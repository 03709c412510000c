"""Acting on a module once it is imported, without importing it."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(undo: ExitStack, name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback(module)` now if it is imported, or else right after it is, unless `undo` has closed."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    watcher = _Watcher(name, callback)
    sys.meta_path.insert(0, watcher)
    undo.callback(sys.meta_path.remove, watcher)


class _Watcher:
    """A finder that lets the others find its module, and then wraps the loader."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name, self.callback, self.searching = name, callback, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.callback)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self.loader, self.callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.callback(sys.modules[module.__spec__.name])
