import os
import subprocess
import sys

import pytest
import torch

from tests.paths import ROOT

pytestmark = pytest.mark.slow


pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/kernels/interpreted runs on the GPU itself")
@pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="tests/kernels/interpreted runs in this process"
)
@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/kernels/interpreted/test_*.py")), ids=lambda x: x.stem
)
def test_kernels_pass_in_the_interpreter(path):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", path],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
