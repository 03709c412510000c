"""`attention-dispatch verify`."""

import argparse
import sys
import time

import torch

from attention_dispatch.cli.arguments import at_least, output_file, seconds, split_commas
from attention_dispatch.conformance import Report, verify
from attention_dispatch.utils.files import write_atomically

# Each worker holds a CUDA context and a compiler, about 2 GiB together.
_MOST_DEFAULT_JOBS = 4
_PROGRESS_SECONDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--providers", nargs="+", metavar="NAME[:OPTIONS]", help="default: each usable one")
    add(
        "--cases",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="as in: 'causal*' '!grad-*' (default: all)",
    )
    add("--device", help="default: cuda if there is a GPU, else cpu")
    add(
        "--jobs",
        type=at_least(0),
        default=min(torch.get_num_threads(), _MOST_DEFAULT_JOBS),
        metavar="N",
        help="worker processes; 0 runs in this one, for a debugger (default: %(default)s)",
    )
    add("--timeout", type=seconds, default=300.0, metavar="SECONDS", help="for one case (default: 300)")
    add("--json", type=output_file, metavar="FILE", help="save every outcome, as they come")
    add("--verbose", action="store_true", help="print each case, with its error or reason")


def main(args: argparse.Namespace) -> int:
    shown_at = time.monotonic()
    so_far: Report | None = None

    def save(report: Report) -> None:
        report.command = args.command_line
        if args.json:
            write_atomically(args.json, report.model_dump_json(indent=1, exclude_none=True) + "\n")

    def progress(report: Report) -> None:
        nonlocal shown_at, so_far
        so_far = report
        if time.monotonic() - shown_at > _PROGRESS_SECONDS:
            wrong = sum(outcome.status == "wrong" for outcome in report.outcomes)
            print(f"{len(report.outcomes)} done, {wrong} wrong, {report.unfinished} to come", file=sys.stderr)
            save(report)
            shown_at = time.monotonic()

    settings = {"device": args.device, "jobs": args.jobs, "timeout": args.timeout}
    try:
        report = verify(args.providers, cases=split_commas(args.cases), progress=progress, **settings)
    except KeyboardInterrupt:
        if so_far is not None:
            save(so_far)
        raise
    save(report)
    if args.verbose:
        for one in report.outcomes:
            errors = ", ".join(f"{name} {error:.1e}" for name, error in one.errors.items())
            print(f"{one.provider}, {one.case}: {one.status} ({one.reason or errors})")
    print(report)
    return 0 if report.passed else 1
