"""The portable 8-bit forward against float64, and against its PyTorch twin, which rounds as it does."""

import math

import pytest
import torch

from attention_dispatch.backends import fp8_emulated
from attention_dispatch.kernels.portable import backward, forward_8bit
from attention_dispatch.kernels.portable.backward_8bit_inputs import centred
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from attention_dispatch.request import Request
from tests import reference
from tests.kernels.interpreted.test_portable import expected_of, inputs, patchy, problem_of
from tests.reference import relative_error

pytestmark = [
    pytest.mark.usefixtures("seeded_on_8bit_cores"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, on infinities that are meant.
]

# Each e4m3 rounding costs about 0.027 on normal inputs. INT8 scores leave two of them, FP8 scores four.
TOLERANCE = {"int8": 0.05, "fp8": 0.07}
TWIN_TOLERANCE = 0.005  # A few roundings fall the other way.
# FP8 tensor cores truncate as they sum a score, and the twin does not. An H100 gives up to 0.0054.
TRUNCATED_TWIN_TOLERANCE = 0.006


def request_of(problem, keep):
    names = "scale", "band", "bias", "softcap", "sinks"
    return Request(
        *problem[:3], keep=keep, return_lse=True, **{name: getattr(problem, name) for name in names}
    )


def twin(problem, keep, qk, tau):
    return fp8_emulated.run(request_of(problem, keep), fp8_emulated.Options(qk=qk, repair_tau=tau))


def without_ties(q):
    """Halves often fall just between two codes. A GPU may round those either way, which moves a whole row."""
    scaled = 127 * q.double() / q.abs().amax(3, keepdim=True).clamp_min(1e-4)
    return q.masked_fill((scaled % 1 - 0.5).abs() < 1e-3, 0)


def check(q, k, v, *, qk="int8", tau=-1.0, keep=None, **features):
    q = without_ties(q) if qk == "int8" else q
    problem = problem_of(q, k, v, keep=keep, **features)
    assert forward_8bit.decline(problem) is None
    out, lse = forward_8bit.forward(problem, True, qk, tau)
    expected, expected_lse = expected_of(
        problem, keep, [x.double() for x in (q, k, v, problem.bias) if x is not None]
    )
    seen = expected_lse > -math.inf
    assert relative_error(out, expected) < TOLERANCE[qk]
    assert torch.equal(lse > -math.inf, seen) and not out[~seen].any()
    assert (lse - expected_lse)[seen].abs().mean() < TOLERANCE[qk]
    if not problem.dropout_p:
        twin_out, twin_lse = twin(problem, keep, qk, tau)
        assert (lse - twin_lse)[seen].abs().mean() < TWIN_TOLERANCE
        truncates = q.is_cuda and qk == "fp8"
        assert relative_error(out, twin_out) < (TRUNCATED_TWIN_TOLERANCE if truncates else TWIN_TOLERANCE)
    return relative_error(out, expected)


@pytest.mark.parametrize("qk", TOLERANCE)
@pytest.mark.parametrize("dims", [(40, 64), (128, 128), (256, 160)], ids=str)
def test_head_sizes_with_offset_keys(device, qk, dims):
    q, k, v = inputs(device, 70, 200, kv_heads=1, dims=dims)
    check(q, k + 1, v, qk=qk)


@pytest.mark.parametrize("band", [CAUSAL, Band(-70, 40), Band(150)], ids=str)
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_bands_and_scales(device, band, scale):
    check(*inputs(device, 140, 260, heads=1), band=band, scale=scale)


def test_mask_bias_and_softcap(device):
    bias = torch.randn(1, 2, 130, 260, device=device)
    check(*inputs(device, 130, 260), keep=patchy(130, 260, device), bias=bias, softcap=5.0)


def test_sinks_see_the_key_mean_and_dropout_matches_the_exact_kernel(device):
    q, k, v = inputs(device, dims=(32, 128))
    sinks = torch.tensor([5.0, -1.0], device=device)
    check(q, k + 1, v, sinks=sinks)
    check(q, k + 1, v, sinks=sinks, dropout_p=0.2, seed=torch.tensor([3], device=device))


def test_hidden_keys_and_zero_blocks_set_no_scale(device):
    q, k, v = inputs(device, 130, 270)
    q[:, :, :64], v[..., 3] = 0, 0
    k[:, :, 200:], v[:, :, 200:] = 3e4, 3e4
    check(q, k, v, keep=torch.arange(270, device=device).view(1, 1, 1, -1) < 200)


def test_huge_scores_stay_finite(device):
    q, k, v = inputs(device)
    assert forward_8bit.forward(problem_of(q * 1e4, k * 1e4, v), False, "int8", -1.0)[0].isfinite().all()


def test_repair_trades_8bit_tiles_for_exact_ones(device):
    q, k, v = inputs(device, 130, 520, heads=1)
    keep = patchy(130, 520, device)
    never, partly, always = (check(q, k, v, keep=keep, tau=tau) for tau in (2.0, 0.12, 0.0))
    assert always < 2**-10 < partly < 0.9 * never


@pytest.mark.parametrize("band", [CAUSAL, OPEN], ids=str)
def test_exact_backward_on_centred_inputs_agrees(device, band):
    problem = problem_of(*inputs(device), band=band)
    out, lse = forward_8bit.forward(problem, True, "int8", -1.0)
    grad_out = torch.randn_like(out)
    replayed, replayed_lse, *_ = centred(problem, lse, "int8", -1.0)
    grads = backward.backward(replayed, out, replayed_lse, grad_out, None)
    leaves = [x.double().requires_grad_() for x in problem[:3]]
    expected = torch.autograd.grad(
        reference.attention(*leaves, causal=band == CAUSAL)[0], leaves, grad_out.double()
    )
    assert all(relative_error(*pair) < 0.08 for pair in zip(grads[:3], expected, strict=True))
    leaves = [x.clone().requires_grad_() for x in problem[:3]]
    twin_out = twin(problem_of(*leaves, band=band), None, "int8", -1.0).out
    twins = torch.autograd.grad(twin_out, leaves, grad_out)
    assert all(relative_error(*pair) < TWIN_TOLERANCE for pair in zip(grads[:3], twins, strict=True))


@pytest.mark.gpu
def test_long_sums_do_not_drift(device):
    def error(k_len):
        q, k, v = inputs(device, 64, k_len, heads=1, dims=(128, 128), dtype=torch.bfloat16)
        out, _ = forward_8bit.forward(problem_of(q, k, v + 1), False, "int8", -1.0)
        return relative_error(out, reference.attention(q, k, v + 1)[0])

    assert error(131_072) < 2 * error(4096) < 0.01
