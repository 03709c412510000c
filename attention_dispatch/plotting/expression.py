"""Reads a mask typed on a command line. The text is parsed, never run."""

import ast
import operator
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from attention_dispatch import masks
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.base import MAX_DEPTH, MAX_TERMS
from attention_dispatch.utils.paths import typed_path
from attention_dispatch.utils.text import suggest

CONSTRUCTORS = [name for name in masks.__all__ if name != "Mask"]
EXAMPLE = "causal & packed([0, 300, 1024])"
_JOINS: dict[type, Any] = {ast.BitAnd: operator.and_, ast.BitOr: operator.or_}


def read_mask(text: str) -> Any:
    """The tensor in a .pt file, or the mask that calls of the constructors joined by & and | describe."""
    text = text.strip()
    if text.lower().endswith((".pt", ".pth")):
        return _load(typed_path(text))
    # Before parsing, since Python's parser recurses once for each term.
    if text.count("&") + text.count("|") >= MAX_TERMS:
        raise InvalidArguments(
            f"the mask joins over {MAX_TERMS:,} terms with & and |; pass it as a tensor in a .pt file"
        )
    try:
        return _mask(ast.parse(re.sub(r"(?<=[A-Za-z])-(?=[A-Za-z])", "_", text), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        # The last two are how the parser and the walks through its tree refuse deep nesting.
        too_deep = isinstance(error, RecursionError | MemoryError)
        cause = f"it nests over {MAX_DEPTH} deep" if too_deep else error
        shown = text if len(text) <= 100 else f"{text[:100]}..."
        raise InvalidArguments(
            f"can't read the mask {shown!r} ({cause}); write it like {EXAMPLE!r}"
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
    rest = []
    while isinstance(node, ast.BinOp) and type(node.op) in _JOINS:  # A long chain is deep on its left.
        rest.append((_JOINS[type(node.op)], node.right))
        node = node.left
    mask = _term(node)
    for join, right in reversed(rest):
        mask = join(mask, _mask(right))
    return mask


def _term(node: ast.expr) -> masks.Mask:
    call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
    named = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    name = ast.unparse(call.func).lower().removeprefix("masks.")
    if name not in CONSTRUCTORS:
        raise InvalidArguments(f"no mask is named {name!r}; {suggest(name, CONSTRUCTORS)}, joined by & and |")
    return getattr(masks, name)(*map(ast.literal_eval, call.args), **named)
