"""Imports point down only, late ones included."""

import ast
import graphlib

import pytest

from tests.paths import ROOT

# For each folder, from the top. A module or folder may import from the lines below its own.
LAYERS = {
    "attention_dispatch": """
        __main__
        cli
        tuning
        bench
        conformance
        __init__
        integrations
        parallel linear drop_in
        dispatch
        auto reporting
        scope
        backends plotting
        registry kernels
        request
        masks
        utils
        compat
        errors
    """,
    "attention_dispatch.kernels": """
        ops
        hopper sparse
        portable
        fp8
        merge
        merge_kernel
        tiles online_softmax layout
        views
        problem regimes runtime
    """,
    "attention_dispatch.parallel": """
        __init__
        plans
        attention
        comm
    """,
}
PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "attention_dispatch").rglob("*.py")
}


def imported(source):
    """The package's modules that this source imports when it runs."""
    nodes = [ast.parse(source)]
    while nodes:
        node = nodes.pop()
        if not (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")):
            nodes += ast.iter_child_nodes(node)
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            assert not getattr(node, "level", 0), "imports are absolute"
            for alias in node.names:
                name = ".".join(filter(None, [getattr(node, "module", ""), alias.name]))
                owner = name.rpartition(".")[0]
                found = [x for x in (name, f"{name}.__init__", owner, f"{owner}.__init__") if x in PATHS]
                yield from found[:1]


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported(path.read_text(encoding="utf-8"))) for module, path in PATHS.items()}


def test_every_form_of_import_is_seen():
    source = """
import torch, attention_dispatch.cli.run
from attention_dispatch import scope, explain
def late():
    from attention_dispatch.masks.base import Mask
"""
    names = "cli.run", "scope.__init__", "__init__", "masks.base"
    assert set(imported(source)) == {f"attention_dispatch.{name}" for name in names}


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_point_down(folder, imports):
    depths = {name: depth for depth, line in enumerate(LAYERS[folder].splitlines()) for name in line.split()}

    def part_of(module):
        return (
            module.removeprefix(f"{folder}.").partition(".")[0] if module.startswith(f"{folder}.") else None
        )

    upward = []
    for module, others in imports.items():
        own = part_of(module)
        for other in others:
            if own and part_of(other) not in (None, own) and depths[part_of(other)] <= depths[own]:
                upward.append(f"{module} imports {other}")
    assert not upward


def test_no_modules_import_each_other(imports):
    assert set(graphlib.TopologicalSorter(imports).static_order()) == set(PATHS)  # A circle raises.
