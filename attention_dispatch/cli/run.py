"""`attention-dispatch run`: Python's own way of starting a script, after `install()`."""

import argparse
import os
import runpy
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from attention_dispatch import install
from attention_dispatch.recording import Call, observing, summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--report", action="store_true", help="at exit, print where attention calls went")
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module's name")
    parser.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file, then its own arguments"
    )


def main(args: argparse.Namespace) -> int:
    script = args.script[0]
    if not args.is_module and not Path(script).exists():
        print(f"attention-dispatch run: error: there is no file {script}", file=sys.stderr)
        return 2
    install()
    sys.argv = list(args.script)
    sys.path[0] = os.getcwd() if args.is_module else str(Path(script).resolve().parent)
    with ExitStack() as stack:
        if args.report:
            # record()'s table, but from counts, which stay small over a long run, and from every thread.
            counts: Counter[Call] = Counter()
            stack.enter_context(observing(lambda call, _: counts.update([call]), all_threads=True))
            stack.callback(lambda: print(summary(counts), file=sys.stderr))
        if args.is_module:
            runpy.run_module(script, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(script, run_name="__main__")
    return 0
