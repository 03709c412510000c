"""The `attention-dispatch` command.

A command is a module here with `add_arguments(parser)` and `main(args) -> int`. Only the chosen one is
imported.
"""

import argparse
import importlib
import shlex
import signal
import sys
from collections.abc import Sequence

from attention_dispatch import __version__
from attention_dispatch.errors import AttentionError

# Command: (module, summary).
COMMANDS = {
    "list": ("listing", "show each provider with its version, or why it can't be used"),
    "verify": ("verify", "check each usable provider against float64"),
    "bench": ("bench", "time providers against SDPA"),
    "tune": ("tune", "save the fastest provider for each of a script's calls, or of the everyday ones"),
    "audit": ("audit", "show a lossy provider's error in each attention layer of a script"),
    "plot-mask": ("plot_mask", "draw a mask with its empty, partial and full tiles"),
    "run": ("run", "start an unchanged script or command, with the dispatcher in each process"),
}


def parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="attention-dispatch", description="One SDPA-shaped function for every attention backend."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if words[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{module_name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main, command_line=shlex.join([parser.prog, *words]))
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = parse(words)
        return args.main(args)
    except (AttentionError, OSError, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt):
            print("attention-dispatch: interrupted", file=sys.stderr)
            return 128 + signal.SIGINT  # As a shell reports it.
        print(f"attention-dispatch {words[0]}: error: {error}", file=sys.stderr)
        return 2
