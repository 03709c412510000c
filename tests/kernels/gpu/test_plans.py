"""Calls of one signature share a plan, and give it their own addresses."""

from unittest import mock

import pytest
import torch

from tests.provider_checks import check, inputs

pytest.importorskip("triton")

from attention_dispatch.kernels.ops import programs

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.usefixtures("own_kernels"),
    pytest.mark.parametrize("provider", ["triton", "fp8"]),
]


@pytest.fixture
def drafts():
    """Counts the programs that are worked out."""
    with (
        mock.patch.object(programs, "_programs", {}),
        mock.patch.object(programs, "Program", wraps=programs.Program) as draft,
    ):
        yield draft


def make(q_len, k_len, heads=4, **kwargs):
    return inputs(2, heads, q_len, k_len, 128, torch.bfloat16, "cuda", **kwargs)


@pytest.mark.parametrize("form", ["split", "causal", "keys", "dense", "bias and lse", "decode"])
def test_new_tensors_of_one_geometry(family, drafts, provider, form):
    held = []  # So that no address comes twice.
    for _ in range(4):
        qkv, arguments = make(300, 2904), {}
        if form == "causal":  # More blocks than multiprocessors, which then draw from a counter.
            qkv, arguments = make(1100, 1100, heads=9), {"causal": True}
        elif form in ("keys", "dense"):
            keep = torch.rand(2, 1, 1 if form == "keys" else 300, 2904, device="cuda") < 0.7
            arguments = {"mask": keep, "keep": keep}
        elif form == "bias and lse":
            bias = torch.randn(1, 4, 300, 2904, device="cuda").bfloat16()
            arguments = {"mask": bias, "bias": bias, "lse": True}
        elif form == "decode":
            keep = torch.rand(2, 1, 1, 2904, device="cuda") < 0.7
            qkv, arguments = make(1, 2904, heads=8, kv_heads=2), {"mask": keep, "keep": keep, "lse": True}
        held += [qkv, arguments, check(provider, *qkv, **arguments)]
    assert drafts.call_count <= 3  # A forward, and a backward for the gradient expected and the one given.


@pytest.mark.parametrize("k_len, dim", [(49, 32), (256, 64)])
@pytest.mark.parametrize("shared_shape", [(32, 4, 70), (1, 4, 70), (1, 1, 70), (32, 1, 1)], ids=str)
def test_a_learned_bias(drafts, provider, shared_shape, k_len, dim):
    held = []
    for _ in range(4):
        qkv = inputs(32, 4, 70, k_len, dim, torch.bfloat16, "cuda")
        bias = torch.randn(*shared_shape, k_len, device="cuda").bfloat16().requires_grad_()
        held += [qkv, bias, check(provider, *qkv, bias, bias=bias)]
    assert drafts.call_count <= 3


def test_inputs_that_were_one_tensor_when_planned(drafts, provider):
    x, y, z = make(300, 300, grad=False)
    for qkv in [(x, y, y)] * 2 + [(x, y, z)]:
        check(provider, *qkv)
    assert drafts.call_count == 1


def test_a_call_that_copies_an_input_copies_each_call_s_own(drafts, provider):
    for _ in range(4):
        q, k, v = make(300, 300, grad=False)
        check(provider, q, torch.stack([k, k], -1)[..., 0], v)
    assert drafts.call_count == 1
