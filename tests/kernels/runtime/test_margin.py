"""The persistent kernels leave `sm_margin` multiprocessors free, whatever was planned before."""

import pytest
import torch

from attention_dispatch.kernels import ops
from attention_dispatch.request import Request
from tests.kernels import offline


@pytest.mark.slow
def test_each_margin_gets_its_own_grids():
    qkv = [torch.empty(1, 12, 2000, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    with offline.gpu(90) as driver:
        for sm_margin, programs in [(0, 132), (8, 124), (0, 132), (500, 1)]:
            driver.launches.clear()
            out, _ = ops.attend(Request(*qkv, scale=0.1, sm_margin=sm_margin))
            out.backward(torch.empty_like(out))
            persistent = [each.grid[0] for each in driver.launches if each.shared_bytes > 100_000]
            assert persistent == [programs] * 2
            assert driver.launches[-1].dependent == (sm_margin == 0)
