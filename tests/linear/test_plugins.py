"""Providers of linear attention come from the same registry as the others."""

from types import SimpleNamespace

import pytest
import torch
from pydantic import BaseModel

from attention_dispatch import (
    AttentionError,
    FallbackWarning,
    InvalidArguments,
    explain,
    linear_attention,
    record,
    register_provider,
)
from attention_dispatch.cli import main
from attention_dispatch.conformance import verify
from attention_dispatch.linear import native
from attention_dispatch.linear.request import LinearResult
from tests import reference
from tests.linear.linear_reference import recurrence
from tests.probes import Times

QKV = torch.randn(3, 1, 2, 9, 4, generator=torch.Generator().manual_seed(0))
EXPECTED = (QKV[0].double() @ QKV[1].double().mT).tril() @ QKV[2].double() / 2


class Quadratic:
    """The plain recurrence as two products."""

    def decline(self, request, options):
        extra = request.features - {"grad", "initial_state", "return_state"}
        return f"can't honour {', '.join(sorted(extra))}" if extra else None

    def run(self, request, options):
        query, key, value = request.query * request.scale, request.key, request.value
        state = key.new_zeros(request.state_shape) if request.initial_state is None else request.initial_state
        out = (query @ key.mT).tril() @ value + query @ state
        return LinearResult(out * getattr(options, "gain", 1), state + key.mT @ value)


@pytest.fixture(autouse=True)
def quadratic():
    register_provider("quadratic", SimpleNamespace(LINEAR=Quadratic()))


def test_it_runs_eagerly_and_compiled():
    with record() as calls:
        out = linear_attention(*QKV, provider="Quadratic")
    assert [call.provider for call in calls] == ["quadratic"]
    assert reference.relative_error(out, EXPECTED) < 1e-6

    class Options(BaseModel):
        gain: float = 3

    register_provider("thrice", SimpleNamespace(LINEAR=Quadratic(), Options=Options))
    compiled = torch.compile(linear_attention, backend="eager", fullgraph=True)
    assert reference.relative_error(compiled(*QKV, provider="thrice"), 3 * EXPECTED) < 1e-6


def test_what_it_declines_goes_on():
    with pytest.warns(FallbackWarning, match="can't honour beta, log_decay"), record() as calls:
        linear_attention(*QKV, beta=torch.ones(1, 2, 9), log_decay=-torch.ones(2), provider="quadratic")
    with pytest.warns(FallbackWarning, match="torch.func"):
        torch.func.grad(lambda q: linear_attention(q, *QKV[1:], provider="quadratic").sum())(QKV[0])
    assert [call.provider for call in calls] == ["native"]
    assert "only linear" in explain(*QKV, provider="quadratic").declined["quadratic"]


@pytest.mark.parametrize(
    ("name", "given"), [("low_rank", (-QKV[1] / 9, QKV[2] / 9)), ("bonus", torch.ones(2, 4))]
)
def test_it_gets_low_rank_and_bonus_only_if_it_lists_them(name, given):
    careless = SimpleNamespace(decline=lambda request, options: None, run=QUADRATIC.run)
    register_provider("careless", SimpleNamespace(LINEAR=careless))
    register_provider(
        "able",
        SimpleNamespace(LINEAR=SimpleNamespace(FEATURES={name}, decline=careless.decline, run=native.run)),
    )
    with record() as calls:
        out = linear_attention(*QKV, **{name: given}, provider="quadratic,careless,able")
    (call,) = calls
    assert call.provider == "able"
    assert call.declined["quadratic"] == f"can't honour {name}"
    assert f"FEATURES lack {name}" in call.declined["careless"]
    assert reference.relative_error(out, recurrence(*QKV, **{name: given})[0]) < 1e-5


def test_one_provider_may_serve_both_kinds():
    both = Times(2)
    both.LINEAR = f"{__name__}:QUADRATIC"
    register_provider("both", both)
    assert explain(*QKV, provider="both").provider == "both"
    with record() as calls:
        linear_attention(*QKV, provider="both")
    assert [call.provider for call in calls] == ["both"]


QUADRATIC = Quadratic()


def test_verify_checks_it():
    report = verify("linear:quadratic", cases=["linear-plain-63", "linear-delta-63"], device="cpu")
    assert {one.case: one.status for one in report.outcomes} == {
        "linear-plain-63": "right",
        "linear-delta-63": "declined",
    }
    assert "linear:quadratic" in {one.provider for one in verify(cases="linear-plain-1").outcomes}


def test_an_incomplete_adapter_is_told_what_it_lacks():
    with pytest.raises(InvalidArguments, match="LINEAR=.*has no decline"):
        register_provider("half", SimpleNamespace(LINEAR=SimpleNamespace(run=QUADRATIC.run)))
    stateless = SimpleNamespace(decline=QUADRATIC.decline, run=lambda request, _: LinearResult(request.value))
    register_provider("stateless", SimpleNamespace(LINEAR=stateless))
    with pytest.raises(AttentionError, match="or decline return_state"):
        linear_attention(*QKV, return_state=True, provider="stateless")


@pytest.mark.parametrize("linear", ["missing.module", False, 3])
def test_a_bad_linear_adapter_leaves_softmax_attention_alone(linear):
    plugin = Times(2)
    plugin.LINEAR = linear
    register_provider("mostly", plugin)
    assert explain(*QKV, provider="mostly").provider == "mostly"
    with pytest.warns(FallbackWarning, match="can't be used" if linear else "no linear attention"):
        linear_attention(*QKV, provider="mostly")


def test_the_commands_know_it_and_run_none_that_downloads(capsys):
    register_provider("fetched", SimpleNamespace(LINEAR=QUADRATIC, DOWNLOADS=True))
    assert "only when named" in verify(cases="linear-plain-1").unavailable["linear:fetched"]
    assert main(["bench", "--linear=plain", "--shape=1,1,8,8", "--device=cpu", "--budget=0.001"]) == 0
    printed = capsys.readouterr().out
    assert "quadratic" in printed and "fetched" not in printed
    assert main(["list"]) == 0 and "for linear attention only" in capsys.readouterr().out
    assert verify("linear:auto", cases="linear-plain-1").passed
