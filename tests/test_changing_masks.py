"""A `BlockMask` means what its `mask_mod` says at the time of the call."""

import pytest
import torch

from attention_dispatch import attention_dispatch
from attention_dispatch.backends import native_math
from attention_dispatch.masks import trace
from tests.adapters.checks import check, inputs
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
