"""The kernels of `sparse`, against float64 and against their twin."""

import math
from unittest import mock

import pytest
import torch

from attention_dispatch.kernels.problem import EMPTY, Problem
from attention_dispatch.kernels.sparse import plain
from attention_dispatch.kernels.sparse.pool import Means
from attention_dispatch.kernels.sparse.select import select
from attention_dispatch.kernels.sparse.sparsity import Sparsity
from attention_dispatch.masks.band import CAUSAL, OPEN
from tests import reference, sparse_checks
from tests.sparse_checks import CASES, clustered, run

pytestmark = pytest.mark.usefixtures("seeded_on_8bit_cores", "without_the_twin")
twin = plain.attend


@pytest.fixture
def without_the_twin():
    with mock.patch.object(plain, "attend", side_effect=AssertionError("the kernels did not run")):
        yield


@pytest.mark.parametrize("name", CASES)
def test_exact_blocks_match_float64(name, device):
    sparse_checks.check(CASES[name], "exact", torch.float16, device)


@pytest.mark.parametrize("name", ["density-ragged", "causal-padded"])
def test_8bit_blocks_match_float64(name, device):
    sparse_checks.check(CASES[name], "fp8", torch.bfloat16, device)


def test_the_twin_rounds_as_the_kernels_do(device):
    q, k, v = clustered(1, 1, 1, 600, 600, 64, torch.float16, device)
    call, sparsity = plain.Call(q, k, v, None, 0.125, CAUSAL), Sparsity(0.8, None)
    out = run(q, k, v, is_causal=True, top_p=0.8)[0]
    rounded, exact = (reference.relative_error(out, twin(call, sparsity, qk)[0]) for qk in ("int8", None))
    assert rounded < exact / 3


@pytest.mark.parametrize("band", [OPEN, CAUSAL])
@pytest.mark.parametrize("sparsity", [Sparsity(0.9, None), Sparsity(None, 0.3), Sparsity(1.0, None)])
def test_the_choice_is_the_twins_over_many_blocks(band, sparsity, device):
    """From the same means, so that no rounding of theirs moves a block over the threshold."""
    q, k, v = clustered(1, 1, 1, 600, 33_000, 16, torch.bfloat16, device)
    k[0, 0, 300, 0], v[0, 0, 5000, 0] = math.nan, math.inf
    band = band if band.is_open else band._replace(upper=32_400)
    call, problem = plain.Call(q, k, v, None, 0.25, band), Problem(q, k, v, 0.25, band)
    pooled = plain.pool(call)
    means = Means._make(
        [
            *(torch.nn.functional.pad(x, (0, 48)).to(q.dtype).contiguous() for x in pooled[:3]),
            pooled[3].contiguous(),
        ]
    )
    skipped = plain.select(call, pooled, sparsity).skipped
    assert bool(skipped.any()) == (sparsity.top_p != 1) and not skipped[..., [2, 39]].any()
    assert torch.equal(select(problem, None, means, sparsity).tiles.states[:, :, ::2] == EMPTY, skipped)


def test_more_skipped_blocks_than_one_step_takes(device):
    sparse_checks.check(((1, 1, 1, 70, 9000, 16), "none", {"density": 0.05}), "exact", torch.float16, device)


@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_hidden_keys_reach_no_row(precision, device):
    sparse_checks.check_hidden_keys(precision, torch.bfloat16, device)
