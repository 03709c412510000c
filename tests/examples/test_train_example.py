import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.paths import ROOT

pytestmark = pytest.mark.slow


def test_the_packed_gpt_learns_alike_under_each_provider(tmp_path, monkeypatch, installed):
    pytest.importorskip("matplotlib")
    script = ROOT / "examples" / "train_packed_gpt.py"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [str(script), "--steps", "12", "--json", "runs.json"])
    runpy.run_path(str(script), run_name="__main__")
    runs = json.loads(Path("runs.json").read_text())["measurements"]
    assert [(run["contender"], run["provider"]) for run in runs] == [
        (x, x) for x in ("native", "fp8_emulated")
    ]
    native, emulated = (run["figures"] for run in runs)
    assert native["held-out loss"] < 0.9 * native["training loss"][0]
    assert emulated["held-out loss"] == pytest.approx(native["held-out loss"], rel=0.02)
    assert Path("train_packed_gpt.png").read_bytes().startswith(b"\x89PNG")
