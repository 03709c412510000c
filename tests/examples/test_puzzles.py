"""The guided notebook: its solutions pass in a real kernel, and its blanks and common mistakes fail."""

import ast
import importlib
import os

import pytest

from tests.paths import ROOT

pytestmark = pytest.mark.slow


nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("matplotlib")

FOLDER = ROOT / "examples" / "puzzles"
SOURCE = (FOLDER / "solutions.py").read_text()
SOLUTIONS = {
    node.name: ast.get_source_segment(SOURCE, node)
    for node in ast.parse(SOURCE).body
    if isinstance(node, ast.FunctionDef | ast.ClassDef)
}


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


def execute(solved, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    notebook = nbformat.read(FOLDER / "flash_attention.ipynb", as_version=4)
    assert [cell.id for cell in tagged(notebook, "blank")] == list(SOLUTIONS)
    for cell in tagged(notebook, "blank") if solved else []:
        cell.source = SOLUTIONS[cell.id]
    client = nbclient.NotebookClient(
        notebook, allow_errors=not solved, resources={"metadata": {"path": FOLDER}}
    )
    return client.execute()


def has_picture(cell):
    return any("image/png" in output.get("data", {}) for output in cell.outputs)


def test_the_solutions_pass_every_check_and_verify(monkeypatch):
    notebook = execute(True, monkeypatch)
    checks = tagged(notebook, "check")
    assert ["Solved" in cell.outputs[-1].text for cell in checks] == [True] * 6
    assert all(map(has_picture, checks[:5]))
    assert has_picture(next(cell for cell in notebook.cells if cell.source == "masks.causal()"))


def test_every_blank_fails_but_shows_its_goal(monkeypatch):
    checks = tagged(execute(False, monkeypatch), "check")
    assert [cell.outputs[-1].get("ename") for cell in checks] == ["Unsolved"] * 6
    assert all(map(has_picture, checks[:5]))


@pytest.fixture
def checks(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    module = importlib.import_module("checks")
    monkeypatch.setattr(module, "traffic_png", lambda *arguments: b"")
    return module


def mistaken(checks, name, right, wrong):
    assert right in SOLUTIONS[name]
    scope = dict(vars(checks.solutions))
    exec(SOLUTIONS[name].replace(right, wrong), scope)
    return scope[name]


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("stable_softmax", " - top", "", "NaN"),
        ("stable_softmax", "x.load(i, block).max()", "x.load(0, len(x)).max()", "at once"),
        ("running_softmax", " * (top - new_top).exp()", "", "off by"),
        ("running_softmax", "scores.max()", "x.load(i, block).max()", "were read"),
        ("tiled_attention", "weighted * shrink", "weighted", "off by"),
        ("tiled_attention", " * scale", "", "off by"),
        ("causal_attention", "triu(1)", "triu(2)", "off by"),
        ("causal_attention", "lse.store(i,", "k.load(0, block), lse.store(i,", "were read"),
        ("merge", "both.masked_fill(both == -math.inf, 0)", "both", "NaN"),
    ],
)
def test_common_mistakes_are_named(checks, name, right, wrong, message):
    with pytest.raises(checks.Unsolved, match=message):
        checks.check(mistaken(checks, name, right, wrong))
