"""torch's tools that work round SDPA work round our kernels."""

import contextlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attention_dispatch import masks
from tests import reference
from tests.provider_checks import call, inputs, run
from tests.reference import relative_error

eager_and_op = pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, lambda: FlopCounterMode(display=False)]
)


@pytest.fixture
def given(device):
    torch.manual_seed(0)
    qkv = inputs(1, 4, 70, 140, 16, torch.float32, device, kv_heads=2)
    keep = torch.rand(70, 140, device=device) < 0.7
    keep[3] = False
    return qkv, keep


def in_float64(tensors):
    return [x.detach().double().requires_grad_() for x in tensors]


def assert_all_close(found, wanted):
    assert max(relative_error(*pair) for pair in zip(found, wanted, strict=True)) < 1e-5


@eager_and_op
@pytest.mark.parametrize("with_vmap", [False, True])
def test_batched_gradients(given, mode, with_vmap):
    qkv, keep = given
    with mode():
        out = run("triton", *qkv, keep)
    grad_outs, leaves = torch.randn(3, *out.shape, device=out.device), in_float64(qkv)
    if with_vmap:
        found = torch.vmap(lambda grad_out: torch.autograd.grad(out, qkv, grad_out))(grad_outs)
    else:
        found = torch.autograd.grad(out, qkv, grad_outs, is_grads_batched=True)
    wanted = reference.attention(*leaves, keep=keep)[0]
    assert_all_close(found, torch.autograd.grad(wanted, leaves, grad_outs.double(), is_grads_batched=True))


def test_tensors_whose_memory_is_not_their_values(given):
    qkv, _ = given
    bias = torch.randn(70, 140, dtype=torch.cfloat, device=qkv[0].device)
    leaves, grad_out = in_float64(qkv), torch.randn_like(qkv[0])
    for view in (bias.imag, bias.conj().imag):  # Alike, but for the bit that negates the second.
        out, wanted = run("triton", *qkv, view), reference.attention(*leaves, bias=view.double())[0]
        assert_all_close([out], [wanted])
        for grad in (grad_out, torch._neg_view(grad_out)):
            pairs = (out, qkv, grad), (wanted, leaves, grad.double())
            assert_all_close(*(torch.autograd.grad(*pair, retain_graph=True) for pair in pairs))
        assert not any(grad.any() for grad in torch.autograd.grad(out.sgn().sum(), qkv))  # A ZeroTensor.


def test_batched_gradients_drop_the_same_weights(given):
    qkv, keep = given
    out = run("triton", *qkv, keep, dropout_p=0.3)
    grad_out = torch.randn_like(out)
    batched = torch.autograd.grad(out, qkv, grad_out[None], is_grads_batched=True, retain_graph=True)
    assert_all_close([grad[0] for grad in batched], torch.autograd.grad(out, qkv, grad_out))


@eager_and_op
def test_a_gradient_penalty_has_its_second_derivative(given, mode, device):
    qkv, keep = given
    extras = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 1, 140), (4,))]

    def penalty(out, leaves):
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    with mode():
        out = run(
            "triton", *qkv, masks.causal("bottom_right") & keep & extras[0], sinks=extras[1], softcap=5.0
        )
    *leaves, bias, sinks = in_float64(qkv + extras)
    wanted = reference.attention(*leaves, keep=keep.tril(70), bias=bias, sinks=sinks, softcap=5.0)[0]
    assert_all_close(penalty(out, qkv + extras), penalty(wanted, [*leaves, bias, sinks]))


@pytest.mark.parametrize("counted", ["both", "forward", "backward"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_flops_are_counted_as_for_a_fused_kernel(given, counted, checkpointed):
    qkv, keep = given
    counter = FlopCounterMode(display=False)
    with contextlib.ExitStack() as stack:
        if counted != "backward":
            stack.enter_context(counter)
        arguments = "triton", *qkv, keep
        out = checkpoint(run, *arguments, use_reentrant=False) if checkpointed else run(*arguments)
        if counted == "forward":
            stack.close()
        if counted == "backward":
            stack.enter_context(counter)
        out.sum().backward()
    product, backward = 2 * 4 * 70 * 140 * 16, 5 + 2 * checkpointed
    assert (
        counter.get_total_flops()
        == product * {"both": 2 + backward, "forward": 2, "backward": backward}[counted]
    )
    leaves = in_float64(qkv)
    wanted = torch.autograd.grad(reference.attention(*leaves, keep=keep)[0].sum(), leaves)
    assert_all_close([x.grad for x in qkv], wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.torchscript
def test_a_jit_trace_under_our_kernels_holds_sdpa(given):
    qkv, keep = given
    traced = torch.jit.trace(lambda *tensors: call("triton", *tensors), (*qkv, keep))
    assert "aten::scaled_dot_product_attention" in str(traced.graph)
    assert_all_close([traced(*qkv, ~keep.roll(1, 0))], [reference.attention(*qkv, keep=~keep.roll(1, 0))[0]])
