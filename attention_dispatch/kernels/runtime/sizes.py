"""Turns a function of sizes into straight-line arithmetic, so that a new length costs microseconds.

The function runs once, on `Size`s in place of its integers. They note each operation, and each answer that
they gave to a comparison. Those notes, as Python source, give its result for any sizes that answer alike.
"""

import operator
from collections.abc import Callable
from typing import Any

_ARITHMETIC = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%"},
    **{"and": "&", "or": "|", "lshift": "<<", "rshift": ">>"},
}
_IDENTITIES = {("+", 0), ("*", 1), ("|", 0)}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Size:
    """It can't be hashed or indexed by, as that would go unnoted. `fixed` gives its value."""

    __slots__ = "name", "notes", "value"
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, notes: "_Notes", name: str, value: Any) -> None:
        self.notes, self.name, self.value = notes, name, value

    def __bool__(self) -> bool:
        return self.notes.answer(self.name, bool(self.value))

    def __neg__(self) -> "Size":
        return self.notes.result(f"-{self.name}", -self.value)

    def __round__(self) -> "Size":
        return self.notes.result(f"round({self.name})", round(self.value))


def _noting(name: str, symbol: str, reflected: bool = False) -> Callable[[Size, Any], Any]:
    compute, note = getattr(operator, f"__{name}__"), _Notes.answer if name in _COMPARISONS else _Notes.result

    def method(size: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        if type(other) in (int, bool) and (symbol, other) in _IDENTITIES:
            return size
        left, right = (other, size) if reflected else (size, other)
        values = [x.value if type(x) is Size else x for x in (left, right)]
        return note(
            size.notes, f"{size.notes.source(left)} {symbol} {size.notes.source(right)}", compute(*values)
        )

    return method


def fixed(tree: Any) -> Any:
    """With plain numbers, for which alone the result then holds."""
    if type(tree) is Size:
        tree.notes.answer(f"{tree.name} == {tree.value}", True)
        return tree.value
    return rebuilt(tree, [fixed(member) for member in tree]) if isinstance(tree, tuple) else tree


def rebuilt(like: Any, members: list[Any]) -> Any:
    """A tuple, which is a named one if `like` is."""
    return getattr(like, "_make", tuple)(members)


class _Notes:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.results: dict[str, Size] = {}
        self.constants: dict[str, Any] = {}

    def result(self, expression: str, value: Any) -> Any:
        if expression not in self.results:
            size = self.results[expression] = Size(self, f"r{len(self.results)}", value)
            self.lines[f"{size.name} = {expression}"] = None
        return self.results[expression]

    def answer(self, question: str, answer: Any) -> Any:
        self.lines[f"if {'not ' if answer else ''}{question}: return"] = None
        return answer

    def take_apart(self, tree: Any, name: str) -> Any:
        """`tree`, with a `Size` for each integer. Only those may differ later."""
        if type(tree) is int:
            self.answer(f"{name} is None", False)
            return Size(self, name, tree)
        if not isinstance(tree, tuple) or not tree:
            self.answer(f"{name} == {self.source(tree)}", True)
            return tree
        names = [f"{name}_{index}" for index in range(len(tree))]
        self.lines[f"try: {', '.join(names)}, = {name}\n except (TypeError, ValueError): return"] = None
        return rebuilt(tree, [self.take_apart(*pair) for pair in zip(tree, names, strict=True)])

    def source(self, tree: Any) -> str:
        if type(tree) is Size:
            return tree.name
        if type(tree) in (int, bool):
            return f"({tree})"
        if _has_sizes(tree):
            members = f"({''.join(f'{self.source(member)}, ' for member in tree)})"
            return f"{self.source(tree._make)}({members})" if hasattr(tree, "_make") else members
        self.constants[name := f"c{len(self.constants)}"] = tree
        return name


def _has_sizes(tree: Any) -> bool:
    return type(tree) is Size or (isinstance(tree, (tuple, list)) and any(map(_has_sizes, tree)))


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Size, f"__{_name}__", _noting(_name, _symbol))
    if _name in _ARITHMETIC:
        setattr(Size, f"__r{_name}__", _noting(_name, _symbol, reflected=True))


def generalised(function: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """`function`, or None for an argument on which it might take another path than on `example`.

    It is pure. Its argument and result are nested tuples, and the result's lists may come back as tuples.
    """
    notes = _Notes()
    result = notes.source(function(notes.take_apart(example, "a")))
    exec("\n ".join(["def formula(a):", *notes.lines, f"return {result}"]), notes.constants)
    return notes.constants.pop("formula")
