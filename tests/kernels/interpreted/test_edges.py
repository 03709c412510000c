"""Numbers at the edges of their types, through whichever kernels serve them."""

import math

import pytest
import torch

from attention_dispatch import masks
from tests import reference
from tests.provider_checks import assert_close, errors, expected, inputs, results, run
from tests.reference import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on infinities that are meant.
both_providers = pytest.mark.parametrize("provider", ["triton", "fp8"])
HALF, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(provider, q, k, v, mask):
    return results(run(provider, q, k, v, mask), None, {"q": q, "k": k, "v": v})


@both_providers
@pytest.mark.parametrize("rows", [1, 70])
def test_a_row_wholly_at_float16s_minimum_is_an_ordinary_row(device, provider, rows):
    qkv = inputs(2, 1, 70, 200, 64, HALF, device)
    bias = torch.full((2, 1, rows, 200), -65504, dtype=HALF, device=device)
    bias[1, :, :40, 130:] = 0
    found = errors(with_gradients(provider, *qkv, bias), expected(*qkv, bias=bias))
    # float32 holds a score beside 65504 to 2**-8, for SDPA too.
    assert max(found.values()) < (2**-8 if provider == "triton" else 0.08), found


@pytest.mark.parametrize("rows", [1, 300])
@pytest.mark.parametrize("higher", [slice(31, 32), slice(128, 256), slice(299, 300)])
def test_float16s_minimum_counts_beside_a_bias_that_is_nearly_as_low(device, rows, higher):
    """As where a position bias was added to a row of padding."""
    q, k, v = inputs(1, 1, 300, 300, 64, HALF, device, grad=False)
    q[..., 0], k[..., 0] = 16, 0
    k[:, :, 5, 0] = 16  # Its scores are 32 higher.
    bias = torch.full((1, 1, rows, 300), -65504, dtype=HALF, device=device)
    bias[..., higher] += 32
    assert relative_error(run("triton", q, k, v, bias), reference.attention(q, k, v, bias=bias)[0]) < 2**-8


@both_providers
@pytest.mark.parametrize("structure", [masks.causal(), masks.prefix_lm(3)], ids=["band", "rule"])
def test_float16s_minimum_counts_where_another_mask_hides_the_rest(device, provider, structure):
    qkv = inputs(1, 1, 70, 70, 64, HALF, device, grad=False)
    bias = torch.zeros(1, 1, 1, 70, dtype=HALF, device=device)
    bias[..., :30] = -65504
    wanted = reference.attention(*qkv, bias=bias, keep=structure.to_dense(70, 70).to(device))[0]
    assert relative_error(run(provider, *qkv, structure & bias), wanted) < 2**-8


@both_providers
@pytest.mark.parametrize("bias", [-1e30, -3e38, torch.finfo(BF16).min])
def test_a_swamping_bias_gives_the_mean_and_only_the_minimum_gives_zeros(device, provider, bias):
    q, k, v = inputs(1, 1, 70, 200, 64, BF16, device)
    found = with_gradients(provider, q, k, v, torch.full((70, 200), bias, dtype=BF16, device=device))
    assert all(x.isfinite().all() for x in found.values())
    if bias == torch.finfo(BF16).min:
        assert not found["out"].any()
    else:
        assert_close(provider, {"out": found["out"]}, {"out": v.double().mean(2, True).expand(q.shape)})


@both_providers
@pytest.mark.parametrize("dtype, dim", [(BF16, 64), (HALF, 128)])
@pytest.mark.parametrize("form", ["keys", "matrix", "bias"])
def test_huge_equal_scores_give_the_mean(device, provider, dtype, dim, form):
    q, k, v = inputs(1, 2, 128, 300, dim, dtype, device)
    q, k = (torch.full_like(x, 30000).requires_grad_() for x in (q, k))
    keep = (torch.arange(300, device=device) < 280).expand(1 if form == "keys" else 128, -1).contiguous()
    out = run(provider, q, k, v, torch.where(keep, 0, -math.inf).to(dtype) if form == "bias" else keep)
    assert_close(provider, {"out": out}, {"out": v[:, :, :280].double().mean(2, True).expand(q.shape)})
    assert torch.autograd.grad(out.sum(), v)[0].isfinite().all()


@pytest.mark.parametrize("dim", [64, 128])
def test_huge_scores_pick_one_value_and_pass_it_the_gradient(device, dim):
    q, k, v = inputs(1, 1, 70, 300, dim, BF16, device)
    keep = torch.rand(70, 300, device=device) < 0.7
    qkv = q.detach() * 1e4, k.detach() * 1e4, v
    assert_close("triton", with_gradients("triton", *qkv, keep), expected(*qkv, keep=keep))


@pytest.mark.gpu
def test_huge_equal_scores_in_pieces_of_the_keys(device):
    q, k, v = inputs(1, 1, 128, 20000, 64, BF16, device, grad=False)
    keep = torch.rand(20000, device=device) < torch.linspace(0, 1, 20000, device=device)
    out = run("triton", torch.full_like(q, 30000), torch.full_like(k, 30000), v, keep)
    assert_close("triton", {"out": out}, {"out": v[:, :, keep].double().mean(2, True).expand(q.shape)})


def test_a_large_log_sum_exp_leaves_the_gradient_as_accurate_as_sdpas(device):
    q, k, v = inputs(1, 2, 128, 128, 64, HALF, device)
    qkv, keep = ((q + 60).detach(), (k - 60).detach(), v), torch.arange(128, device=device) < 100
    found = errors(with_gradients("triton", *qkv, keep), expected(*qkv, keep=keep))
    assert found["dv"] < 2**-9, found  # float32 holds such a log-sum-exp to that.


@both_providers
def test_a_loss_scale_that_sdpa_carries_does_not_overflow(device, provider):
    q, k, v = inputs(1, 2, 128, 128, 64, HALF, device)
    keep = torch.ones(128, 128, dtype=torch.bool, device=device).tril()
    grad_out = 1e4 * torch.randn_like(q).clamp(-3, 3)
    leaves = [x.detach().double().requires_grad_() for x in (q, k, v)]
    (wanted,) = torch.autograd.grad(reference.attention(*leaves, keep=keep)[0], leaves[0], grad_out.double())
    (found,) = torch.autograd.grad(run(provider, q, k, v, keep), q, grad_out)
    assert wanted.abs().max() < 65504 and relative_error(found, wanted) < 2**-9
