"""The report counts and times our operators in a compiled graph."""

import torch

from attention_dispatch import attention_dispatch
from attention_dispatch.reporting import metering
from attention_dispatch.reporting.meter import Meter
from tests.probes import qkv
from tests.reporting.test_meter import rows


def test_compiled_calls_of_our_kernels_have_their_counts_shapes_and_times(device):
    def attend(q, k, v):
        return attention_dispatch(q, k, v, is_causal=True, provider="triton")

    inputs = qkv(1, 1, 20, 16, dtype=torch.float16, device=device, requires_grad=True)
    with metering(Meter()) as meter:
        compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
        for _ in range(3):
            (out := compiled(*inputs)).sum().backward()
        assert torch.equal(out, attend(*inputs))
    found = {row["kind"]: row for row in rows(meter)}
    assert {kind: row["calls"] for kind, row in found.items()} == {"causal,compiled": "3", "causal": "1"}
    row = found["causal,compiled"]
    assert (row["provider"], row["query"]) == ("triton", "(1, 1, 20, 16)")
    assert "-" not in (row["forward s"], row["backward s"])
