"""`attention-dispatch tune`: run a script, and save the fastest provider for each call that it made.

With no script, the calls are the benchmark's everyday ones.
"""

import argparse
import itertools
import shlex
import sys
from contextlib import suppress

import torch

from attention_dispatch import install
from attention_dispatch.bench import softmax, workloads
from attention_dispatch.cli import run
from attention_dispatch.cli.arguments import at_least, output_file
from attention_dispatch.conformance import candidates
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.recording import observing
from attention_dispatch.tuning.tuner import DEFAULT_PATH, tune
from attention_dispatch.utils.environment import choose_device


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
    run.add_script_arguments(parser, required=False)


def main(args: argparse.Namespace) -> int:
    if not args.script and (args.is_module or args.max_calls or args.max_error):
        raise InvalidArguments(
            "-m, --max-calls and --max-error are about a model's own calls; name its script"
        )
    if args.script and run.reports_missing_script(args, "tune"):
        return 2
    install()
    with tune(args.out, max_error=args.max_error, providers=args.providers) as tuning:
        if args.script:
            _run_until_enough(args)
        else:
            _make_everyday_calls()
    print(tuning)
    print(f"\nTo follow it, set ATTN_TUNING_FILE={shlex.quote(str(tuning.path))}")
    return 0


def _make_everyday_calls() -> None:
    """Each for inference, and with more than one query for training too. A CPU gets smaller ones."""
    device = choose_device(None)
    for workload in workloads.GROUPS["everyday" if device.type == "cuda" else "small"]:
        trial = softmax.prepare(workload, candidates.parse(["auto"]), device)
        for trains in (False, True) if workload.shape[2] > 1 else (False,):
            try:
                trial.contenders[-1].attend(*[x.detach().requires_grad_(trains) for x in trial.inputs])
            except torch.OutOfMemoryError:
                print(f"{workload.name} is left out: it does not fit this GPU", file=sys.stderr)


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
