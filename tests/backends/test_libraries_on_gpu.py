"""What `verify` leaves out, on torch's kernels and on each real library that is installed."""

import random

import pytest
import torch

from attention_dispatch import UnsupportedCall, attention_dispatch, attention_provider, masks, registry
from tests.backends.checks import EPS, check, inputs, reason
from tests.backends.test_stand_ins import random_call
from tests.reference import attention, relative_error

pytestmark = pytest.mark.gpu
PROVIDERS = """
    native_cudnn native_flash native_efficient flex flash flash_3 flash_4 xformers transformer_engine sage fla
    sage_qk_int8_pv_fp16_triton sage_qk_int8_pv_fp16_cuda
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


def test_flex_compiles_float16_gradients_for_any_size():
    qkv = [x.half().requires_grad_() for x in inputs(333, heads=4, dim=64, device="cuda")]
    attend = torch.compile(lambda *x: attention_dispatch(*x, is_causal=True), fullgraph=True, dynamic=True)
    with attention_provider("flex", fallback="error"):
        check("flex", qkv, is_causal=True, attend=attend, bound=torch.finfo(torch.float16).eps)


def test_replays_in_a_cuda_graph(provider):
    q, k, v = inputs(333, heads=4, dim=128, device="cuda")
    attention_dispatch(q, k, v, is_causal=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        v.mul_(1e5)  # Past the range of float16, in which Sage holds values.
        declined = reason(provider, (q, k, v), is_causal=True)
        out = None if declined else attention_dispatch(q, k, v, is_causal=True)
    if declined:
        assert provider.startswith("sage") and "default stream" in declined
        return
    graph.replay()
    assert relative_error(out, attention(q, k, v, causal=True)[0]) < bound(provider)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_compiled_on_a_side_stream(provider, mode):
    torch.compiler.reset()
    q, k, v = inputs(333, heads=4, dim=128, device="cuda")
    attend = torch.compile(
        lambda q, k, v: attention_dispatch(q, k, 2 * v, is_causal=True) / 2, fullgraph=True, mode=mode
    )
    side = torch.cuda.Stream()
    for stalled in (side, side, side, torch.cuda.default_stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stalled):
            torch.cuda._sleep(10**8)  # So that a launch on the wrong stream loses its race.
        with torch.cuda.stream(side):
            v = v.roll(1, 2)
            out = attend(q, k, v).clone()
        torch.cuda.synchronize()
        assert relative_error(out, attention(q, k, v, causal=True)[0]) < bound(provider)


@pytest.mark.parametrize("provider", ["sage_qk_int8_pv_fp16_cuda"], indirect=True)
def test_compiled_sage_refuses_a_capture(provider):
    torch.compiler.reset()
    q, k, v = inputs(333, heads=4, dim=128, device="cuda")
    attend = torch.compile(lambda *qkv: attention_dispatch(*qkv), fullgraph=True)
    attend(q, k, v)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(UnsupportedCall, match="default stream"):
        attend(q, k, v.neg_())


@pytest.mark.hopper
@pytest.mark.parametrize("provider", ["transformer_engine"], indirect=True)
@pytest.mark.parametrize("dim", [64, 128, 160, 256])
@pytest.mark.parametrize("kind", ["open", "causal", "dense", "keys"])
def test_transformer_engine_trains_on_cudnn(provider, kind, dim):
    """If it can't use cuDNN it quietly takes plain torch ops, which have none of cuDNN's traps."""
    index = torch.arange(333, device="cuda")
    keep = {
        "open": None,
        "causal": index <= index[:, None],
        "dense": index != index[:, None],
        "keys": index > 9,
    }[kind]
    ran = []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda layer, *_: ran.append(type(layer).__name__)
    ):
        qkv = inputs(333, heads=4, dim=dim, grad=True, device="cuda")
        check(provider, qkv, masks.causal() if kind == "causal" else keep, keep=keep)
    assert "FusedAttention" in ran


def test_values_past_the_range_of_float16(provider):
    q, k, v = inputs(333, heads=4, dim=128, device="cuda")
    check(provider, (q, k, v * 1e5), is_causal=True, bound=bound(provider))


@pytest.mark.parametrize("provider", ["transformer_engine"], indirect=True)
@pytest.mark.parametrize(("q_len", "k_len"), [(192, 192), (1, 128), (1, 64)])
@pytest.mark.parametrize("kind", ["open", "window", "dense"])
def test_transformer_engine_trains_on_very_low_scores(provider, kind, q_len, k_len):
    q, k, v = inputs(q_len, k_len, batch=1, heads=4, dim=64, device="cuda")
    keep = (torch.arange(k_len) - torch.arange(q_len)[:, None]).abs().cuda() <= 130
    mask = {"open": None, "window": masks.sliding_window(130, 130), "dense": keep}[kind]
    qkv = [x.requires_grad_() for x in (4 + q / 10, k / 10 - 4, v)]
    check(provider, qkv, mask, keep=None if mask is None else keep)


@pytest.mark.parametrize("provider", ["transformer_engine", "xformers"], indirect=True)
@pytest.mark.parametrize("seed", range(4))
def test_random_calls_are_right_or_declined(provider, seed):
    draw, served = random.Random(seed), 0
    for _ in range(25):
        qkv, mask, keep, arguments = random_call(draw)
        qkv = [x.detach().cuda().requires_grad_(x.requires_grad) for x in qkv]
        arguments = {name: x.cuda() if name == "sinks" else x for name, x in arguments.items()}
        if reason(provider, qkv, mask, enable_gqa=True, **arguments) is None:
            check(provider, qkv, mask, keep=keep.cuda(), **arguments)
            served += 1
    assert served >= 5
