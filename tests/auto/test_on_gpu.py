"""The rules of `auto` on Hopper."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_dispatch import attention_dispatch, explain, record
from tests.provider_checks import assert_close, expected, inputs

pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("own_kernels")]


def make(q_len, k_len, heads=24, dtype=torch.bfloat16):
    return inputs(1, heads, q_len, k_len, 128, dtype, "cuda", grad=False)


def test_eager_calls_in_16_bits_keep_off_cudnn():
    assert explain(*make(4096, 4096)).provider == explain(*make(128, 128)).provider == "triton"
    assert explain(*make(128, 128), torch.ones(128, dtype=torch.bool, device="cuda")).provider == "triton"
    wide = make(128, 128, dtype=torch.float32)
    assert explain(*wide).provider == "native"
    attention_dispatch(*wide)
    with torch.autocast("cuda", torch.bfloat16), record() as calls:
        assert attention_dispatch(*wide).dtype == torch.bfloat16
    assert calls[0].provider == "triton"


def test_decoding_runs_alike_whatever_came_before():
    for k_len in range(100, 120):
        explain(*make(1, k_len))
    with record() as calls:
        for k_len in [*range(95, 110)] * 2:
            qkv = make(1, k_len)
            assert_close("triton", {"out": attention_dispatch(*qkv)}, expected(*qkv))
    assert {call.provider for call in calls} == {"triton"}


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_switching_off_torchs_kernels_leaves_ours(backend):
    qkv, keep = make(300, 300), torch.rand(300, 300, device="cuda") < 0.5
    with sdpa_kernel(getattr(SDPBackend, backend)), record() as calls:
        for mask in (None, keep):
            assert_close("triton", {"out": attention_dispatch(*qkv, mask)}, expected(*qkv, keep=mask))
    assert {call.provider for call in calls} == {"native" if backend == "MATH" else "triton"}


def test_a_score_mod_runs_on_flex():
    qkv, bias = make(300, 300, heads=2), torch.randn(300, 300, device="cuda")
    with record() as calls:
        out = attention_dispatch(*qkv, score_mod=lambda score, b, h, i, j: score + bias[i, j])
    assert calls[0].provider == "flex"
    assert_close("triton", {"out": out}, expected(*qkv, bias=bias))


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
