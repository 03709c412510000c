"""What `importlib.metadata` says of a package of ours that stands in for another."""

import sys
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from attention_dispatch.utils.text import normalise_name


class _StandIn(Distribution):
    def __init__(self, distribution: str, version: str, package: str) -> None:
        fields = f"Name: {distribution}\nVersion: {version}\nSummary: A drop-in of attention-dispatch\n"
        self._texts = {"METADATA": f"Metadata-Version: 2.1\n{fields}", "top_level.txt": package, "RECORD": ""}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


def matching(context: Any, entries: Iterable[tuple[str, str, str]]) -> list[Distribution]:
    """Those that a search asks for. Each entry is a distribution, its version and its import name."""
    if list(getattr(context, "path", sys.path)) != sys.path:
        return []  # They lie in no folder.
    wanted = getattr(context, "name", None)
    return [_StandIn(*entry) for entry in entries if not wanted or normalise_name(wanted) == entry[0]]
