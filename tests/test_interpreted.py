import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/interpreted runs on the GPU itself")
@pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="tests/interpreted runs in this process"
)
def test_kernels_pass_in_the_interpreter():
    root = Path(__file__).parents[1]
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "tests/interpreted"],
        cwd=root,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
