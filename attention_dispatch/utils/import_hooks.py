"""Acting on a module as it is imported, without importing it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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


def find_elsewhere(finder: object, name: str, path: Any) -> ModuleSpec | None:
    """What the finders after this one make of a name."""
    finders: list[Any] = sys.meta_path
    later = finders[finders.index(finder) + 1 :]
    specs = (each.find_spec(name, path, None) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


class _Watcher:
    """A finder that lets the others find its module, and then wraps the loader."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = find_elsewhere(self, name, path) if name == self.name else None
        if spec is not None and spec.loader is not None:
            spec.loader = WrappedLoader(spec.loader, self._then_call)  # type: ignore[assignment]
        return spec

    @contextmanager
    def _then_call(self) -> Iterator[None]:
        yield
        self.callback(sys.modules[self.name])


class WrappedLoader:
    """Runs a module's code inside a `block()`."""

    def __init__(self, loader: Any, block: Callable[[], AbstractContextManager[None]]) -> None:
        self.loader, self.block = loader, block

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        with self.block():
            self.loader.exec_module(module)
