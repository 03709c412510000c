"""Under Ulysses each rank has whole sequences, so `sparse` chooses the blocks that one process would."""

import pytest
import torch

from attention_dispatch import parallel
from tests import sparse_checks
from tests.parallel.worlds import mesh, on_ranks


@pytest.mark.parametrize("strategy, heads, kv_heads", [("ulysses", 4, 2), ("auto", 3, 1)])
@on_ranks(size=2)
def test_ulysses_matches_float64(strategy, heads, kv_heads):
    q, k, v = sparse_checks.clustered(1, heads, kv_heads, 900, 900, 16, torch.float32, "cpu")
    keep = (torch.arange(900) % 5 > 0).view(1, 1, 1, -1)
    wanted = sparse_checks.expected(q, k, v, torch.ones(900, 900).bool().tril(), keep, top_p=0.7)
    with parallel.context_parallel(mesh(2), strategy=strategy) as cp:
        slices = (cp.split(x, 2) for x in (q, k, v))
        results = sparse_checks.run(*slices, keep, is_causal=True, top_p=0.7, precision="exact")
        found = [cp.gather(x, 2) for x in results]
    assert wanted[2] > 0
    sparse_checks.assert_close(found, wanted, "exact")
