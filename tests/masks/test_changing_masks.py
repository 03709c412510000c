"""A `BlockMask` means what its `mask_mod` says at the time of the call."""

import pytest
import torch

from attention_dispatch import attention_dispatch
from attention_dispatch.backends import native_math
from attention_dispatch.masks import trace
from tests import reference
from tests.backends.checks import check, inputs
from tests.changing_masks import CHANGES, LENGTH, changing, keep_within


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("provider", ["native", "native_math", "flex"])
def test_each_call_sees_the_present_values(provider, change):
    block_mask, set_reach = changing(change, "cpu")
    for reach in (3, 20):
        set_reach(reach)
        check(provider, inputs(LENGTH), block_mask, keep=keep_within(reach))


@pytest.mark.parametrize("change", ["int", "rebound tensor", "attribute"])
def test_a_recompute_in_the_backward_sees_the_forwards_values(change, monkeypatch):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", LENGTH**2)
    block_mask, set_reach = changing(change, "cpu")

    def attend(*qkv):
        set_reach(3)
        out = attention_dispatch(*qkv, block_mask, provider="native_math")
        set_reach(20)
        return out

    check("native_math", inputs(LENGTH, grad=True), keep=keep_within(3), attend=attend)


@pytest.mark.parametrize("change", ["int", "rebound tensor", "in place", "global", "inner function"])
def test_a_simple_function_is_traced_once(change):
    mask_mod, cpu = changing(change, "cpu")[0].mask_mod, torch.device("cpu")
    assert trace.trace(mask_mod, cpu) is trace.trace(mask_mod, cpu) is not None


def test_a_recompute_in_the_backward_sees_what_the_forwards_score_mod_did(monkeypatch):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", 64)
    qkv = [torch.randn(1, 2, 24, 8, requires_grad=True) for _ in range(3)]
    slopes = first_slopes = torch.tensor([0.1, 0.3], requires_grad=True)
    out = attention_dispatch(*qkv, score_mod=lambda score, b, h, i, j: score + slopes[h] * (j - i))
    slopes = torch.tensor([-1.0, 2.0], requires_grad=True)
    distances = torch.arange(24) - torch.arange(24)[:, None]
    wanted = reference.attention(*qkv, bias=first_slopes[:, None, None] * distances)[0]
    found, wanted = (torch.autograd.grad(x.square().sum(), [*qkv, first_slopes]) for x in (out, wanted))
    assert max(reference.relative_error(*pair) for pair in zip(found, wanted, strict=True)) < 1e-5
