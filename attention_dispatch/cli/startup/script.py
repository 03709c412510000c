"""Runs `[-m] SCRIPT ARGUMENTS...` as `python` does, and then ends the measuring of `tune` or `audit`.

An exit handler would be too late for that: it can start no thread, and our kernels compile in threads.
"""

import builtins
import importlib
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType


def _run(words: list[str]) -> None:
    # Unlike `runpy.run_path`, this leaves the script as `__main__`, where pickle looks for its classes.
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]  # What `python -m` itself calls.
    path = os.path.join(os.getcwd(), words[0])
    if words[0] == "-m":
        sys.argv = ["-m", *words[2:]]
        _search_first(os.getcwd())
        run_as_main(words[1])
    elif os.path.isdir(path) or path.endswith((".zip", ".pyz")):
        sys.argv = words
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
    else:
        sys.argv = words
        _search_first(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None)
        exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _search_first(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)


if __name__ == "__main__":
    _this = sys.modules[__name__]
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(os.path.realpath(__file__))]
    try:
        _run(sys.argv[1:])
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
    sys.exit(importlib.import_module("attention_dispatch.cli.process").finish())
