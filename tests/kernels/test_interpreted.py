import os
import subprocess
import sys

import pytest
import torch

from tests.paths import ROOT

pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/kernels/interpreted runs on the GPU itself")
@pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="tests/kernels/interpreted runs in this process"
)
def test_kernels_pass_in_the_interpreter():
    root = ROOT
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/kernels/interpreted"],
        cwd=root,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
