"""From its third call on, a geometry's launches are replayed with new addresses."""

from unittest import mock

import pytest
import torch

from tests.provider_checks import check, inputs

pytest.importorskip("triton")

from attention_dispatch.kernels.runtime import launch, replay

pytestmark = [
    pytest.mark.hopper,
    pytest.mark.usefixtures("own_kernels"),
    pytest.mark.parametrize("provider", ["triton", "fp8"]),
]


@pytest.fixture
def replays():
    if not launch._DIRECT:
        pytest.skip("this Triton's launcher is not called directly")
    with (
        mock.patch.object(replay, "_tapes", {}),
        mock.patch.object(replay, "_play", wraps=replay._play) as play,
    ):
        yield play


def make(q_len, k_len, heads=4, **kwargs):
    return inputs(2, heads, q_len, k_len, 128, torch.bfloat16, "cuda", **kwargs)


@pytest.mark.parametrize("form", ["split", "causal", "keys", "dense", "bias and lse", "decode"])
def test_new_tensors_of_one_geometry(family, replays, provider, form):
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
    assert replays.call_count == 4  # Two forwards and two backwards.


@pytest.mark.parametrize("k_len, dim", [(49, 32), (256, 64)])
@pytest.mark.parametrize("shared_shape", [(32, 4, 70), (1, 4, 70), (1, 1, 70), (32, 1, 1)], ids=str)
def test_a_learned_bias(replays, provider, shared_shape, k_len, dim):
    held = []
    for _ in range(4):
        qkv = inputs(32, 4, 70, k_len, dim, torch.bfloat16, "cuda")
        bias = torch.randn(*shared_shape, k_len, device="cuda").bfloat16().requires_grad_()
        held += [qkv, bias, check(provider, *qkv, bias, bias=bias)]
    assert replays.call_count == 4


def test_inputs_that_were_one_tensor_when_recorded(replays, provider):
    x, y, z = make(300, 300, grad=False)
    for qkv in [(x, y, y)] * 2 + [(x, y, z)]:
        check(provider, *qkv)
    assert replays.call_count == 1


def test_a_call_that_copies_an_input_is_never_replayed(replays, provider):
    for _ in range(4):
        q, k, v = make(300, 300, grad=False)
        check(provider, q, torch.stack([k, k], -1)[..., 0], v)
    assert not replays.called
