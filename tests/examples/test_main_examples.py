"""The two examples that the README points to."""

import json
import runpy
import sys

import pytest

from attention_dispatch import uninstall
from tests.paths import ROOT

pytestmark = pytest.mark.slow


EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    yield run
    uninstall()


def test_compare_providers_shows_who_ran_and_the_error(run_example, capsys):
    run_example("compare_providers.py", "native_flash")
    row = next(
        line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("native_flash")
    )
    assert row[1] == "native_flash"
    assert 0 < float(row[-1]) < 0.01


def test_dinov2_keeps_its_features_in_8_bits(run_example, tmp_path):
    pytest.importorskip("skimage")
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("facebook/dinov2-small")
    except OSError:
        pytest.skip("can't download facebook/dinov2-small")
    run_example("dinov2_fp8.py", "--size", 112, "--json", tmp_path / "figures.json")
    figures = json.loads((tmp_path / "figures.json").read_text())["measurements"][1]["figures"]
    assert len(figures["cosine by photo"]) == 8
    assert 0.99 <= figures["patch cosine"] < 1
