"""Names as people type them, and plain-text tables."""

import difflib
import textwrap
from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def cause_of(error: BaseException) -> str:
    """In one line. Compilers wrap their errors, and quote whole programs."""
    while error.__cause__ is not None:
        error = error.__cause__
    text = getattr(error, "error_message", None) or str(error)  # Triton's, without the source.
    lines = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    return f"{type(error).__name__}: {textwrap.shorten(' '.join(lines[:2]), 200)}"


def normalise_name(name: str) -> str:
    """A name as people type it, in its one spelling."""
    return name.strip().lower().replace("-", "_")


def hyphenated(name: str) -> str:
    """Likewise, for the names of the command line."""
    return name.strip().lower().replace("_", "-")


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped name: the nearest, and the valid ones."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return (f"did you mean {nearest[0]!r}? Choose" if nearest else "choose") + f" from: {', '.join(known)}"
