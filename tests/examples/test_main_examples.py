"""The two examples that the README points to."""

import json
import re
import runpy
import sys

import pytest
import torch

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
    printed = capsys.readouterr().out
    rows = [line.split()[-5:] for line in printed.splitlines() if re.search(r"\dx  ", line)]
    assert [row[0] for row in rows].count("auto") == [row[0] for row in rows].count("SDPA") == 5
    assert {row[1] for row in rows if row[0] == "native_flash"} == {"native_flash"}
    assert {row[1] for row in rows if row[0] == "SDPA"} == {"-"}  # The baseline never met the dispatcher.
    assert all(0 < float(row[-1]) < 0.01 for row in rows)
    assert ("no gain to expect" in printed) != torch.cuda.is_available()


def test_compare_providers_times_no_contender_on_a_length_that_another_has_met(installed):
    demo = runpy.run_path(str(EXAMPLES / "compare_providers.py"))
    layers, lengths = torch.nn.ModuleList([demo["Block"](1, 8)]).bfloat16(), []
    layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    streams = demo["workloads"](32, 8, torch.device("cpu"))
    demo["compare"](layers, streams["a new length each time, from 33"], ["auto", "native_math"])
    for_the_errors, timed = lengths[:4], lengths[4:]
    assert for_the_errors == [33] * 4
    assert len(timed) > 3 and sorted(timed) == list(range(35, 35 + 2 * len(timed), 2))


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
