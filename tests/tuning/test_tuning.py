"""`tune` picks the fastest provider within the budget, and `auto` follows its file."""

import json
import re
import shutil
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from attention_dispatch import (
    AttentionError,
    InvalidArguments,
    attention_dispatch,
    explain,
    record,
    register_provider,
    tune,
)
from attention_dispatch.auto.table import load
from attention_dispatch.auto.tuning_file import Machine
from attention_dispatch.backends import native_math
from attention_dispatch.bench.workloads import GROUPS, Workload
from attention_dispatch.cli import main
from attention_dispatch.request import Prepared, Result
from attention_dispatch.scope.state import state
from attention_dispatch.tuning import race
from attention_dispatch.utils.timing import Timing
from tests.cli.commands import command
from tests.paths import FIXTURES
from tests.probes import Lossy, Times, gradients, providers, qkv, run_python, stack, use_planted_times

FIXTURE = FIXTURES / "tuning-v1.json"
X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


@pytest.fixture
def times(monkeypatch, probes):
    """Milliseconds by provider, in place of a clock. `auto`'s own choice takes 1."""
    register_provider("rough", Lossy())
    planted = {"times_1": 0.5, "rough": 0.1}
    use_planted_times(monkeypatch.setattr, planted)
    return planted


def chosen(*shape, **arguments):
    return explain(*qkv(*shape), **arguments).provider


def only_call(path):
    (machine,) = json.loads(path.read_text())["machines"]
    (call,) = machine["calls"]
    return call


def test_a_provider_is_timed_on_its_kept_plan(path):
    attend = mock.Mock(side_effect=lambda *tensors: (F.scaled_dot_product_attention(*tensors[:3]), None))
    with (
        mock.patch("attention_dispatch.backends.native_flash.plan", return_value=Prepared(attend)) as plan,
        tune(path, providers="native_flash"),
    ):
        attention_dispatch(*qkv())
    assert only_call(path)["outcomes"]["native_flash"]["ms"] > 0
    assert plan.call_count <= 3  # To time it, to judge it, and to run it if it wins.
    assert attend.call_count >= 4


def test_the_clock_tells_a_slow_provider_from_a_fast_one(path, monkeypatch):
    class Sleepy(Times):
        def run(self, request, options):
            time.sleep(0.2)
            return super().run(request, options)

    register_provider("sleepy", Sleepy(1))
    with tune(path, providers="sleepy"):
        attention_dispatch(*qkv())
    call = only_call(path)
    assert call["best"] == "native" and call["outcomes"]["sleepy"]["ms"] >= 200


def test_an_unpatched_model_is_tuned_and_then_follows(path, times, request):
    model = stack(1, 1)
    with tune(path, providers="times_1,picky") as tuning, torch.no_grad():
        model(X)
    assert F.scaled_dot_product_attention is not attention_dispatch
    call = only_call(path)
    assert (call["count"], call["untuned"], call["best"]) == (2, "native", "times_1")
    assert "not to its taste" in call["outcomes"]["picky"]["reason"]
    assert str(tuning).splitlines()[1].split()[-6:] == ["causal", "native", "1", "times_1", "0.5", "exact"]

    request.getfixturevalue("installed")
    for table in (state.tuning, load(path)):
        state.tuning = table
        with record() as calls:
            torch.no_grad()(model)(X), model(X)
        assert providers(calls) == ["times_1"] * 2 + ["native"] * 2  # Training was not tuned.


def test_an_unwatched_call_follows_too(path, times):
    with tune(path, max_error=0.1, providers="rough:noise=0.05"):
        attention_dispatch(*qkv())
    exact = attention_dispatch(*qkv(), provider="native")
    torch.testing.assert_close(attention_dispatch(*qkv()), exact * 1.05)
    torch.testing.assert_close(attention_dispatch(*(x[None] for x in qkv()))[0], exact * 1.05)


def test_a_gain_within_the_noise_keeps_the_rules(path, times):
    times["times_1"] = 0.995
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv())
    assert chosen() == "native"


def test_lossy_providers_need_a_budget(path, times):
    assert "rough" not in race.choose_candidates(None, 0) and "rough" in race.choose_candidates(None, 0.1)
    assert not {"auto", "native_math", "fp8_emulated", "flash_hub"} & set(race.choose_candidates(None, 0.1))
    with pytest.raises(InvalidArguments, match="error budget"), tune(path, providers="rough"):
        pytest.fail("the block was entered")


@pytest.mark.parametrize("budget, best", [(0.005, "times_1"), (0.05, "times_1"), (0.2, "rough")])
def test_the_budget_holds_for_the_worst_call_of_a_shape(path, times, budget, best):
    q, k, v = qkv()
    with tune(path, max_error=budget, providers=["times_1", "rough"]):
        for values in (v, 1000 * v, v):
            attention_dispatch(q, k, values)
    assert chosen() == best
    assert only_call(path)["outcomes"]["rough"]["error"] == pytest.approx(0.1, rel=1e-3)


def test_training_calls_are_judged_and_timed_with_their_gradients(path, times):
    class BadGradient(Lossy):
        def run(self, request, options):
            out = native_math.run(request, None).out
            return Result(2 * out - out.detach())

    register_provider("rough", BadGradient(), replace=True)
    with tune(path, max_error=0.05, providers="rough"):
        attention_dispatch(*qkv()), attention_dispatch(*qkv(requires_grad=True))
    assert (chosen(), explain(*qkv(requires_grad=True)).provider) == ("rough", "native")


def test_rows_with_no_specified_result_are_not_held_against_a_provider(path, times):
    class Different(Times):
        def run(self, request, options):
            return Result(native_math.run(request, None).out.index_fill(2, torch.tensor([0]), 7))

    register_provider("times_1", Different(1), replace=True)
    bias = torch.zeros(5, 5).index_fill(0, torch.tensor([0]), torch.finfo(torch.float32).min)
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv(), bias)
    assert chosen(attn_mask=bias) == "times_1"


def test_wrong_and_crashing_providers_are_never_chosen(path, times):
    class Crashing(Times):
        def run(self, request, options):
            raise MemoryError("no room")

    register_provider("crashing", Crashing(1))
    times.update(times_2=0.01, crashing=0.01)
    with tune(path, providers="times_2,crashing"):
        attention_dispatch(*qkv())
    outcomes = only_call(path)["outcomes"]
    assert "off by 1" in outcomes["times_2"]["reason"] and "MemoryError" in outcomes["crashing"]["reason"]
    assert chosen() == "native"


def test_an_entry_serves_near_sizes_of_the_same_kind_only(path, times):
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv(2, 2, 100, 8))
    assert [chosen(2, 2, n, 8) for n in (66, 67, 150, 151)] == ["native", "times_1", "times_1", "native"]
    assert chosen(2, 2, 100, 10) == chosen(2, 2, 100, 8, is_causal=True) == "native"
    assert chosen(2, 2, 100, 8, provider="native_math") == "native_math"


def test_decoding_makes_few_entries(path, times):
    q, k, v = qkv(1, 1, 300, 8)
    with tune(path, providers="times_1") as tuning, torch.inference_mode():
        for length in range(20, 300):
            attention_dispatch(q[:, :, :1], k[:, :, :length], v[:, :, :length])
    assert len(tuning.calls) < 16 and sum(call.count for call in tuning.calls) == 280
    assert {explain(q[:, :, :1], k[:, :, :n], v[:, :, :n]).provider for n in range(20, 300)} == {"times_1"}


@pytest.mark.parametrize("kind", ["reentrant", "selective", "compiled"])
def test_tuning_leaves_a_training_step_as_it_was(path, times, installed, kind):
    def step():
        model = stack(1, 1)
        saved = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
        forward = {
            "reentrant": partial(checkpoint, model, use_reentrant=True),
            "selective": partial(checkpoint, model, use_reentrant=False, context_fn=saved),
            "compiled": torch.compile(model, backend="eager", fullgraph=True),
        }[kind]
        x = attention_dispatch(X, X, X, dropout_p=0.5).requires_grad_()
        forward(x).sum().backward()
        return gradients(model)

    expected, next_number = step(), torch.rand(1)
    with tune(path, max_error=0.05, providers="rough") as tuning:
        found = step()
    assert torch.equal(found, expected) and torch.rand(1) == next_number
    assert ("causal", "grad") in [call.features for call in tuning.calls]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_call_follows_new_tuning(path, times, dynamic):
    torch._dynamo.reset()
    compiled = torch.compile(attention_dispatch, fullgraph=True, dynamic=dynamic, backend="eager")
    exact = compiled(*qkv(2, 3, 9, 8))
    for noise in (0.02, 0.03):
        with tune(path, max_error=0.05, providers=f"rough:noise={noise}"):
            attention_dispatch(*qkv(2, 3, 9, 8))
        torch.testing.assert_close(compiled(*qkv(2, 3, 9, 8)), exact * (1 + noise))
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(*qkv(2, 3, 30, 8))


def test_tuning_again_adds_to_the_file_and_a_smaller_budget_holds_for_all_of_it(path, times):
    with tune(path, max_error=0.05, providers="rough"):
        attention_dispatch(*qkv(1, 1, 5, 8))
    with tune(path, max_error=0.05, providers="times_1"):
        attention_dispatch(*qkv(1, 1, 5, 4))
    assert (chosen(1, 1, 5, 8), chosen(1, 1, 5, 4)) == ("rough", "times_1")
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv(1, 1, 5, 2))
    assert (chosen(1, 1, 5, 8), chosen(1, 1, 5, 4)) == ("native", "times_1")


def test_a_failed_or_empty_run_writes_nothing(path, times):
    with pytest.raises(KeyError), tune(path, providers="times_1"):
        attention_dispatch(*qkv())
        raise KeyError
    with pytest.raises(AttentionError, match="nothing to tune"), tune(path, providers="times_1"):
        pass
    assert not list(path.parent.iterdir()) and state.tuning is None


@pytest.mark.parametrize("max_error", [-1, float("nan"), "0.1"])
def test_a_bad_budget(path, max_error):
    with pytest.raises(InvalidArguments, match="max_error="), tune(path, max_error=max_error):
        pytest.fail("the block was entered")


def test_the_first_format_is_still_read(path):
    content = json.loads(FIXTURE.read_text())
    content["machines"][0] |= Machine.of(torch.device("cpu")).model_dump(exclude={"calls"})
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(content, indent=1).replace("\n", "\r\n").encode())
    code = """
        import torch, attention_dispatch as ad
        q = torch.randn(2, 2, 5, 8)
        with ad.record() as calls:
            ad.attention_dispatch(q, q, q, is_causal=True), ad.attention_dispatch(q, q, q)
        print(*(call.provider for call in calls))
    """
    assert run_python(code, ATTN_TUNING_FILE=str(path)).split() == ["native_math", "native"]


def test_a_stale_file_warns_and_keeps_its_entries(path, times):
    shutil.copy(FIXTURE, path)
    with pytest.warns(UserWarning, match=r"is stale.*torch was 2\.0\.0 and is .*attention-dispatch tune"):
        assert load(path) is None
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv())
    old, new = json.loads(path.read_text())["machines"]
    assert [old] == json.loads(FIXTURE.read_text())["machines"] and new["calls"][0]["best"] == "times_1"


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda text: text[:200], "not JSON"),
        (lambda text: "", "not JSON"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace("-tuning", "-bench"), "holds something else"),
        (
            lambda text: text.replace('"best": "native_math"', '"best": "other"'),
            "damaged at machines.0.calls.0",
        ),
        (lambda text: text.replace('"value_dim": 8', '"value_dim": 0'), "damaged at .*value_dim"),
    ],
)
def test_a_damaged_file_is_named_and_not_overwritten(path, spoil, message):
    path.write_text(text := spoil(FIXTURE.read_text()))
    with pytest.raises(InvalidArguments, match=f"ATTN_TUNING_FILE.*{message}"):
        load(path)
    with pytest.raises(InvalidArguments, match=message), tune(path):
        pytest.fail("the block was entered")
    assert path.read_text() == text


def test_a_size_that_no_tensor_has_is_damage(path):
    content = json.loads(FIXTURE.read_text())
    content["machines"][0]["calls"][0]["query"][2] = 10**400
    path.write_text(json.dumps(content))
    with pytest.raises(InvalidArguments, match="damaged at machines.0.calls.0.query.2"):
        load(path)


def test_a_chosen_provider_that_is_replaced_gives_way(path, times):
    with tune(path, providers="times_1"):
        exact = attention_dispatch(*qkv())
    torch.testing.assert_close(attention_dispatch(*qkv()), exact)
    register_provider("times_1", Times(3), replace=True)
    torch.testing.assert_close(attention_dispatch(*qkv()), 3 * exact)


def test_a_choice_that_has_since_gone_is_named(path, times):
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv())
    path.write_text(path.read_text().replace("times_1", "uninstalled"))
    state.tuning = load(path)
    with pytest.raises(InvalidArguments, match="chose 'uninstalled'; tune again"):
        chosen()


@pytest.mark.slow
def test_the_command_stops_an_endless_script(path, capsys):
    path.with_name("sitecustomize.py").write_text(
        "from attention_dispatch import register_provider\n"
        "from tests import probes\n"
        "register_provider('times_1', probes.Times(1)), register_provider('rough', probes.Lossy())\n"
        "probes.use_planted_times(setattr, {'times_1': 0.5, 'rough': 0.1})\n"
    )
    script = path.with_name("train.py")
    script.write_text(
        "import sys, torch\n"
        "x = torch.randn(1, 2, int(sys.argv[2]), 8)\n"
        "while True:\n"
        "    torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
    )
    options = [
        "--out",
        path,
        "--providers",
        "times_1",
        "--providers",
        "rough:noise=0.5",
        "--max-error",
        "0.1",
    ]
    done = command("tune", *options, "--max-calls", "3", script, "--out", "7", path=[path.parent])
    call = only_call(path)
    assert (call["query"], call["count"], call["best"]) == ([1, 2, 7, 8], 3, "times_1")
    assert f"ATTN_TUNING_FILE={path}" in done.stdout
    assert main(["tune", "--out", str(script), str(script)]) == 2 and "not JSON" in capsys.readouterr().err


def gain_rows(tuning):
    return {name: rest for name, *rest in (re.split(r"  +", x) for x in tuning.gain.splitlines()[2:])}


def test_it_ends_with_a_steps_time_under_sdpa_its_choices_and_a_lossy_provider(path, times):
    model = stack(1, 1, 1)
    with tune(path, providers="times_1") as tuning:
        for _ in range(4):
            model(X)
    assert str(tuning).endswith(tuning.gain) and "a step, the mean of 4" in tuning.gain
    assert gain_rows(tuning) == {
        "SDPA": ["3", "1.00x", "exact"],
        "auto, untuned": ["3", "1.00x", "exact"],
        "auto, tuned": ["1.5", "2.00x", "exact"],
        "with rough too": ["0.3", "10.00x", "0.01"],
    }
    assert set(only_call(path)["outcomes"]) == {"native", "times_1"}  # The lossy one was only shown.


def test_the_gain_counts_a_checkpoints_layer_once_and_says_what_sdpa_lacks(path, times):
    times["rough"] = 2
    model = stack(1, 1)
    with tune(path, providers="times_1") as tuning:
        checkpoint(model, X, use_reentrant=False).sum().backward()
        attention_dispatch(*qkv(), softcap=5.0)
    assert "the whole run" in tuning.gain
    assert gain_rows(tuning) == {
        "SDPA": ["3", "1.00x", "exact"],
        "auto, untuned": ["3", "1.00x", "exact"],
        "auto, tuned": ["2", "1.50x", "exact"],
        "SDPA can't serve 1 of the calls, which count there as untuned.": [],
        "No lossy provider would add to that.": [],
    }


def test_with_no_script_the_command_tunes_on_the_benchmarks_calls(path, probes, monkeypatch, capsys):
    calls = [Workload("a", (1, 2, 9, 8), mask="ragged"), Workload("b", (1, 2, 1, 8), k_len=20)]
    monkeypatch.setitem(GROUPS, "everyday" if torch.cuda.is_available() else "small", calls)
    assert main(["tune", "--out", str(path), "--providers", "times_1"]) == 0
    (machine,) = json.loads(path.read_text())["machines"]
    found = {(call["query"][2], "grad" in call["features"]) for call in machine["calls"]}
    assert found == {(9, False), (9, True), (1, False)}
    assert main(["tune", "--max-error", "0.1"]) == 2 and "name its script" in capsys.readouterr().err


def test_a_host_bound_provider_counts_as_slow(path, probes, monkeypatch):
    timings = {"native": Timing(0.010, [], 12.0), "times_1": Timing(0.008, [], 40.0)}
    monkeypatch.setattr(
        race, "time_alternately", lambda runs, *_, **__: {name: timings[name] for name in runs}
    )
    with tune(path, providers="times_1"):
        attention_dispatch(*qkv())
    assert chosen() == "native"


@pytest.mark.hopper
def test_on_a_gpu_fp8_wins_only_within_its_budget_and_sdpa_never_takes_a_mask(path):
    inputs = qkv(1, 16, 8192, 128, device="cuda", dtype=torch.bfloat16)
    keep = torch.arange(8192, device="cuda") >= 100
    for budget, lossy in ((0.08, True), (0.001, False)):
        with tune(path, max_error=budget, providers="native,triton,fp8") as tuning:
            attention_dispatch(*inputs), attention_dispatch(*inputs, keep)
        assert [call.best == "fp8" for call in tuning.calls] == [lossy] * 2
        assert explain(*inputs).provider == tuning.calls[0].best
        assert "may pick a kernel that" in tuning.calls[1].outcomes["native"].reason


def test_a_reentrant_recompute_drops_weights_on_the_provider_of_its_forward(path, times):
    q, k, v = (x.requires_grad_() for x in qkv())
    with tune(path, providers="times_1"):
        attention_dispatch(q, k, v, dropout_p=0.5)
    with record() as calls:
        checkpoint(partial(attention_dispatch, dropout_p=0.5), q, k, v, use_reentrant=True).sum().backward()
    assert providers(calls) == ["times_1"] * 2
