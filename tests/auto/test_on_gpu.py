"""The rules of `auto` on Hopper."""

from unittest import mock

import pytest
import torch

from attention_dispatch import attention_dispatch, explain, record
from attention_dispatch.auto import rules
from tests.provider_checks import assert_close, expected, inputs

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("own_kernels")]


@pytest.fixture(autouse=True)
def no_plans_yet():
    with mock.patch.dict(rules._planned, clear=True):
        yield


def make(q_len, k_len, heads=24, dtype=torch.bfloat16):
    return inputs(1, heads, q_len, k_len, 128, dtype, "cuda", grad=False)


def test_long_or_masked_calls_run_on_our_kernels_and_the_rest_on_sdpa():
    assert explain(*make(4096, 4096)).provider == "triton"
    assert explain(*make(128, 128), torch.ones(128, dtype=torch.bool, device="cuda")).provider == "triton"
    assert explain(*make(128, 128)).provider == explain(*make(1, 4096)).provider == "native"
    assert explain(*make(4096, 4096, dtype=torch.float32)).provider == "native"


def test_growing_lengths_stop_paying_for_plans_and_a_shape_keeps_its_provider():
    lengths = list(range(100, 100 + rules.MOST_PLANS + 3))
    with record() as calls:
        for k_len in lengths * 2:
            qkv = make(1, k_len)
            assert_close("triton", {"out": attention_dispatch(*qkv)}, expected(*qkv))
    assert [call.provider for call in calls] == (["native"] * rules.MOST_PLANS + ["triton"] * 3) * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_dynamic_graph_runs_on_our_kernels_at_any_length(dynamic):
    torch.compiler.reset()
    graphs = []

    def backend(graph, example_inputs):
        graphs.append("attention_dispatch.attention" in graph.code)
        return graph

    attend = torch.compile(
        lambda *qkv: attention_dispatch(*qkv), backend=backend, dynamic=dynamic, fullgraph=True
    )
    for length in (300, 4096):
        qkv = make(length, length, heads=8)
        assert_close("triton", {"out": attend(*qkv)}, expected(*qkv))
    assert graphs == ([True] if dynamic else [False, True])
