"""Calls under `torch.jit.trace`, which makes a tensor of each size."""

import logging

import pytest
import torch

from attention_dispatch import attention_dispatch, attention_provider, linear_attention, masks, record, tune
from attention_dispatch.errors import InvalidArguments
from tests import reference

pytestmark = [pytest.mark.torchscript, pytest.mark.filterwarnings("ignore")]
CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()


def example():
    return torch.randn(1, 2, 6, 8, requires_grad=True)


def trace(function):
    return torch.jit.trace(function, example(), check_trace=False)


def attend(x):
    return attention_dispatch(x, x, x, is_causal=True)


def assert_right(traced, scale=None):
    x, grad = example(), example().detach()
    wide = x.detach().double().requires_grad_()
    out, wanted = traced(x), reference.attention(wide, wide, wide, keep=CAUSAL, scale=scale)[0]
    assert reference.relative_error(out, wanted) < 1e-5
    grads = torch.autograd.grad(out, x, grad) + torch.autograd.grad(wanted, wide, grad.double())
    assert reference.relative_error(*grads) < 1e-5
    assert "aten::scaled_dot_product_attention" in str(traced.graph)


@pytest.mark.parametrize("provider", ["auto", "triton"])
@pytest.mark.parametrize("mask", [{"is_causal": True}, {"attn_mask": CAUSAL}, {"attn_mask": masks.causal()}])
@pytest.mark.parametrize("scale_of", [lambda size: -0.5, lambda size: 0, lambda size: -(size**-0.5)])
def test_a_scale_of_zero_or_less(provider, mask, scale_of):
    with record() as calls:
        traced = trace(
            lambda x: attention_dispatch(x, x, x, scale=scale_of(x.shape[3]), provider=provider, **mask)
        )
    assert [call.provider for call in calls] == ["native"]
    assert_right(traced, scale_of(8))


def test_the_log_has_plain_sizes(caplog):
    with caplog.at_level(logging.INFO, "attention_dispatch"):
        traced = trace(attend)
        trace(lambda x: linear_attention(x, x, x))
    assert ["native runs (query (1, 2, 6, 8)" in each.getMessage() for each in caplog.records] == [True, True]
    assert_right(traced)


def test_a_record_has_plain_sizes():
    with record() as calls:
        trace(attend)
    assert repr(calls[0].query_shape) == "(1, 2, 6, 8)"


def test_checks_name_the_input_when_torch_checks_the_trace():
    with attention_provider("auto", checks=True), pytest.raises(Exception, match="query holds NaN") as caught:
        torch.jit.trace(attend, torch.full((1, 2, 6, 8), torch.nan))
    assert isinstance(caught.value.__cause__ or caught.value, InvalidArguments)


def test_tuning_passes_a_trace_over(tmp_path):
    with tune(tmp_path / "tuning.json", providers="native") as tuning:
        traced = trace(attend)
        attend(torch.randn(1, 2, 9, 8))
    assert [call.signature.query for call in tuning.calls] == [(1, 2, 9, 8)]
    assert_right(traced)


def test_fp8_emulated_declines():
    with attention_provider("fp8_emulated", min_seq=0), record() as calls:
        traced = trace(attend)
    assert "torch.jit.trace" in calls[0].declined["fp8_emulated"]
    assert_right(traced)
