"""How `low_rank` and `bonus` reach fla, on stand-ins for its kernels. test_accuracy.py runs the real ones."""

import math
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

from attention_dispatch import linear_attention, record
from attention_dispatch.linear import dispatch, fla
from attention_dispatch.linear.request import build_request
from tests.linear.linear_reference import COMBINATIONS, errors, make_inputs, paired, recurrence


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


@pytest.fixture
def usable(launched, monkeypatch):
    """`auto` finds fla installed, and able to take CPU tensors."""
    steps = {"native": dispatch.default_step("native")}
    steps["fla"] = SimpleNamespace(name="fla", problem=None, linear=fla, options=None)
    monkeypatch.setattr(dispatch, "default_step", lambda name: steps[name])
    monkeypatch.setattr(fla, "decline", lambda request, options: None)


@pytest.mark.parametrize(
    ("combination", "shift", "frozen", "provider"),
    [
        *(((dims, ("low_rank",)), -6, (), "native") for dims in (1, 3, 4)),
        ((4, ("beta", "low_rank", "bonus")), -6, (), "native"),
        ((4, ("low_rank",)), -0.6, (), "fla"),  # RWKV-7's strongest decay.
        ((4, ("low_rank",)), -6, ("log_decay",), "fla"),
        ((4, ("beta",)), -6, (), "fla"),
    ],
)
def test_auto_keeps_the_gradient_of_a_strong_decay(usable, combination, shift, frozen, provider):
    inputs = make_inputs(combination, (1, 2, 7, 5), 3)
    log_decay = inputs["log_decay"]
    log_decay[(1,) if log_decay.dim() == 1 else (0, 1, slice(None), 2)[: log_decay.dim()]] += shift
    with record() as calls:
        measured = errors(partial(linear_attention, return_state=True), inputs, frozen=frozen)
    assert [call.provider for call in calls] == [provider]
    assert all(error < 1e-5 for error in measured.values()), measured


def test_a_compiled_call_looks_at_each_decay(usable, launched):
    inputs = paired(make_inputs("rwkv7", (1, 1, 3, 4), 4))
    compiled = torch.compile(linear_attention, backend="eager")
    for log_decay, launches in ((-0.5, 1), (-6.0, 1), (-0.1, 2)):
        compiled(**inputs | {"log_decay": torch.tensor([log_decay], requires_grad=True)})
        assert len(launched) == launches


@pytest.mark.parametrize(
    ("heads", "length", "declines"), [(65536, 65, True), (65535, 65, False), (65536, 1, False)]
)
def test_the_chunked_kernels_decline_more_rows_than_a_grid_holds(monkeypatch, heads, length, declines):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with FakeTensorMode():
        x = torch.empty(1, heads, length, 1, dtype=torch.bfloat16, device="cuda")
        reason = fla.decline(build_request(x, x, x), None)
    assert "batch x heads is 65536" in reason if declines else reason is None
