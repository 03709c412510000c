"""Kernel tests that run in Triton's interpreter, or on the GPU where there is one.

Triton reads TRITON_INTERPRET when it is imported, and other tests need its compiler. So without a GPU this
folder is collected only under that variable, and ../test_interpreted.py runs it in a process of its own.
"""

import contextlib
import importlib.util
import os

import pytest
import torch

from tests.kernels.interpreter import mended

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

if not importlib.util.find_spec("triton") or not (INTERPRETED or torch.cuda.is_available()):
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session")
def device():
    return "cpu" if INTERPRETED else "cuda"


@pytest.fixture
def seeded_on_8bit_cores(device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def mended_interpreter():
    with mended() if INTERPRETED else contextlib.nullcontext():
        yield
