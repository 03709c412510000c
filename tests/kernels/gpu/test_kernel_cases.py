"""Inputs on which other attention kernels have gone wrong."""

import pytest
import torch

from attention_dispatch import masks
from tests import reference
from tests.provider_checks import assert_close, check, expected, inputs, run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("own_kernels"),
    pytest.mark.parametrize("provider", ["triton", "fp8"]),
]
BF16 = torch.bfloat16


def make(batch, heads, q_len, k_len, **kwargs):
    return inputs(batch, heads, q_len, k_len, 128, BF16, "cuda", **kwargs)


@pytest.mark.parametrize("hidden", [range(44, 64), range(20), [*range(10, 20), *range(40, 45)]])
def test_padding_anywhere_hides_keys_and_no_queries(provider, hidden):
    keep = torch.ones(2, 1, 1, 64, dtype=torch.bool, device="cuda")
    keep[1, ..., list(hidden)] = False
    check(provider, *make(2, 4, 256, 64), keep, keep=keep)


@pytest.mark.parametrize("q_len, k_len", [(2, 5), (5, 2), (1, 1), (1, 700)])
def test_causal_is_top_left(provider, q_len, k_len):
    check(provider, *make(2, 4, q_len, k_len, grad=k_len > 1 < q_len), causal=True)


def test_the_edge_of_a_window(provider):
    q, k, _ = make(1, 1, 16, 16)
    out = run(provider, q, k, torch.eye(16, 128).to(q)[None, None], masks.sliding_window(3))
    assert out[0, 0, 9].nonzero().flatten().tolist() == [6, 7, 8, 9]


def test_rows_with_no_key_give_zeros(family, provider):
    keep = torch.rand(300, 200, device="cuda") < 0.5
    keep[7] = keep[64:256] = False
    q, k, v = make(1, 2, 300, 200)
    actual = check(provider, q, k, v, keep, keep=keep, lse=True)
    empty = ~keep.any(1)
    assert not actual["out"][:, :, empty].any() and not actual["dq"][:, :, empty].any()
    assert (run(provider, q, k, v, keep, return_lse=True)[1][:, :, empty] == -torch.inf).all()


def test_a_first_tile_at_the_dtypes_minimum(provider):
    bias = torch.zeros(2, 1, 1, 441, dtype=BF16, device="cuda")
    bias[..., :128] = torch.finfo(BF16).min
    check(provider, *make(2, 12, 441, 441), bias, bias=bias)


def test_very_low_scores_give_finite_gradients(provider):
    q, k, v = make(1, 1, 704, 704)
    keep = torch.ones(704, 704, dtype=torch.bool, device="cuda")
    grads = torch.autograd.grad(run(provider, q * 0.1 + 4, k * 0.1 - 4, v, keep).sum(), (q, k, v))
    assert all(grad.isfinite().all() for grad in grads)


def test_a_mask_that_broadcasts_over_keys(provider):
    keep = torch.rand(2, 1, 150, 1, device="cuda") < 0.8
    check(provider, *make(2, 4, 150, 270), keep, keep=keep)


def test_large_hidden_keys_do_not_leak(family, provider):
    q, k, v = make(2, 4, 150, 270, grad=False)
    k[:, :, 200:] = v[:, :, 200:] = 3e4
    keep = torch.arange(270, device="cuda") < 200
    for mask in (keep, keep.expand(150, 270).contiguous()):
        check(provider, *[x.requires_grad_() for x in (q, k, v)], mask, keep=keep)


def test_offsets_past_32_bits(provider):
    fused = torch.randn(1, 101_000, 3, 56, 128, dtype=BF16, device="cuda")
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    assert (q.shape[2] - 256) * q.stride(2) > 2**31
    out = run(provider, q, k, v, masks.sliding_window(127))[:, -1:, -128:]
    keep = torch.ones(256, 256, dtype=torch.bool).tril().triu(-127)[128:]
    assert_close(
        provider, {"out": out}, expected(q[:, -1:, -128:], k[:, -1:, -256:], v[:, -1:, -256:], keep=keep)
    )


def test_a_batch_past_the_grid_limit(provider):
    q, k, v = make(66_000, 1, 16, 16)
    out = run(provider, q, k, v)
    (grad,) = torch.autograd.grad(out, k, torch.ones_like(out))
    last = [x[-50:].detach().double().requires_grad_() for x in (q, k, v)]
    wanted = reference.attention(*last)[0]
    (wanted_grad,) = torch.autograd.grad(wanted.sum(), last[1])
    assert_close(provider, {"out": out[-50:], "dk": grad[-50:]}, {"out": wanted, "dk": wanted_grad})


def test_a_gradient_with_no_strides_and_untouched_inputs(provider):
    given = (*make(2, 2, 200, 300), torch.rand(200, 300, device="cuda") < 0.5)
    copies = [x.detach().clone() for x in given]
    out = run(provider, *given)
    out.sum().backward()
    assert all(map(torch.equal, given, copies))
    q, k, v = (x.double().requires_grad_() for x in copies[:3])
    wanted = reference.attention(q, k, v, keep=given[3])[0]
    wanted.sum().backward()
    actual = {"out": out, "dq": given[0].grad, "dv": given[2].grad}
    assert_close(provider, actual, {"out": wanted, "dq": q.grad, "dv": v.grad})


def test_halves_merge_by_their_log_sum_exp(provider):
    q, k, v = make(2, 2, 200, 600, grad=False)
    keep = torch.ones(2, 1, 1, 600, dtype=torch.bool, device="cuda")
    keep[1, ..., :300] = False
    halves = [slice(300), slice(300, None)]
    parts = [run(provider, q, k[:, :, s], v[:, :, s], keep[..., s], return_lse=True) for s in halves]
    shares = torch.stack([lse for _, lse in parts]).softmax(0)[..., None]
    merged = (shares * torch.stack([out for out, _ in parts])).sum(0).to(BF16)
    assert_close(provider, {"out": merged}, expected(q, k, v, keep=keep))


def test_masks_made_and_freed_in_turn(provider):
    qkv = make(1, 2, 200, 300, grad=False)
    for _ in range(20):
        keep = torch.rand(200, 300, device="cuda") < 0.5
        check(provider, *qkv, keep, keep=keep)
        keep.data[:, :128] = False
        check(provider, *qkv, keep, keep=keep)
