"""Our entry in another library's tables."""

from contextlib import ExitStack
from typing import Any

# Some transformers models refuse, or treat specially, a name with "sdpa" or "flash" in it.
NAME = "attention_dispatch"


def add(undo: ExitStack, table: dict[Any, Any], key: Any, value: Any) -> None:
    """Set `table[key]` until `uninstall`."""
    table[key] = value
    undo.callback(table.pop, key, None)
