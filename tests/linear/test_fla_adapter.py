"""How `low_rank` and `bonus` reach fla, on stand-ins for its kernels. test_accuracy.py runs the real ones."""

import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from attention_dispatch.linear import fla
from attention_dispatch.linear.request import build_request
from tests.linear.linear_reference import COMBINATIONS, errors, make_inputs, recurrence


def kernel(name, launched, q, k, v, scale, initial_state, output_final_state, cu_seqlens, **others):
    """Its tensors are (batch, length, heads, dim), but for RWKV-6's `u`."""
    launched.append(name)
    bonus = others.pop("u", None)
    given = {label: x.transpose(1, 2) for label, x in others.items() if x is not None}
    if "rwkv6" in name:
        assert given["w"].shape == k.transpose(1, 2).shape and bonus.shape == k.shape[2:]
        terms = {"log_decay": given.pop("w"), "bonus": bonus}
    elif "dplr" in name:
        assert others["a"].shape == others["b"].shape == others["gk"].shape == k.shape
        terms = {"log_decay": given.pop("gk"), "low_rank": (given.pop("a"), given.pop("b"))}
    else:
        terms = {
            "beta": given.pop("beta", None),
            "log_decay": given.pop("gk" if "gk" in given else "g", None),
        }
    assert not given
    if name.startswith("chunk"):
        assert terms["log_decay"] is None or terms["log_decay"].isfinite().all()
    else:
        assert not any(x.requires_grad for x in (q, k, v))
    qkv = (x.transpose(1, 2) for x in (q, k, v))
    out, state = recurrence(*qkv, **terms, scale=scale, initial_state=initial_state, cu_seqlens=cu_seqlens)
    return out.transpose(1, 2).to(v.dtype), state.float() if output_final_state else None


@pytest.fixture
def launched(monkeypatch):
    names = []

    class Ops:
        def __getattr__(self, name):
            return partial(kernel, name, names)

    monkeypatch.setitem(
        sys.modules, "fla", SimpleNamespace(ops=Ops(), utils=SimpleNamespace(IS_NVIDIA_HOPPER=False))
    )
    return names


def attend(**arguments):
    return fla.run(build_request(**arguments, return_state=True), None)


@pytest.mark.parametrize("grad", [True, False], ids=["chunk", "fused_recurrent"])
@pytest.mark.parametrize(
    "combination",
    [x for x in COMBINATIONS if {"low_rank", "bonus"} & set(x[1])],
    ids=lambda x: "-".join([str(x[0]), *x[1]]),
)
def test_each_combination_is_one_launch(launched, combination, grad):
    decay_dims, extras = combination
    inputs = make_inputs(combination, (1, 2, 7, 5), 3, sequences=4)
    if decay_dims:
        inputs["log_decay"].view(-1)[1] = -math.inf
    measured = errors(attend, inputs, grad=grad, scale=0.3, cu_seqlens=torch.tensor([0, 1, 1, 7, 7]))
    assert all(error < 1e-5 for error in measured.values()), measured
    (name,) = launched
    assert name.startswith("chunk" if grad else "fused_recurrent")
    assert name.endswith("dplr_delta_rule") == ("low_rank" in extras)
    assert name.endswith("rwkv6") == (combination == (4, ("bonus",)))


@pytest.mark.parametrize(
    ("heads", "length", "declines"), [(65536, 65, True), (65535, 65, False), (65536, 1, False)]
)
def test_the_chunked_kernels_decline_more_rows_than_a_grid_holds(monkeypatch, heads, length, declines):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with FakeTensorMode():
        x = torch.empty(1, heads, length, 1, dtype=torch.bfloat16, device="cuda")
        reason = fla.decline(build_request(x, x, x), None)
    assert "batch x heads is 65536" in reason if declines else reason is None
