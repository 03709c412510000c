"""Imports point down only, late ones included."""

import ast
from pathlib import Path

import attention_dispatch

PACKAGE = Path(attention_dispatch.__file__).parent
# From the top. A module or folder may import from the lines below its own.
LAYERS = """
    __main__
    cli
    tuning
    bench
    conformance
    __init__
    integrations
    patching
    fast_path
    modules
    dispatch parallel linear
    execution
    selection scope
    decorating normalise checks fallback recording checkpointing
    switches
    state
    tuned
    chains tuning_file
    registry settings environment files
    backends plotting
    kernels
    request
    masks
    arguments errors import_hooks paths providers replacing tables tracing
"""
LEVELS = {name: -level for level, line in enumerate(LAYERS.splitlines()) for name in line.split()}


def imported(source):
    """The top-level parts of the package that this source imports when it runs."""
    nodes = [ast.parse(source)]
    while nodes:
        node = nodes.pop()
        if not (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")):
            nodes += ast.iter_child_nodes(node)
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                package, _, rest = ".".join(
                    filter(None, [getattr(node, "module", ""), alias.name])
                ).partition(".")
                if package == "attention_dispatch":
                    part = rest.partition(".")[0]
                    yield part if part in LEVELS else "__init__"


def test_every_form_of_import_is_seen():
    source = """
import torch, attention_dispatch.cli.run
from attention_dispatch import scope, explain
def late():
    from attention_dispatch.masks.base import Mask
"""
    assert set(imported(source)) == {"cli", "scope", "__init__", "masks"}


def test_imports_point_down():
    upward = []
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        assert own in LEVELS, f"give {own} a place in LAYERS"
        parts = set(imported(path.read_text(encoding="utf-8"))) - {own}
        upward += [
            f"{path.relative_to(PACKAGE)} imports {part}" for part in parts if LEVELS[part] >= LEVELS[own]
        ]
    assert not upward
