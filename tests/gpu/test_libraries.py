"""What `verify` leaves out, on torch's kernels and on each real library that is installed."""

import pytest
import torch

from attention_dispatch import attention_dispatch, attention_provider, registry
from tests.adapters.checks import EPS, check, inputs, reason
from tests.reference import attention, relative_error

pytestmark = pytest.mark.gpu
PROVIDERS = """
    native_cudnn native_flash native_efficient flex flash flash_3 flash_4 xformers transformer_engine sage fla
"""


@pytest.fixture(params=PROVIDERS.split())
def provider(request):
    if problem := registry.load(request.param).problem:
        pytest.skip(problem)
    with attention_provider(request.param, fallback="error"):
        yield request.param


def bound(provider):
    return 0.05 if registry.load(provider).lossy else EPS


@pytest.mark.parametrize("padded", [False, True])
def test_compiles_whole(provider, padded):
    torch.compiler.reset()
    keep = (torch.arange(333, device="cuda") >= 70) if padded else None
    for grad in (True, False):
        qkv = inputs(333, heads=4, dim=128, grad=grad, device="cuda")
        if reason(provider, qkv, keep, is_causal=True) is None:
            attend = torch.compile(lambda *x: attention_dispatch(*x, keep, is_causal=True), fullgraph=True)
            return check(provider, qkv, keep=keep, is_causal=True, attend=attend, bound=bound(provider))
    pytest.skip("it takes no key mask")


def test_replays_in_a_cuda_graph(provider):
    q, k, v = inputs(333, heads=4, dim=128, device="cuda")
    attention_dispatch(q, k, v, is_causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attention_dispatch(q, k, v, is_causal=True)
    v.mul_(1e5)  # Past the range of float16, in which Sage holds values.
    graph.replay()
    assert relative_error(out, attention(q, k, v, causal=True)[0]) < bound(provider)


def test_values_past_the_range_of_float16(provider):
    q, k, v = inputs(333, heads=4, dim=128, device="cuda")
    check(provider, (q, k, v * 1e5), is_causal=True, bound=bound(provider))
