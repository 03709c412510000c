"""Changing another library's attributes and tables, in a way that can be taken back."""

from contextlib import ExitStack
from typing import Any


def replace(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute of a module or class until `undo` closes. A later value of others' stays."""
    original = vars(owner)[name]

    def restore() -> None:
        if vars(owner).get(name) is value:
            setattr(owner, name, original)

    undo.callback(restore)
    setattr(owner, name, value)


def add(undo: ExitStack, table: dict[Any, Any], key: Any, value: Any) -> None:
    """Set `table[key]` until `undo` closes."""
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key, None)
    table[key] = value
