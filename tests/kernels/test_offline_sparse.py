"""Compiles the kernels that `sparse` adds, for named GPUs, without needing one."""

import os
import re
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from attention_dispatch.kernels.ops.sparse import plan
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.sparse.pool import pool
from attention_dispatch.kernels.sparse.select import select
from attention_dispatch.kernels.sparse.sparsity import Sparsity
from attention_dispatch.kernels.sparse.stand_ins import add_stand_ins
from attention_dispatch.kernels.tiles import analyse
from attention_dispatch.request import Request
from tests.kernels import offline

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "capability, dim, k_len, masked, sparsity",
    [
        (90, 128, 32760, False, Sparsity(None, 0.3)),
        (90, 64, 130_000, True, Sparsity(0.9, None, 200, 200)),
        (89, 256, 1000, False, Sparsity(0.9, None)),
        (89, 128, 1000, True, Sparsity(None, 0.3)),
    ],
)
def test_they_fit_and_no_loop_spills(capability, dim, k_len, masked, sparsity):
    q, k = (
        torch.empty(1, heads, length, dim, dtype=torch.bfloat16) for heads, length in ((2, 999), (1, k_len))
    )
    problem, keep = Problem(q, k, k, 0.1), torch.ones(1, 1, 1, k_len, dtype=torch.bool) if masked else None
    with offline.gpu(capability) as driver, mock.patch.object(analyse, "launch"):
        means = pool(problem, keep)
        choice = select(problem, keep, means, sparsity)
        add_stand_ins(problem, means, choice, torch.empty_like(q), torch.empty(q.shape[:3]))
    assert [binary.name for binary in driver.binaries] == ["_pool", "_score", "_select", "_add_stand_ins"]
    *others, capped = driver.binaries
    assert not [binary.name for binary in others if binary.stack_bytes]
    assert not re.search("LDL|STL", capped.sass[capped.sass.index("MMA") : capped.sass.rindex("MMA")])


def test_a_call_is_one_program_that_serves_new_lengths():
    with offline.gpu(90) as driver:
        for length in (32760, 20_000):
            q = torch.empty(1, length, 2, 128, dtype=torch.bfloat16).transpose(1, 2)
            request = Request(q, q, q, 0.1)
            out, lse = plan(request, Sparsity(None, 0.3), "int8").attend(*request.tensors)
            assert (out.stride(), lse.shape) == (q.stride(), q.shape[:3])
    names = ["_quantise", "_pool", "_score", "_select", "_list", "attention_forward"]
    assert [binary.name for binary in driver.binaries] == names * 2 and len(driver.functions) == len(names)
