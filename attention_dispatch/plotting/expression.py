"""Reads a mask typed on a command line. The text is parsed, never run."""

import ast
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from attention_dispatch import masks
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.providers import suggest

CONSTRUCTORS = [name for name in masks.__all__ if name != "Mask"]
EXAMPLE = "causal & packed([0, 300, 1024])"


def read_mask(text: str) -> Any:
    """The tensor in a .pt file, or the mask that calls of the constructors joined by & and | describe."""
    text = text.strip()
    if text.lower().endswith((".pt", ".pth")):
        return _load(Path(text).expanduser())
    try:
        return _mask(ast.parse(re.sub(r"(?<=[A-Za-z])-(?=[A-Za-z])", "_", text), mode="eval").body)
    except (SyntaxError, ValueError, TypeError) as error:
        raise InvalidArguments(
            f"can't read the mask {text!r} ({error}); write it like {EXAMPLE!r}"
        ) from error


def _load(path: Path) -> torch.Tensor:
    fix = "save one with torch.save(mask, path)"
    try:
        tensor = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise InvalidArguments(f"{path} does not hold a plain tensor; {fix}") from error
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArguments(f"{path} holds a {type(tensor).__name__}, not a tensor; {fix}")
    return tensor


def _mask(node: ast.expr) -> masks.Mask:
    match node:
        case ast.BinOp(left, ast.BitAnd(), right):
            return _mask(left) & _mask(right)
        case ast.BinOp(left, ast.BitOr(), right):
            return _mask(left) | _mask(right)
        case ast.Call(function, arguments, keywords):
            named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in keywords}
            return _constructor(function)(*map(ast.literal_eval, arguments), **named)
    return _constructor(node)()


def _constructor(node: ast.expr) -> Any:
    name = ast.unparse(node).lower().removeprefix("masks.")
    if name not in CONSTRUCTORS:
        raise InvalidArguments(f"no mask is named {name!r}; {suggest(name, CONSTRUCTORS)}, joined by & and |")
    return getattr(masks, name)
