"""After a bare `install()`: right where torch's kernels are wrong, and otherwise as SDPA was."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from attention_dispatch import attention_provider, explain
from attention_dispatch.backends.native import sdpa
from tests import reference
from tests.provider_checks import assert_close, expected, inputs, results
from tests.reference import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_kernels", "installed")]
BF16, FLOAT = torch.bfloat16, torch.float32
ON_CUDNN = 2, 8, 2048, 256  # Hopper's rules give it to cuDNN.
eager_and_compiled = pytest.mark.parametrize("compiled", [False, True])


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def maybe_compiled(function, compiled):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, dynamic=False) if compiled else function


def key_mask(length):
    return (torch.arange(length, device="cuda") < length - 7).view(1, 1, 1, length)


@eager_and_compiled
@pytest.mark.parametrize("shape", [(2, 4, 128, 64), (16, 8, 1024, 64), (2, 4, 384, 256), ON_CUDNN], ids=str)
def test_the_outputs_gradient_changes_layout(shape, compiled):
    batch, heads, length, dim = shape
    qkv = inputs(batch, heads, length, length, dim, BF16, "cuda")
    grad_out = torch.randn(shape, device="cuda").to(BF16)
    leaves = [x.detach().double().requires_grad_() for x in qkv]
    wanted = torch.autograd.grad(reference.attention(*leaves)[0], leaves, grad_out.double())
    # Another caller of SDPA, whose plan must not become ours.
    torch.autograd.grad(sdpa(*qkv), qkv, grad_out.transpose(1, 2).contiguous().transpose(1, 2))
    for order in [(0, 1, 2, 3), (0, 2, 1, 3)] * 2:
        function = maybe_compiled(
            lambda *qkv, order=order: attend(*qkv).permute(order).contiguous(), compiled
        )
        found = torch.autograd.grad(function(*qkv), qkv, grad_out.permute(order).contiguous())
        assert max(relative_error(*pair) for pair in zip(found, wanted, strict=True)) < 2**-7


@pytest.mark.parametrize("dim", [64, 256])
def test_one_query_with_very_low_scores(dim):
    q, k, v = inputs(1, 2, 1, 128, dim, BF16, "cuda")
    grads = torch.autograd.grad(attend(4 + 0.1 * q, -4 + 0.1 * k, v).sum(), (q, k, v))
    assert all(grad.isfinite().all() for grad in grads)


@eager_and_compiled
@pytest.mark.parametrize("dtype, dim", [(FLOAT, 64), (BF16, 320)])
def test_causal_keys_expanded_over_the_heads(dtype, dim, compiled):
    q, k, v = inputs(1, 4, 65, 100, dim, dtype, "cuda", kv_heads=1, grad=False)
    function = maybe_compiled(
        lambda q, k, v: attend(q, k.expand(1, 4, -1, -1), v.expand(1, 4, -1, -1), is_causal=True), compiled
    )
    assert_close("triton", {"out": function(q, k, v)}, expected(q, k, v, causal=True))


def test_a_mask_past_32_bits_on_a_head_too_wide_for_our_kernels():
    length = 66048
    q, k, v = inputs(1, 1, length, length, 512, BF16, "cuda", grad=False)
    keep = torch.ones(length, length, dtype=torch.bool, device="cuda").tril_()
    wanted = expected(q[:, :, -64:], k, v, keep=keep[-64:])
    assert_close("triton", {"out": attend(q, k, v, keep)[:, :, -64:]}, wanted)


@eager_and_compiled
@pytest.mark.parametrize("provider", ["auto", "native_flash", "native_efficient"])
@pytest.mark.parametrize("view", ["batch stride", "offset"])
def test_rows_that_start_off_16_bytes(view, provider, compiled):
    def rows(x):
        return x[:, :-4].unflatten(1, (4, 128, 64)) if view == "batch stride" else x[..., 1:65]

    given = torch.randn((2, 4 * 128 * 64 + 4) if view == "batch stride" else (2, 4, 128, 72)).to("cuda", BF16)
    with attention_provider(provider, fallback="error"):
        out = maybe_compiled(lambda x: attend(*[rows(x + x)] * 3), compiled)(given / 2)
    assert_close("triton", {"out": out}, expected(*[rows(given)] * 3))


@pytest.mark.parametrize("masked", [False, True])
def test_float32_under_any_matmul_setting(monkeypatch, masked):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    q, k, v = inputs(1, 2, 128, 128, 64, FLOAT, "cuda")
    keep, scale = (key_mask(128), 0.1) if masked else (None, -0.1)
    found = results(attend(q, k, v, keep, scale=scale), None, {"q": q, "k": k, "v": v})
    assert_close("triton", found, expected(q, k, v, keep=keep, scale=scale))


@eager_and_compiled
@pytest.mark.parametrize(
    "dtype, dim, kv_heads", [(FLOAT, 64, 4), (FLOAT, 64, 2), (BF16, 64, 4), (BF16, 64, 2), (BF16, 320, 4)]
)
def test_outputs_have_sdpas_strides(dtype, dim, kv_heads, compiled):
    qkv = inputs(2, 4, 70, 128, dim, dtype, "cuda", kv_heads=kv_heads, grad=False)
    function = torch.compile(attend, backend="eager", fullgraph=True, dynamic=False) if compiled else attend
    for order in [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)]:
        torch.compiler.reset()
        back = [order.index(axis) for axis in range(4)]
        call = *(x.permute(order).contiguous().permute(back) for x in qkv), key_mask(128)
        assert function(*call, enable_gqa=True).stride() == sdpa(*call, enable_gqa=True).stride(), order


class Masked(torch.nn.Module):
    def forward(self, q, k, v, keep):
        return attend(q, k, v, keep)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.torchscript
def test_traces_and_exports_hold_sdpa():
    call = *inputs(1, 2, 64, 64, 64, FLOAT, "cuda", grad=False), key_mask(64)
    assert explain(*call).provider == "triton"
    assert "aten::scaled_dot_product_attention" in str(torch.jit.trace(Masked(), call).graph)
    for strict in (False, True):
        code = torch.export.export(Masked(), call, strict=strict).graph_module.code
        assert "aten.scaled_dot_product_attention" in code and "ops.attention_dispatch" not in code
    pytest.importorskip("onnx")
    torch.onnx.export(Masked(), call, io.BytesIO(), dynamo=False)


@pytest.mark.parametrize("dtype, masked", [(BF16, True), (BF16, False), (FLOAT, True)])
def test_flops_and_batched_gradients_are_sdpas(dtype, masked):
    qkv, keep = inputs(2, 4, 128, 128, 64, dtype, "cuda"), key_mask(128) if masked else None
    grad_outs, found = torch.randn(3, 2, 4, 128, 64, device="cuda").to(dtype), []
    for function in (attend, sdpa):
        with FlopCounterMode(display=False) as counter:
            checkpoint(function, *qkv, keep, use_reentrant=False).backward(grad_outs[0])
        found.append(counter.get_total_flops())
    assert found[0] == found[1] > 0
    # SDPA is no reference for these: cuDNN reads a gradient with the strides of its shape's first.
    grads, exact = (
        torch.stack(torch.autograd.grad(out, qkv, grad_outs.to(out.dtype), is_grads_batched=True))
        for out in (attend(*qkv, keep), reference.attention(*qkv, keep=keep)[0])
    )
    assert relative_error(grads, exact) < max(2 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("length, masked", [(100, False), (100, True), (104, True)])
@pytest.mark.parametrize("transform", ["grad", "vmap of grad", "grad of vmap", "backward of vmap"])
def test_gradients_under_torch_func(transform, length, masked):
    x = torch.randn(3, 2, 4, length, 64, device="cuda").to(BF16)
    mask = key_mask(length) if masked else None

    def loss(x):
        return attend(x, x.flip(-2), x, mask).float().square().sum()

    if transform == "grad":
        found = torch.stack([torch.func.grad(loss)(one) for one in x])
    elif transform == "vmap of grad":
        found = torch.vmap(torch.func.grad(loss))(x)
    elif transform == "grad of vmap":
        found = torch.func.grad(lambda x: torch.vmap(loss)(x).sum())(x)
    else:
        (found,) = torch.autograd.grad(torch.vmap(loss)(x.requires_grad_()).sum(), x)
    wide = x.detach().double().flatten(0, 1).requires_grad_()
    out = reference.attention(wide, wide.flip(-2), wide, keep=mask)[0]
    assert relative_error(found.flatten(0, 1), torch.autograd.grad(out.square().sum(), wide)[0]) < 0.02


@pytest.mark.parametrize("q_len, k_len", [(1, 128), (100, 100)])
def test_very_low_scores_under_autocast(q_len, k_len):
    q, k, v = (torch.randn(1, 2, length, 64, device="cuda") for length in (q_len, k_len, k_len))
    leaves = [x.requires_grad_() for x in (0.1 * q + 4, 0.1 * k - 4, v)]
    with torch.autocast("cuda", BF16):
        out = attend(*leaves)
    assert all(x.isfinite().all() for x in torch.autograd.grad(out, leaves, torch.randn_like(out)))


@pytest.mark.parametrize("shapes", [[(2, 40, 64)] * 2, [(2, 4, 40, 64), (2, 2, 40, 64)]], ids=["3-D", "GQA"])
def test_an_output_of_the_math_kernel_may_change_in_place(shapes):
    q, k = (torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes)
    outs = (f(q, k, k, key_mask(40)[0, 0], enable_gqa=q.dim() == 4) for f in (attend, sdpa))
    found, wanted = (torch.autograd.grad(out.mul_(2).square().sum(), q)[0] for out in outs)
    assert relative_error(found, wanted) < 1e-4


def test_a_second_derivative_where_sdpa_has_one():
    qkv, found = inputs(1, 4, 64, 64, 64, FLOAT, "cuda", kv_heads=2), []
    for function in (attend, lambda *call, **_: reference.attention(*call[:3], keep=call[3])[0]):
        out = function(*qkv, key_mask(64), enable_gqa=True)
        (grad,) = torch.autograd.grad(out.square().sum(), qkv[0], create_graph=True)
        found.append(torch.autograd.grad(grad.square().sum(), qkv))
    assert max(relative_error(*pair) for pair in zip(*found, strict=True)) < 1e-5


def test_a_dense_query_with_nested_keys_fails_as_on_sdpa():
    q = torch.randn(2, 2, 8, 64, device="cuda").to(BF16)
    nested = torch.nested.nested_tensor([q[0], q[1, :, :5]])
    outcomes = []
    for function in (attend, sdpa):
        try:
            outcomes.append(type(function(q, nested, nested)))
        except RuntimeError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def test_short_rows_in_a_large_batch_take_about_sdpas_memory():
    qkv, peaks = inputs(8000, 8, 4, 4, 32, BF16, "cuda"), []
    keep = torch.ones(8000, 1, 4, 4, dtype=torch.bool, device="cuda").tril()
    for function in (attend, sdpa):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(function(*qkv, keep), qkv, qkv[0].detach())
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] < 1.25 * peaks[1], peaks
