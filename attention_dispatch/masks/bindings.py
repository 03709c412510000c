"""Every object that a simple function can reach. While they are the same ones, it does the same."""

import dis
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import torch

_UNCHANGING = {bool, int, float, str, type(None), torch.dtype, torch.device}
_BUILTINS = {"abs", "all", "any", "bool", "enumerate", "float", "int", "len", "max", "min", "range", "zip"}
_MOST_OBJECTS = 256  # A function may reach itself.


def bindings(function: Any) -> list[Any] | None:
    """None if it reaches anything but tensors, constants, torch, and tuples and functions of these."""
    found = [function]
    for value in found:
        kind = type(value)
        if kind is FunctionType:
            names, scope = _global_names(value.__code__), value.__globals__
            if names is None or value.__dict__ or value.__kwdefaults__ or len(found) > _MOST_OBJECTS:
                return None
            found += value.__code__, value.__defaults__
            try:
                for cell in value.__closure__ or ():
                    found.append(cell.cell_contents)
                for name in names:
                    if name in scope or name not in _BUILTINS:
                        found.append(scope[name])
            except (KeyError, ValueError):  # Another builtin, or a variable with no value yet.
                return None
        elif kind is tuple:
            found += value
        elif kind is torch.Tensor:
            if value.__dict__:
                return None
        elif not (kind in _UNCHANGING or kind is CodeType or value is torch):
            return None
    return found[1:]


@lru_cache(maxsize=256)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """Those of its inner functions too. None if it imports, and so can reach anything."""
    names: list[str] = []
    for instruction in dis.get_instructions(code):
        inner = _global_names(instruction.argval) if isinstance(instruction.argval, CodeType) else ()
        if inner is None or instruction.opname == "IMPORT_NAME":
            return None
        names += [instruction.argval] if instruction.opname == "LOAD_GLOBAL" else inner
    return tuple(set(names))
