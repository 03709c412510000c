import importlib.util
from unittest import mock

import pytest
import torch


@pytest.fixture
def own_kernels(request):
    """Skips where the provider under test can't run, and seeds the rest."""
    if not importlib.util.find_spec("triton"):
        pytest.skip("needs triton")
    lossy = "fp8" in request.node.nodeid
    if torch.cuda.get_device_capability() < ((8, 9) if lossy else (8, 0)):
        pytest.skip("needs an Ada or newer GPU" if lossy else "needs an Ampere or newer GPU")
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.hopper), "portable"])
def family(request, own_kernels):
    """Runs the test on the Hopper kernels, and again on the portable ones that other GPUs get."""
    from attention_dispatch.kernels import replay
    from attention_dispatch.kernels.ops import routing

    chosen = routing._family(request.param), routing._family("portable")
    with (
        mock.patch.object(routing, "families", lambda index: chosen),
        mock.patch.object(replay, "_tapes", {}),
    ):
        yield request.param
