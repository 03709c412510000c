"""What `importlib.metadata` says of a package of ours that stands in for another."""

import importlib
import sys
from collections.abc import Iterable
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from attention_dispatch.utils.text import normalise_name


class _StandIn(Distribution):
    def __init__(self, distribution: str, package: str, target: str) -> None:
        self._distribution, self._package, self._target = distribution, package, target

    def read_text(self, filename: str) -> str | None:
        if filename == "METADATA":
            version = importlib.import_module(self._target).__version__
            summary = f"{self._target}, in its place"
            return (
                f"Metadata-Version: 2.1\nName: {self._distribution}\nVersion: {version}\nSummary: {summary}\n"
            )
        return {"top_level.txt": f"{self._package}\n", "RECORD": ""}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


def matching(context: Any, entries: Iterable[tuple[str, str, str]]) -> list[Distribution]:
    """Those that a search asks for. Each entry is a distribution, its import name, and our package."""
    if list(getattr(context, "path", sys.path)) != sys.path:
        return []  # They lie in no folder.
    wanted = getattr(context, "name", None)
    return [_StandIn(*entry) for entry in entries if not wanted or normalise_name(wanted) == entry[0]]
