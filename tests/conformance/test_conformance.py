"""The conformance suite on every usable provider, and on adapters with planted faults."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from unittest import mock

import pytest
import torch

from attention_dispatch import (
    InvalidArguments,
    ProviderUnavailable,
    UnknownProvider,
    register_provider,
    registry,
)
from attention_dispatch.backends import native
from attention_dispatch.cli import main
from attention_dispatch.conformance import Report, reference, softmax, verify
from attention_dispatch.conformance.cases import CASES
from attention_dispatch.request import DEFERRED
from attention_dispatch.utils.files import read_versioned
from tests import reference as test_reference
from tests.conformance import planted
from tests.paths import FIXTURES

pytestmark = pytest.mark.slow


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
    points = "".join(f"{name} = tests.conformance.planted:{name}\n" for name in ("sound", "crashes", "hangs"))
    (info / "entry_points.txt").write_text(f"[attention_dispatch.providers]\n{points}")
    monkeypatch.syspath_prepend(tmp_path)
    registry._entry_points.cache_clear()


def statuses(report):
    return {(outcome.provider, outcome.case): outcome.status for outcome in report.outcomes}


@pytest.mark.parametrize("provider", registry.names())
def test_no_provider_is_wrong(provider):
    if problem := registry.load(provider).problem:
        pytest.skip(problem)
    if registry.load(provider).downloads:
        pytest.skip("would download a kernel")
    on_gpu = torch.cuda.is_available()
    cases = FLEX_ON_A_CPU if provider == "flex" and not on_gpu else "*"
    report = verify(provider, cases=cases, jobs=4 if on_gpu else 0)  # A CUDA fault must not reach pytest.
    seen = set(statuses(report).values())
    if provider in ("auto", "native_math"):
        assert "declined" not in seen
    elif seen <= {"declined", "skipped"}:
        pytest.skip(f"declines every case here: {report.outcomes[0].reason}")
    assert report.passed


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
        ("replays_old_keys", "plain", "the output has error"),
        ("obeys_matmul_precision", "float32-matmul-high", "under matmul precision 'high', the output"),
        ("keeps_matmul_precision", "grad-float32-matmul-high", "under matmul precision 'highest', the"),
        ("hides_low_bias", "float-low", "the output has error"),
        ("hides_low_bias", "float-low-float16", "the output has error"),
        ("keeps_block_mask", "blockmask-changing", "the output has error"),
        ("rounds_the_row_max", "large-scores", "the output is not finite"),
        ("loses_a_large_lse", "grad-far-opposed", "the gradient of value has error"),
        ("overflows_in_the_backward", "grad-scaled-loss", "the gradient of query is not finite"),
        ("keeps_gradient_strides", "grad-alternating", "the gradient of query has error"),
        ("overflows_at_a_low_lse", "grad-opposed-decode", "the gradient of query is not finite"),
        ("misaligns_expanded_heads", "causal-expanded", "the output has error"),
        ("rounds_strides_down", "unaligned-batch", "the output has error"),
        ("rounds_strides_down", "unaligned-heads", "the output has error"),
        ("rounds_strides_down", "grad-unaligned-batch", "the output has error"),
        ("trusts_alignment_when_compiled", "unaligned-compiled", "the output has error"),
        ("keeps_the_key_offset_in_the_backward", "grad-offset-keys", "the gradient of query has error"),
        ("keeps_the_key_offset_in_the_backward", "grad-outlier-channels", "the gradient of query has error"),
        ("rounds_again_for_the_backward", "grad-outlier-channels", "the gradient of value has error"),
        ("rounds_nan_away", "nan-query", "missing from the output"),
        ("rounds_nan_away", "nan-key", "missing from the output"),
        ("rounds_nan_away_in_the_backward", "grad-nan-query", "missing from the gradient of key"),
        ("rounds_nan_away_in_the_backward", "grad-nan-key", "missing from the gradient of key"),
        ("spreads_nan", "nan-key", "the output is not finite"),
        *(
            ("shares_the_key_mean", case.name, "when keys that they can't see are")
            for case in CASES
            if "unseen" in case.name
        ),
        ("drops_mask_in_inference", "unseen-causal", "the output has error"),
        ("divides_by_the_channel", "zero-value-channel", "the output is not finite"),
        ("divides_by_the_channel", "zero-value-head", "the output is not finite"),
        ("stores_dim_before_length", "output-layout", "which no kernel of SDPA gives"),
        ("raises", "plain", "raised RuntimeError: no kernel image"),
    ],
)
def test_finds_a_planted_fault(fault, case, finding):
    register_provider("sound", planted.sound)
    register_provider("faulty", planted.named(fault))
    report = verify(["sound", "faulty"], cases=case)
    assert statuses(report) == {("sound", case): "right", ("faulty", case): "wrong"}
    assert finding in report.outcomes[1].reason
    assert not report.passed


def test_a_lossy_provider_that_cannot_train_may_leak_and_is_not_called_right():
    register_provider("leaky", planted.shares_the_key_mean_in_inference)
    report = verify("leaky", cases=["plain", "unseen-causal"])
    assert statuses(report) == {("leaky", "plain"): "right", ("leaky", "unseen-causal"): "skipped"}
    assert report.passed
    assert "leaky, unseen-causal: rows move by" in str(report)


@pytest.mark.parametrize("case", ["output-layout", "output-layout-transposed", "output-layout-float32"])
def test_auto_owes_the_very_layout_of_sdpa(case, monkeypatch):
    def in_the_other_layout(query, key, value, attn_mask, return_lse):
        out = native.sdpa(query, key, value, attn_mask)
        return out.transpose(1, 2).contiguous().transpose(1, 2) if out.is_contiguous() else out.contiguous()

    (chosen,) = (one for one in CASES if one.name == case)
    edits = (*chosen.edits, lambda call: setattr(call, "function", in_the_other_layout))
    monkeypatch.setattr(softmax, "CASES", [replace(chosen, edits=edits)])
    (outcome,) = verify("auto", cases=case).outcomes
    assert outcome.status == "wrong" and "and SDPA's" in outcome.reason


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_the_matmul_precision_is_put_back(precision):
    register_provider("faulty", planted.raises)
    torch.set_float32_matmul_precision(precision)
    try:
        verify("faulty", cases="float32-matmul-high")
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_call_that_another_provider_served_is_wrong():
    adapter = planted.Planted(planted.exact)
    adapter.decline = mock.Mock(side_effect=[None, DEFERRED])  # It tells `explain` that it would run.
    register_provider("shirker", adapter)
    (outcome,) = verify("shirker", cases="plain").outcomes
    assert outcome.status == "wrong" and "another provider served it" in outcome.reason


def test_a_named_provider_that_served_nothing_fails(capsys):
    register_provider("idle", planted.Declines(planted.exact))
    assert main(["verify", "--providers", "native", "idle", "--cases", "plain", "--jobs", "0"]) == 1
    assert "SERVED NOTHING, so nothing was checked:\n  idle: needs another GPU" in capsys.readouterr().out


@pytest.mark.parametrize(("names", "passed"), [(["native", "idle"], True), (["idle"], False)])
def test_without_names_one_that_served_nothing_is_listed_as_not_checked(names, passed, monkeypatch):
    register_provider("idle", planted.Declines(planted.exact))
    monkeypatch.setattr(registry, "names", lambda: names)
    report = verify(cases="plain")
    assert report.unavailable["idle"] == "served no case: needs another GPU"
    assert report.passed == Report.model_validate_json(report.model_dump_json()).passed == passed


def test_results_of_the_first_release_open():
    report = read_versioned(FIXTURES / "verify-v1.json", Report)
    assert report.passed
    assert set(statuses(report).values()) == {"right", "declined"}


def living_in_group(group):
    # Without -ww, ps cuts each command at $COLUMNS, which readline sets.
    listing = subprocess.check_output(["ps", "-A", "-ww", "-o", "pgid=,stat=,args="], text=True)
    rows = (line.split(None, 2) for line in listing.splitlines())
    return [args for pgid, stat, args in rows if int(pgid) == group and not stat.startswith("Z")]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
@pytest.mark.parametrize("moment", ["starting workers", "in a case"])
def test_ctrl_c_ends_quietly_and_leaves_no_process(moment, installed_plugins, tmp_path):
    note = tmp_path / "hanging"
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PLANTED_NOTE": str(note)}
    start = "import signal, runpy; signal.signal(signal.SIGINT, signal.default_int_handler); "
    start += "runpy.run_module('attention_dispatch', run_name='__main__')"  # A background job ignores SIGINT.
    command = [sys.executable, "-c", start, "verify", "--providers", "hangs", "--jobs", "2"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        try:
            if moment == "in a case":
                wait_until(note.exists)
            else:
                wait_until(lambda: any("forkserver" in args for args in living_in_group(run.pid)))
            os.killpg(run.pid, signal.SIGINT)
            assert run.communicate(timeout=120)[1] == "attention-dispatch: interrupted\n"
            assert run.returncode == 130
            wait_until(lambda: not living_in_group(run.pid))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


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


@pytest.mark.parametrize("name", ["fla", "linear:fla"])
def test_a_named_provider_that_is_missing_raises_with_its_cause_once(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
    registry.forget()
    with pytest.raises(ProviderUnavailable, match="^'fla' can't be loaded .*pip install fla-core$") as raised:
        verify(name)
    assert str(raised.value).count("can't be loaded") == 1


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
