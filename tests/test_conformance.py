"""The conformance suite on every usable provider, and on adapters with planted faults."""

import json

import pytest
import torch

from attention_dispatch import InvalidArguments, UnknownProvider, register_provider, registry
from attention_dispatch.backends import native
from attention_dispatch.cli import main
from attention_dispatch.conformance import Report, entrants, reference, verify
from attention_dispatch.files import read_versioned
from tests import planted
from tests import reference as test_reference

# On a CPU flex spends many seconds in the C++ compiler for each case, so here it gets a few.
FLEX_ON_A_CPU = ["causal-more-keys", "documents-causal", "grad-plain"]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    yield
    registry._entry_points.cache_clear()
    registry.forget()


@pytest.fixture
def installed_plugins(tmp_path, monkeypatch):
    """Worker processes know a plugin only by its entry point."""
    info = tmp_path / "planted-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: planted\nVersion: 1.0\n")
    points = "".join(f"{name} = tests.planted:{name}\n" for name in ("sound", "crashes", "hangs"))
    (info / "entry_points.txt").write_text(f"[attention_dispatch.providers]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    registry._entry_points.cache_clear()


def statuses(report):
    return {(outcome.provider, outcome.case): outcome.status for outcome in report.outcomes}


@pytest.mark.parametrize("provider", registry.names())
def test_no_provider_is_wrong(provider):
    if problem := registry.load(provider).problem:
        pytest.skip(problem)
    if entrants.downloads(provider):
        pytest.skip("would download a kernel")
    on_gpu = torch.cuda.is_available()
    cases = FLEX_ON_A_CPU if provider == "flex" and not on_gpu else "*"
    report = verify(provider, cases=cases, jobs=4 if on_gpu else 0)  # A CUDA fault must not reach pytest.
    assert report.passed
    seen = set(statuses(report).values())
    if provider in ("auto", "native_math"):
        assert "declined" not in seen
    elif seen <= {"declined", "skipped"}:
        pytest.skip(f"declines every case here: {report.outcomes[0].reason}")


@pytest.mark.parametrize(
    ("fault", "case", "finding"),
    [
        ("drops_scale", "scale", "the output has error"),
        ("aligns_bottom_right", "causal-2x5", "the output has error"),
        ("aligns_bottom_right", "causal-5x2", "the output has error"),
        ("overwrites_key", "plain", "the caller's key was overwritten"),
        ("drops_mask", "keys-right-padded", "the output has error"),
        ("widens_window", "window-3", "the output has error"),
        ("drops_softcap", "softcap", "the output has error"),
        ("drops_sinks", "sinks", "the output has error"),
        ("drops_dropout", "dropout", "0.0% of the weights were dropped"),
        ("repeats_dropout", "dropout", "differ between two calls"),
        ("forgets_dropout_scale", "dropout-causal", "the output has error"),
        ("lse_in_base_2", "lse", "the LSE has error"),
        ("drops_lse_gradient", "grad-lse", "the gradient of query has error"),
        ("has_no_backward", "grad-plain", "no backward"),
        ("fills_empty_rows", "dense-empty-row", "a row with no key is not zero"),
        ("spoils_one_row", "plain", "worst row"),
        ("raises", "plain", "raised RuntimeError: no kernel image"),
    ],
)
def test_finds_a_planted_fault(fault, case, finding):
    register_provider("sound", planted.sound)
    register_provider("faulty", getattr(planted, fault))
    report = verify(["sound", "faulty"], cases=case)
    assert statuses(report) == {("sound", case): "right", ("faulty", case): "wrong"}
    assert finding in report.outcomes[1].reason
    assert not report.passed


def test_a_crash_costs_one_case_and_fails_the_command(installed_plugins, tmp_path, capsys):
    path = tmp_path / "report.json"
    command = ["verify", "--providers", "crashes,sound", "--cases", "causal", "plain", "--jobs", "1"]
    assert main([*command, "--json", str(path)]) == 1
    assert statuses(read_versioned(path, Report)) == {
        ("crashes", "causal"): "wrong",
        ("crashes", "plain"): "right",
        ("sound", "causal"): "right",
        ("sound", "plain"): "right",
    }
    assert "crashes, causal: crashed its process, with exit code -9" in capsys.readouterr().out
    assert json.loads(path.read_text())["unfinished"] == 0


def test_a_provider_that_hangs_is_given_up(installed_plugins):
    report = verify("hangs", cases=["plain", "scale", "gqa", "causal"], jobs=1, timeout=0.5)
    assert sorted(statuses(report).values()) == ["skipped", "skipped", "wrong", "wrong"]
    assert "gave no answer in 0.5 s" in str(report)


def test_a_fault_of_native_is_shown_as_torchs_and_passes(monkeypatch):
    monkeypatch.setattr(native, "sdpa", lambda query, *args, **kwargs: query)
    report = verify("native", cases="window-3")
    assert statuses(report) == {("native", "window-3"): "torch_fault"}
    assert report.passed
    assert "torch's own faults" in str(report)


def test_a_declined_case_is_not_credited_to_the_fallback():
    (outcome,) = verify("native", cases="softcap").outcomes
    assert outcome.status == "declined"
    assert "softcap" in outcome.reason


def test_a_lossy_provider_really_runs_and_takes_options():
    report = verify(["fp8_emulated", "FP8-emulated:qk=fp8"], cases="offset-values")
    assert [outcome.status for outcome in report.outcomes] == ["right", "right"]
    assert report.outcomes[0].errors != report.outcomes[1].errors


def test_a_provider_that_downloads_runs_only_when_named(monkeypatch):
    adapter = planted.Planted(planted.exact)
    adapter.DOWNLOADS = True
    register_provider("remote", adapter)
    monkeypatch.setattr(registry, "names", lambda: ["native", "remote"])
    assert "remote" in verify(cases="plain").unavailable
    assert statuses(verify("remote", cases="plain")) == {("remote", "plain"): "right"}


def test_bad_choices_raise_before_anything_runs():
    with pytest.raises(UnknownProvider, match="native"):
        verify("nativ")
    with pytest.raises(InvalidArguments, match="no case on this device matches 'causl'"):
        verify("native", cases="causl")
    with pytest.raises(InvalidArguments, match="leaves out every case"):
        verify("native", cases="!*")
    with pytest.raises(InvalidArguments, match="no option 'qk'"):
        verify("native:qk=fp8")


@pytest.mark.parametrize("seed", range(5))
def test_the_reference_agrees_with_the_tests_own(seed):
    torch.manual_seed(seed)
    q, k, v = torch.randn(2, 4, 7, 8), torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 5)
    keep = torch.rand(2, 1, 7, 9) < 0.15 * (seed + 1)
    extras = {"bias": torch.randn(7, 9), "softcap": 2.0, "scale": 0.3, "sinks": torch.randn(4)}
    expected = test_reference.attention(q, k, v, keep=keep, **extras)
    torch.testing.assert_close(reference.attention(q, k, v, keep=keep, **extras), expected)
    expected = test_reference.attention(q, k, v, keep=keep)
    torch.testing.assert_close(reference.attention_by_head(q, k, v, keep), expected)
