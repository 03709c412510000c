"""The diffusers example and the whole-model benchmark, at tiny sizes."""

import json
import runpy
import sys

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="names the providers of a CPU")
def test_the_example_keeps_text_encoder_vae_first_step_and_outer_blocks_exact(installed, pytestconfig):
    example = runpy.run_path(pytestconfig.rootpath / "examples/diffusers_per_layer_and_step.py")
    text_and_first_step, *later_steps, vae = example["main"](["--steps", "3"])
    assert text_and_first_step == {"native": 2 + 4}
    assert later_steps == [{"fp8_emulated": 2, "native": 2}] * 2
    assert vae == {"native": 1}


@pytest.mark.parametrize(("name", "calls"), [("wan", 2), ("flux", 3), ("llama", 1)])
def test_the_benchmark_compares_a_provider_with_sdpa(name, calls, pytestconfig, tmp_path, monkeypatch):
    benchmark = runpy.run_path(pytestconfig.rootpath / "benchmarks/whole_models.py")
    settings = "--shrink 16 --depth 1 --rounds 1 --modes eager --providers native_math --json"
    monkeypatch.setattr(sys, "argv", ["whole_models.py", name, *settings.split(), str(tmp_path / "run.json")])
    benchmark["main"]()
    baseline, *ours = (
        one["figures"] for one in json.loads((tmp_path / "run.json").read_text())["measurements"]
    )
    assert baseline == {"difference": 0}
    assert all(
        0 < one.pop("difference") < 0.05 for one in ours
    )  # bfloat16's rounding, through a whole model.
    assert ours == [{"calls on native_math": calls}] * (2 if name == "llama" else 1)
