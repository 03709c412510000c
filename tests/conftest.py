import importlib.util
import os
from unittest import mock

import pytest
import torch

from attention_dispatch import install, register_provider, registry, uninstall
from attention_dispatch.dispatch import signature
from attention_dispatch.scope.state import state
from attention_dispatch.utils import log
from tests.probes import PROBES


def pytest_configure(config):
    if hasattr(
        config, "workerinput"
    ):  # The workers fill the cores already, as do the processes that they start.
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")


@pytest.fixture(autouse=True)
def fresh_choice():
    """No test inherits another's default provider, tuning, plugins, plans or once-only warnings."""
    default, tuning, plugins = state.default, state.tuning, dict(registry._registered)
    log._said.clear()
    signature._plans.clear()
    yield
    state.default, state.tuning = default, tuning
    for name in set(registry._registered) - set(plugins):
        del registry._registered[name]
        registry.forget(name)


@pytest.fixture
def installed():
    install()
    yield
    uninstall()


@pytest.fixture
def probes():
    for name, adapter in PROBES.items():
        register_provider(name, adapter)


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
    from attention_dispatch.kernels.ops import families, programs

    with (
        mock.patch.object(families, "best_for", lambda index: families.named(request.param)),
        mock.patch.multiple(programs, _programs={}, _formulas={}),
    ):
        yield request.param
