"""Kinds of argument that several commands take."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.scope.chains import resolve
from attention_dispatch.scope.settings import parse_options
from attention_dispatch.utils.paths import typed_path


def split_commas(texts: list[str]) -> list[str]:
    """`a,b c` means what `a b c` does."""
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]


def chosen_provider(text: str, default_options: str = "") -> tuple[str, dict[str, str]]:
    """`NAME[:OPTIONS]` as a name or chain and its options, which are checked."""
    name, colon, own = text.partition(":")
    try:
        options = parse_options(own if colon else default_options)
    except ValueError as error:
        raise InvalidArguments(f"the options of provider {name!r}: {error}") from None
    return resolve(name, options).provider, options


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"{text} is too small; pass {least} or more")
        return int(text)

    return integer


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is out of range; pass a positive number of seconds")
    return float(text)


def output_file(text: str) -> Path:
    """Checked at the start, so that a long run is not lost at its end."""
    path = typed_path(text)
    folder = next((parent for parent in path.resolve().parents if parent.exists()), path)
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise argparse.ArgumentTypeError(f"can't write a file at {text}; pass a file in a writable folder")
    return path
