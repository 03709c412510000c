"""Paths as people type them."""

import os
from pathlib import Path


def typed_path(text: str | os.PathLike[str]) -> Path:
    """With `~` expanded, which no shell does in `--json=~/a.json`, a quoted value or an env file."""
    return Path(os.path.expanduser(text))  # `Path.expanduser` would raise for a file named `~draft`.
