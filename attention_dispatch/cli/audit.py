"""`attention-dispatch audit`: run a script exactly, and print a lossy provider's error in each layer."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager

from attention_dispatch.cli import launch
from attention_dispatch.cli.arguments import at_least, chosen_provider
from attention_dispatch.tuning.auditing import audit_every_model
from attention_dispatch.tuning.tuner import check_budget


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--provider", default="fp8", metavar="NAME[:OPTIONS]", help="the one to judge; default: fp8")
    add(
        "--max-error", type=float, default=0.05, metavar="E",
        help="layers with a larger relative error are the ones to keep exact; default: 0.05",
    )  # fmt: skip
    add("--max-calls", type=at_least(1), metavar="N", help="stop the script after N attention calls")
    launch.add_arguments(parser, "SCRIPT", "a Python file, then its own arguments")


def main(args: argparse.Namespace) -> int:
    check_budget(args.max_error)
    provider, options = chosen_provider(args.provider)
    settings = {"provider": provider, "options": options, "max_error": args.max_error}
    launch.measure_script(args, "audit", settings, ATTN_PROVIDER="auto", ATTN_OPTIONS="")


@contextmanager
def measuring(provider: str, options: dict[str, str], max_error: float) -> Iterator[None]:
    with audit_every_model(provider, options, max_error) as audits:
        yield
    print("\n\n".join(f"{title}\n{report}" for title, report in audits.values()))
