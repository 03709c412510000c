"""`attention-dispatch run`: Python's own way of starting a script, after `install()`."""

import argparse
import multiprocessing
import os
import runpy
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from attention_dispatch import install
from attention_dispatch.scope.recording import Call, observing, summary
from attention_dispatch.utils.paths import typed_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", action="store_true", help="at exit, print where attention calls went")
    add_script_arguments(parser)


def add_script_arguments(parser: argparse.ArgumentParser, required: bool = True) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    script = parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, then its own arguments"
    )
    script.required = required


def main(args: argparse.Namespace) -> int:
    if reports_missing_script(args, "run"):
        return 2
    install()
    # multiprocessing hands this dict on to every child.
    multiprocessing.current_process()._config["attention_dispatch"] = _Installed()  # type: ignore[attr-defined]
    with ExitStack() as stack:
        if args.report:
            # record()'s table, but from counts, which stay small over a long run, and from every thread.
            counts: Counter[Call] = Counter()
            stack.enter_context(observing(lambda call, _: counts.update([call]), all_threads=True))
            stack.callback(lambda: print(summary(counts), file=sys.stderr))
        run_script(args)
    return 0


def reports_missing_script(args: argparse.Namespace, command: str) -> bool:
    missing = not args.is_module and not typed_path(args.script[0]).exists()
    if missing:
        print(f"attention-dispatch {command}: error: there is no file {args.script[0]}", file=sys.stderr)
    return missing


def run_script(args: argparse.Namespace) -> None:
    script = os.path.expanduser(args.script[0])
    sys.argv = [script, *args.script[1:]]
    sys.path[0] = os.getcwd() if args.is_module else str(Path(script).resolve().parent)
    if args.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(script, run_name="__main__")


class _Installed:
    """Unpickling it calls `install()`, so that the workers of `torch.multiprocessing.spawn` dispatch too."""

    def __getstate__(self) -> bool:
        return True

    def __setstate__(self, _: bool) -> None:
        install()
