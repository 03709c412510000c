"""Kinds of argument that several commands take."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

from attention_dispatch.utils.paths import typed_path


def split_commas(texts: list[str]) -> list[str]:
    """`a,b c` means what `a b c` does."""
    return [part.strip() for text in texts for part in text.split(",") if part.strip()]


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
