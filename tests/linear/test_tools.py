"""`verify` and `bench` on linear attention."""

import json
from dataclasses import replace
from functools import partial

import pytest

from attention_dispatch.cli import main
from attention_dispatch.conformance import verify
from attention_dispatch.linear import native, recurrent

run = partial(native.run, options=None)


@pytest.mark.slow
def test_native_passes_verify():
    outcomes = verify("linear:native", cases="!*-1000", device="cpu").outcomes
    assert len(outcomes) == 64 and {outcome.status for outcome in outcomes} == {"right"}


def overwrite_state(request):
    result = run(replace(request, initial_state=request.initial_state.clone()))
    request.initial_state.data.zero_()
    return result


@pytest.mark.parametrize(
    ("fault", "case", "reason"),
    [
        (lambda r: run(replace(r, scale=0.125)), "plain-63", "out has an error"),
        (lambda r: run(replace(r, beta=None)), "delta-63", "out has an error"),
        (lambda r: run(replace(r, initial_state=None)), "gla-decode", "out has an error"),
        (lambda r: run(replace(r, offsets=(0, 1, 64, 65, 200))), "gla-packed", "out has an error"),
        (
            lambda r: run(replace(r, log_decay=r.log_decay.detach())),
            "retention-63",
            "grad_log_decay is missing",
        ),
        (lambda r: run(replace(r, low_rank=r.low_rank[::-1])), "rwkv7-63", "out has an error"),
        (lambda r: run(replace(r, low_rank=None)), "comba-decode", "out has an error"),
        (lambda r: run(replace(r, bonus=None)), "rwkv6-1", "out has an error"),
        (lambda r: run(replace(r, bonus=r.bonus.detach())), "all-terms-63", "grad_bonus is missing"),
        (overwrite_state, "plain-1", "overwrote initial_state"),
    ],
)
def test_verify_catches_planted_faults(fault, case, reason, monkeypatch):
    monkeypatch.setattr(native, "run", lambda request, options: fault(request))
    (outcome,) = verify("linear:native", cases=f"linear-{case}", device="cpu").outcomes
    assert outcome.status == "wrong" and reason in outcome.reason


def test_verify_catches_a_fault_that_all_of_native_shares(monkeypatch):
    def with_half_the_decay(query, key, value, log_decay, *others):
        return tokens(query, key, value, log_decay / 2, *others)

    tokens = recurrent.Tokens
    monkeypatch.setattr(recurrent, "Tokens", with_half_the_decay)
    monkeypatch.setattr(tokens, "map", lambda self, f: tokens(*(x if x is None else f(x) for x in self)))
    (outcome,) = verify("linear:native", cases="linear-gla-1", device="cpu").outcomes
    assert outcome.status == "wrong" and "out has an error" in outcome.reason


@pytest.mark.parametrize("variant", ["Gated_Delta", "all-terms"])
def test_bench_times_native_against_the_token_loop(variant, tmp_path):
    path = tmp_path / "linear.json"
    flags = f"--linear {variant} --shape 1,2,40,8 --providers native --device cpu --budget 0.01"
    assert main(["bench", *flags.split(), "--json", str(path)]) == 0
    measurements = json.loads(path.read_text())["measurements"]
    assert [one["contender"] for one in measurements] == ["token-loop", "native"] * 2
    assert all(one["error"] < 1e-5 and "token-loop" in one["speedups"] for one in measurements)


def test_bench_suggests_the_nearest_variant(capsys):
    assert main(["bench", "--linear", "retension"]) == 2
    assert "did you mean 'retention'" in capsys.readouterr().err
