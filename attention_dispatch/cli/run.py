"""`attention-dispatch run`: a script or command as it is, with the dispatcher in each of its processes."""

import argparse
import os
import shutil

from attention_dispatch.cli import launch
from attention_dispatch.cli.arguments import chosen_provider
from attention_dispatch.errors import InvalidArguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--provider", metavar="NAME[:OPTIONS]", help="as in fp8 or fp8:min_seq=0; default: ATTN_PROVIDER")
    add("--report", action="store_true", help="at exit, print each kind of call's count, provider and time")
    launch.add_arguments(parser, "COMMAND", "a Python file or any command, then its own arguments")


def main(args: argparse.Namespace) -> int:
    variables = {}
    if args.provider is not None:
        name, options = chosen_provider(args.provider, os.environ.get("ATTN_OPTIONS", ""))
        variables = {"ATTN_PROVIDER": name, "ATTN_OPTIONS": ",".join(map("=".join, options.items()))}
    launch.become(_command(args), args.replace, variables, args.report)


def _command(args: argparse.Namespace) -> list[str]:
    words = launch.words_of(args)
    name = words[0]
    if args.is_module:
        return [*launch.python(), "-m", *words]
    if shutil.which(name) and not (name.endswith(".py") and os.path.exists(name)):
        return words
    if not os.path.exists(name):
        raise InvalidArguments(f"there is no file {name}, and no command of that name")
    if name.endswith(".sh"):
        raise InvalidArguments(f"{name} is neither Python nor a command; put bash before it")
    return [*launch.python(), *words]
