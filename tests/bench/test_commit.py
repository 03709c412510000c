"""A result file names the commit that it was measured on, and never another project's."""

import json
import subprocess

import pytest
import torch

from attention_dispatch.cli import main
from attention_dispatch.utils import environment
from tests.paths import RELEASED

CPU = torch.device("cpu")


def git(root, *words):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *settings, *words], cwd=root, text=True).strip()


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "clone"
    put(root / "pyproject.toml", '[project]\nname = "attention-dispatch"\n')
    for name in ("attention_dispatch/a.py", "benchmarks/results/a.json"):
        put(root / name)
    for words in ("init -q", "add .", "commit -qm first"):
        git(root, *words.split())
    return root


@pytest.mark.parametrize(
    ("changed", "suffix"),
    [
        ("attention_dispatch/a.py", "-dirty"),
        ("attention_dispatch/new.py", "-dirty"),
        ("benchmarks/new.py", "-dirty"),
        ("benchmarks/results/a.json", ""),
        ("docs/images/new.png", ""),
        ("README.md", ""),
    ],
)
def test_only_a_change_of_code_counts(clone, changed, suffix):
    put(clone / changed, "changed")
    assert environment.commit_of(clone) == git(clone, "rev-parse", "HEAD")[:10] + suffix


def test_a_repository_that_merely_holds_the_package_is_not_named(clone, monkeypatch):
    put(clone / "copy/pyproject.toml", (clone / "pyproject.toml").read_text())
    put(clone / "pyproject.toml", '[project]\nname = "mine"\ndependencies = ["attention-dispatch"]\n')
    put(clone / "site-packages/attention_dispatch/a.py")
    monkeypatch.setenv("GIT_DIR", str(clone / ".git"))
    assert [environment.commit_of(clone / x) for x in (".", "copy", "site-packages")] == [None] * 3


def test_without_git_there_is_no_commit(clone, monkeypatch):
    monkeypatch.setenv("PATH", str(clone))
    assert environment.commit_of(clone) is None


def test_the_variable_comes_before_the_checkout(clone, monkeypatch):
    monkeypatch.setattr(environment, "_CHECKOUT", clone)
    monkeypatch.setenv("ATTN_COMMIT", "")
    assert environment.describe(CPU).commit == git(clone, "rev-parse", "HEAD")[:10]
    monkeypatch.setenv("ATTN_COMMIT", "abc123")
    assert environment.describe(CPU).commit == "abc123"


@pytest.mark.parametrize(
    "command", ["bench --shape 1,1,8,8 --pass forward --budget 0.001", "verify --jobs 0 --cases causal"]
)
def test_both_kinds_of_file_record_it(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ATTN_COMMIT", "abc123-dirty")
    path = tmp_path / "run.json"
    assert main([*command.split(), "--device", "cpu", "--providers", "native", "--json", str(path)]) == 0
    assert json.loads(path.read_text())["environment"]["commit"] == "abc123-dirty"
    assert "commit abc123-dirty" in capsys.readouterr().out


def test_a_released_report_has_none_and_still_prints():
    report = torch.load(RELEASED / "results.pt", weights_only=False)["report"]
    assert report.environment.commit is None and report.environment.hardware in str(report)
