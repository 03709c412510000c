"""The audit finds the layer that a lossy provider hurts, and its lines keep that layer exact."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from attention_dispatch import (
    AttentionError,
    InvalidArguments,
    apply_provider,
    attention_dispatch,
    audit,
    record,
)
from tests import reference
from tests.probes import providers, stack
from tests.reference import relative_error

LENGTH, WIDTH = 256, 64


class Attention(torch.nn.Module):
    """With `outlier`, one channel of the keys dwarfs the rest, which 8 bits then can't resolve."""

    def __init__(self, outlier=False):
        super().__init__()
        self.project = torch.nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        torch.nn.init.normal_(self.project.weight, std=WIDTH**-0.5)
        if outlier:
            self.project.weight.data[0] = 0
            self.project.weight.data[WIDTH] *= 300

    def qkv(self, x):
        return self.project(x)[:, None].chunk(3, -1)

    def forward(self, x):
        return x + F.scaled_dot_product_attention(*self.qkv(x))[:, 0]


def planted(device, dtype):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Attention(), Attention(outlier=True), Attention())
    return model.to(device, dtype), torch.randn(1, LENGTH, WIDTH).to(device, dtype)


@pytest.mark.parametrize(
    "provider, device", [("fp8_emulated", "cpu"), pytest.param("fp8", "cuda", marks=pytest.mark.hopper)]
)
@torch.no_grad()
def test_a_planted_bad_layer_is_found_and_kept_exact(installed, provider, device):
    model, x = planted(device, torch.bfloat16)
    exact = model(x)
    with audit(model, provider, max_error=0.08, min_seq=0) as report:
        assert torch.equal(model(x), exact)
    assert report.keep_exact == ["1"] and report.errors["1"] > 3 * max(report.errors["0"], report.errors["2"])
    assert "keep exact" in str(report).splitlines()[2]

    exec(report.code, {"model": model, "apply_provider": apply_provider})
    with record() as calls:
        model(x)
    assert [name == provider for name in providers(calls)] == [True, False, True]
    lossy = attention_dispatch(*model[0].qkv(x), attention_kwargs={"min_seq": 0}, provider=provider)
    measured = relative_error(lossy, reference.attention(*model[0].qkv(x))[0])
    assert report.errors["0"] == pytest.approx(measured, rel=0.05)


def test_each_layer_gets_its_worst_call_and_recomputes_are_not_counted(probes):
    model, other, x = stack(1, 1), stack(1), torch.randn(2, 5, 16)
    with audit(model, "times_1", gain=1.25) as report:
        checkpoint(model, other(x), use_reentrant=False).sum().backward()
    assert report.errors == pytest.approx({"0": 0.25, "1": 0.25}, rel=1e-3)
    assert [line.split()[:2] for line in str(report).splitlines()[1:3]] == [["0", "1"], ["1", "1"]]
    assert report.code.startswith("apply_provider(model, 'times_1', gain=1.25)\n")


def test_a_provider_that_declines_says_why():
    model = stack(1)
    with audit(model, min_seq=0) as report:
        model(torch.randn(2, 5, 16))
    assert report.errors == {} and "fp8_emulated" in str(report) and "apply_provider" not in str(report)


def test_mistakes():
    with pytest.raises(InvalidArguments, match="pipe.transformer"), audit(object()):
        pytest.fail("the block was entered")
    with pytest.raises(AttentionError, match="run it in the block"), audit(stack(1)):
        pass
