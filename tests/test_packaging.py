"""What users install runs outside the checkout."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import attention_dispatch
from tests.paths import ROOT

pytestmark = pytest.mark.slow


def pip(*arguments):
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", *map(str, arguments), *options], check=True)


def built_wheel(folder):
    # From a copy, since setuptools leaves a build folder beside the source, and packs what is stale in it.
    shutil.copytree(ROOT / "attention_dispatch", folder / "source" / "attention_dispatch")
    for path in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(path, folder / "source")
    pip("wheel", folder / "source", "--wheel-dir", folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_an_install_runs_bench_outside_the_checkout_with_and_without_triton(source, tmp_path):
    site = tmp_path / "site"
    pip("install", source(tmp_path), "--target", site)
    assert list(site.glob("attention_dispatch/bench/*.py"))  # Or an editable install could stand in.
    (installed,) = importlib.metadata.distributions(name="attention-dispatch", path=[str(site)])
    assert installed.version == attention_dispatch.__version__
    command = [site / "bin" / "attention-dispatch", "bench", "--shape", "1,2,64,64", "--budget", "0.001"]
    command += ["--providers", "auto", "triton", "--json", "results.json"]
    for hide_triton in ("", "import sys; sys.modules['triton'] = None"):
        (site / "sitecustomize.py").write_text(hide_triton)
        environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)
        measurements = json.loads((tmp_path / "results.json").read_text())["measurements"]
        statuses = {(one["contender"], one["status"]) for one in measurements}
        assert statuses == {("sdpa", "timed"), ("auto", "timed"), ("triton", "declined")}
