"""Answering the imports of another package with one of ours, while the real one stays within reach.

`sys.modules` has room for one module of a name. So the real package's modules wait there under a prefix, and
`real_packages` changes the two over.

Once a real package is loaded, `__import__` is wrapped for that package's late imports.
"""

import builtins
import importlib
import importlib.util
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple

from attention_dispatch.utils.import_hooks import WrappedLoader, find_elsewhere

_HIDDEN = "_replaced_"


class Alias(NamedTuple):
    """`target` is our package, and `distribution` and `version` are what pip would say of the real one.

    `guest` is a subpackage that another distribution installs there, and which stays real. `dependents` are
    packages that need the real one's private parts, or that could call back into us through ours.
    """

    target: str
    distribution: str
    version: str
    guest: str | None = None
    dependents: tuple[str, ...] = ()


_aliases: dict[str, Alias] = {}
_lock = threading.RLock()
_open_blocks = 0  # Of `real_packages`.
_wraps_import = False  # Whether `_import` is `builtins.__import__`, or lies under a later wrapper.
_next_import: Any = None


def add_alias(undo: ExitStack, name: str, alias: Alias) -> None:
    """Make `import name` give `alias.target`, until `undo` closes."""
    with real_packages():
        if not _aliases:
            sys.meta_path.insert(0, _FINDER)
        _aliases[name] = alias
    undo.callback(_remove_alias, name)


def _remove_alias(name: str) -> None:
    global _wraps_import
    with real_packages():
        alias = _aliases.pop(name)
        if alias.guest and alias.target in sys.modules:
            vars(sys.modules[alias.target]).pop(alias.guest, None)
        if not _aliases:
            sys.meta_path.remove(_FINDER)
            if builtins.__import__ is _import:
                builtins.__import__, _wraps_import = _next_import, False


@contextmanager
def real_packages() -> Iterator[None]:
    """Inside, imports and metadata are as without the aliases. That holds for every thread, so be brief."""
    global _open_blocks
    # The lock is not held in between: a thread that waits for it may hold the lock of a module that we need.
    with _lock:
        _open_blocks += 1
        if _open_blocks == 1 and _aliases:
            _show_real()
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0 and _aliases:
                _hide_real()


def _is_aliased(name: str) -> bool:
    root, _, rest = name.partition(".")
    return root in _aliases and rest.partition(".")[0] != _aliases[root].guest


def _show_real() -> None:
    for name in list(sys.modules):
        if _is_aliased(name):
            del sys.modules[name]
    for name in list(sys.modules):
        if name.startswith(_HIDDEN) and _is_aliased(name.removeprefix(_HIDDEN)):
            _move(name, name.removeprefix(_HIDDEN))
    for root in _aliases:
        _attach_guest(root)


def _hide_real() -> None:
    global _next_import, _wraps_import
    real = [name for name in list(sys.modules) if _is_aliased(name)]
    for root in _aliases:
        _attach_guest(root)
    for name in real:
        _move(name, _HIDDEN + name)
    if real and not _wraps_import:
        if builtins.__import__ is not _import:  # Another library may have put it back.
            _next_import, builtins.__import__ = builtins.__import__, _import
        _wraps_import = True


def _move(old: str, new: str) -> None:
    module = sys.modules[new] = sys.modules.pop(old)
    # torch.compile finds a function's globals by importing this name.
    if getattr(module, "__name__", None) == old:
        module.__name__ = new


def _attach_guest(root: str) -> None:
    """An import binds it only to the parent of the moment."""
    name = _aliases[root].guest
    parent, guest = sys.modules.get(root), sys.modules.get(f"{root}.{name}")
    if name and parent and guest:
        setattr(parent, name, guest)


@contextmanager
def _with_guest(root: str) -> Iterator[None]:
    _attach_guest(root)
    yield


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    """`__import__`, so that the imports inside a real package's functions still give its own modules."""
    importer = globals.get("__name__") if type(globals) is dict else None
    if type(importer) is str and (importer.startswith(_HIDDEN) or _is_dependent(importer)):
        wanted = importlib.util.resolve_name("." * level + name, globals.get("__package__"))
        if _is_aliased(wanted):
            module = sys.modules.get(_HIDDEN + wanted)
            if module is not None and fromlist and all(hasattr(module, each) for each in fromlist):
                return module
            if module is not None and not fromlist and not level:
                return sys.modules[_HIDDEN + wanted.partition(".")[0]]
            with real_packages():
                return _next_import(name, globals, locals, fromlist, level)
    return _next_import(name, globals, locals, fromlist, level)


def _is_dependent(name: str) -> bool:
    root = name.partition(".")[0]
    return root not in _aliases and any(root in alias.dependents for alias in _aliases.values())


class _Finder:
    """Finds the aliases' modules, and their distributions for `importlib.metadata`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        root, dot, rest = name.partition(".")
        if _open_blocks:
            return self._real_host(name) if name in _aliases and _aliases[name].guest else None
        if _is_dependent(name):
            spec = find_elsewhere(self, name, path)
            if spec is not None and spec.loader is not None:
                spec.loader = WrappedLoader(spec.loader, real_packages)  # type: ignore[assignment]
            return spec
        if root not in _aliases:
            return None
        alias = _aliases[root]
        if rest == alias.guest:
            real = find_elsewhere(self, root, None)
            return real and PathFinder.find_spec(name, list(real.submodule_search_locations or ()))
        if not _is_aliased(name):
            return None
        ours = importlib.util.find_spec(alias.target + dot + rest)
        if ours is not None:
            is_package = ours.submodule_search_locations is not None
            return ModuleSpec(name, self, origin=ours.origin, is_package=is_package)  # type: ignore[arg-type]
        # `importlib.util.find_spec` comes here too, and must get None.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(
                f"{name!r} is not part of attention-dispatch's drop-in for {root}, which has only attention; "
                f"to use the real {root}, leave it out of `replace`",
                name=name,
            )
        return None

    def _real_host(self, name: str) -> ModuleSpec | None:
        """A real package that is imported after its guest would never get that as an attribute."""
        guest = sys.modules.get(f"{name}.{_aliases[name].guest}")
        spec = None if guest is None else find_elsewhere(self, name, None)
        if spec is None:
            return None
        module = importlib.util.module_from_spec(spec)  # It gives a namespace package a loader.
        spec.loader = WrappedLoader(module.__loader__, partial(_with_guest, name))  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        root, dot, rest = module.__name__.partition(".")
        sys.modules[module.__name__] = importlib.import_module(_aliases[root].target + dot + rest)
        _attach_guest(root)

    def find_distributions(self, context: Any = None) -> list[Any]:
        from attention_dispatch.utils.distributions import matching  # Late: importlib.metadata is slow.

        aliases = {} if _open_blocks else _aliases
        return matching(context, [(each.distribution, each.version, name) for name, each in aliases.items()])


_FINDER = _Finder()
