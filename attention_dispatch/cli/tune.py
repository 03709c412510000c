"""`attention-dispatch tune`: run a script, and save the fastest provider for each call that it made."""

import argparse
import itertools
import shlex
from contextlib import suppress

from attention_dispatch import install
from attention_dispatch.cli import run
from attention_dispatch.cli.arguments import at_least, output_file
from attention_dispatch.scope.recording import observing
from attention_dispatch.tuning.tuner import DEFAULT_PATH, tune


class _Enough(BaseException):
    """Stops the script. Its own `except Exception` lets this through."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=output_file, metavar="FILE", help=f"default: ATTN_TUNING_FILE, or else {DEFAULT_PATH}")
    add(
        "--max-error", type=float, default=0.0, metavar="E",
        help="the relative error that a lossy provider may have, such as 0.05; default: exact providers only",
    )  # fmt: skip
    add(
        "--providers", action="append", metavar="NAMES",
        help="as in triton,flex or fp8:qk=fp8; may be repeated; default: every usable one",
    )  # fmt: skip
    add("--max-calls", type=at_least(1), metavar="N", help="stop the script after N attention calls")
    run.add_script_arguments(parser)


def main(args: argparse.Namespace) -> int:
    if run.reports_missing_script(args, "tune"):
        return 2
    install()
    with tune(args.out, max_error=args.max_error, providers=args.providers) as tuning:
        _run_until_enough(args)
    print(tuning)
    print(f"\nTo follow it, set ATTN_TUNING_FILE={shlex.quote(str(tuning.path))}")
    return 0


def _run_until_enough(args: argparse.Namespace) -> None:
    seen = itertools.count(1)

    def stop_when_enough(*_: object) -> None:
        if args.max_calls is not None and next(seen) >= args.max_calls:
            raise _Enough

    try:
        with suppress(_Enough), observing(stop_when_enough):
            run.run_script(args)
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise
