"""`attention-dispatch tune`: run a script, and save the fastest provider for each call that it made.

With no script, the calls are the benchmark's everyday ones.
"""

import argparse
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from attention_dispatch.bench import softmax, workloads
from attention_dispatch.cli import launch
from attention_dispatch.cli.arguments import at_least, output_file
from attention_dispatch.conformance import candidates
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.tuning import saving
from attention_dispatch.tuning.race import choose_candidates
from attention_dispatch.tuning.tuner import DEFAULT_PATH, check_budget, file_for, tune_unchecked
from attention_dispatch.utils.environment import choose_device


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
    launch.add_arguments(parser, "SCRIPT", "a Python file, then its own arguments", required=False)


def main(args: argparse.Namespace) -> int:
    if not args.words and (args.is_module or args.max_calls or args.max_error or args.replace):
        raise InvalidArguments(
            "-m, --replace, --max-calls and --max-error are about a model's own calls; name its script"
        )
    path = file_for(args.out)
    check_budget(args.max_error)
    saving.read(path)
    choose_candidates(args.providers, args.max_error)
    options = {"path": str(path), "max_error": args.max_error, "providers": args.providers}
    if args.words:
        launch.measure_script(args, "tune", options)
    with measuring(**options):
        _make_everyday_calls()
    return 0


@contextmanager
def measuring(path: str, max_error: float, providers: list[str] | None) -> Iterator[None]:
    with tune_unchecked(Path(path), max_error, providers) as tuning:
        yield
    print(tuning)
    print(f"\nTo follow it, set ATTN_TUNING_FILE={shlex.quote(path)}")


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
