"""The README and the docs: their code runs, their links lead somewhere, and their figures are current."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from attention_dispatch import cli, uninstall
from tests.doc_blocks import FENCE, blocks, run_python
from tests.paths import RELEASED, ROOT

pytestmark = pytest.mark.slow


PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FOLDERS = ("examples", "benchmarks", "scripts")


def pages_with(language):
    return pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, language)], ids=lambda x: x.name)


@pytest.fixture
def scratch_checkout(tmp_path, monkeypatch):
    """What the blocks write lands here, and not in the repository."""
    for name in FOLDERS:
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    yield
    uninstall()


@pages_with("python")
def test_python_blocks_run(page, scratch_checkout):
    run_python(page)


@pytest.mark.parametrize("page", sorted(RELEASED.glob("docs/*.md")), ids=lambda page: page.name)
def test_the_python_blocks_of_the_release_still_run(page, scratch_checkout):
    run_python(page)


@pages_with("bash")
def test_shell_blocks_run(page, scratch_checkout):
    for block in blocks(page, "bash"):
        lines = block.code.replace("\\\n", " ").splitlines()
        for words in (shlex.split(line, comments=True) for line in lines):
            if "attention-dispatch" in words[:-1] and "$" not in "".join(words):
                cli.parse(words[words.index("attention-dispatch") + 1 :])
            for word in words:
                if word.startswith(FOLDERS) and word.endswith((".py", ".sh", ".ipynb")):
                    assert Path(word).exists()
        if not block.needs:
            script = "\n".join(line for line in lines if "pip install" not in line)
            subprocess.run(["bash", "-e", "-c", script], check=True)


@pages_with(None)
def test_no_block_escapes_by_its_language(page):
    assert {block.language for block in blocks(page)} <= {"python", "bash", "text", "json", "toml"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []


def test_the_guides_hold_no_generated_results():
    section = re.compile(r"^<!-- (?!needs:)\w+: ", re.M)
    holders = {page.name for page in PAGES if section.search(page.read_text(encoding="utf-8"))}
    assert holders == {"README.md", "benchmarks.md"}


def test_every_example_is_run_by_a_test():
    tests = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py"))
    assert [path.name for path in (ROOT / "examples").glob("*.py") if path.stem not in tests] == []


def test_figures_are_those_of_the_result_files():
    pytest.importorskip("matplotlib")
    refreshed = runpy.run_path(str(ROOT / "benchmarks" / "report.py"))["refreshed"]
    stale = [page.name for page in PAGES if refreshed(page, draw=False) != page.read_text(encoding="utf-8")]
    assert not stale, "run: python benchmarks/report.py"
