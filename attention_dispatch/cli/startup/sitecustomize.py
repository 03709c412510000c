"""Starts the dispatcher when this process imports torch. `run` puts this folder on PYTHONPATH.

Any Python 3 under the command runs this file, so it keeps to old syntax and to the standard library.
`cli/launch.py` sets the variables.
"""

import atexit
import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False  # Importing typing would slow every start.
if TYPE_CHECKING:
    from typing import Any

_PACKAGE = "attention_dispatch"
_HERE = os.path.dirname(os.path.abspath(__file__))


def _listed(variable: str) -> "list[str]":
    return os.environ.get(variable, "").split()


class _Finder:
    """Waits for torch, or for a module that must find the dispatcher ready. Until then it imports nothing."""

    def __init__(self) -> None:
        rows = [row.split(":") for row in _listed("_ATTN_RUN_DROP_INS")]
        self.drop_ins = {name: (distribution, version) for name, distribution, version in rows}
        self.awaited = {"torch", _PACKAGE, *_listed("_ATTN_RUN_AWAITED")}
        self.starting = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if self.starting:
            return self.find_real(name, path) if name == _PACKAGE else None
        spec = self.find_real(name, path) if name in self.awaited else None
        if name in self.drop_ins and self.find_real(_PACKAGE):
            spec = ModuleSpec(name, None, origin=_PACKAGE, is_package=True)
        elif spec is None or spec.loader is None:
            return None
        spec.loader = _Loader(self, spec.loader)  # type: ignore[assignment]
        return spec

    def find_real(self, name: str, path: "Any" = None) -> "ModuleSpec | None":
        if name == _PACKAGE and sys.prefix == os.environ.get("_ATTN_RUN_PREFIX"):
            # The copy that `run` came from, which may be a clone that is not installed.
            return PathFinder.find_spec(name, [os.path.normpath(os.path.join(_HERE, "..", "..", ".."))])
        later = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        return next(filter(None, (finder.find_spec(name, path, None) for finder in later)), None)

    def find_distributions(self, context: "Any" = None) -> "list[Any]":
        if self.starting or not self.drop_ins or list(getattr(context, "path", sys.path)) != sys.path:
            return []
        wanted = (getattr(context, "name", None) or "").lower().replace("-", "_")
        found = [(name, *row) for name, row in self.drop_ins.items() if wanted in ("", row[0])]
        return [_distribution(*row) for row in found if self.find_real(_PACKAGE)]

    def start(self) -> None:
        if self.starting:
            return
        self.starting = True
        try:
            importlib.import_module("torch")
        except BaseException:
            self.starting = False  # The script may mend that, and try again.
            raise
        try:
            process = importlib.import_module(_PACKAGE + ".cli.process")
        except Exception as error:  # Another environment, which lacks the package or has too old a torch.
            _say(f"{sys.executable} keeps SDPA, as it can't import {_PACKAGE} ({error}); install it there")
            return
        finally:
            sys.meta_path.remove(self)
        process.start()


class _Loader:
    """Starts the dispatcher, and then imports its module in the ordinary way."""

    def __init__(self, finder: _Finder, real: "Any") -> None:
        self.finder, self.real = finder, real

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.real, name)

    def create_module(self, spec: ModuleSpec) -> "Any":
        self.finder.start()
        module = importlib.import_module(spec.name)
        self.spec = module.__spec__
        return module

    def exec_module(self, module: "Any") -> None:
        module.__spec__ = self.spec  # Python has just put ours there.


def _distribution(package: str, name: str, version: str) -> "Any":
    from importlib.metadata import Distribution

    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {"METADATA": metadata, "top_level.txt": package + "\n", "RECORD": ""}

    class DropIn(Distribution):
        def read_text(self, filename: str) -> "str | None":
            return files.get(filename)

        def locate_file(self, path: "Any") -> "Any":
            return os.path.join(_HERE, path)

    return DropIn()


def _say(message: str) -> None:
    print("attention-dispatch: " + message, file=sys.stderr)


def _is_empty(descriptor: int, name: str) -> bool:
    """Whether the socket of `reporting/first_call.py` got no word. False if the command has closed it."""
    import select
    import socket

    try:
        with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_DGRAM) as inbox:
            is_ours = inbox.getsockname() == b"\0" + name.encode()
            return is_ours and not select.select([inbox], [], [], 0)[0]
    except (OSError, ValueError):
        return False


def _tell_if_no_report(pid: str, descriptor: str, name: str) -> None:
    if pid == str(os.getpid()) and _is_empty(int(descriptor), name):
        _say(
            "no attention call reached the dispatcher. Under 'auto', nn.Transformer makes none on its "
            "inference fast path; for flash-attn, xformers or SageAttention, pass --replace all."
        )


def _run_the_users_own() -> None:
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)  # Python looks for it there.


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if os.environ.get("_ATTN_RUN_REPORT"):
        atexit.register(_tell_if_no_report, *os.environ["_ATTN_RUN_REPORT"].split(":"))
    _finder = _Finder()
    sys.meta_path.insert(0, _finder)
    if "torch" in sys.modules:  # By a .pth file.
        _finder.start()
    _run_the_users_own()
