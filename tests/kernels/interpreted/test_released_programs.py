import pytest

import attention_dispatch.kernels.ops  # noqa: F401
from tests.test_released import program_error


@pytest.mark.parametrize(("provider", "bound"), [("triton", 2e-3), ("fp8", 0.06)])
def test_a_released_program_that_holds_our_kernels_runs(provider, bound, device, seeded_on_8bit_cores):
    error, graph = program_error(provider, device)
    assert error < bound and "attention_dispatch.attention" in graph
