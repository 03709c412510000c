import pytest
import torch

from attention_dispatch import fallback, install, register_provider, registry, uninstall
from attention_dispatch.state import state
from tests.probes import PROBES


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def fresh_choice():
    """No test inherits another's default provider, tuning, plugins or once-only warnings."""
    default, tuning, plugins = state.default, state.tuning, dict(registry._registered)
    fallback._warned.clear()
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
