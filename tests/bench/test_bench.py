import json
import math

import pytest
import torch

from attention_dispatch import InvalidArguments, register_provider, registry
from attention_dispatch.bench import softmax, workloads
from attention_dispatch.bench.patterns import PATTERNS
from attention_dispatch.bench.results import Results
from attention_dispatch.cli import main
from attention_dispatch.request import Result
from attention_dispatch.utils.files import read_versioned
from attention_dispatch.utils.timing import time_alternately
from tests.conformance import planted
from tests.paths import FIXTURES

STORED = FIXTURES / "bench-v1.json"
CPU = torch.device("cpu")
TINY = ["bench", "--shape", "2,4,96,32", "--budget", "0.001"]


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    yield
    registry.forget()


def bench(tmp_path, *arguments, exit_code=0):
    path = tmp_path / "results.json"
    assert main([*TINY, "--json", str(path), *arguments]) == exit_code
    return {(one.contender, one.passes): one for one in read_versioned(path, Results).measurements}


def test_contenders_take_turns_in_a_changing_order():
    order = []
    timings = time_alternately({x: lambda x=x: order.append(x) for x in "ab"}, CPU, calls=2)
    warm_up, *rounds = ["".join(order[max(start, 0) : start + 4]) for start in range(-2, len(order), 4)]
    assert warm_up == "ab" and len(rounds) == 5 and set(rounds) == {"aabb", "bbaa"}
    assert timings["a"].ms == sorted(timings["a"].rounds_ms)[2]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_everyday_calls_are_judged_and_on_a_gpu_timed_in_two_ways(tmp_path, monkeypatch, capsys, device):
    call = workloads.Workload("own", (2, 2, 24, 16), biased=True, value_dim=8, everyday=True)
    monkeypatch.setitem(workloads.GROUPS, "everyday", [call])
    path, chosen = str(tmp_path / "results.json"), ["--workloads", "everyday", "--providers", "auto"]
    assert main(["bench", *chosen, "--device", device, "--budget", "0.001", "--json", path]) == 0
    found = read_versioned(tmp_path / "results.json", Results).measurements
    names = {"own"} if device == "cpu" else {"own-eager", "own-graph"}
    assert {one.workload for one in found} == names and all(0 < one.error < 0.01 for one in found)
    capsys.readouterr()
    assert main(["bench", "--from", path, *chosen]) == 0
    assert capsys.readouterr().out.count("full bias") == 2 * len(names)


def test_both_passes_are_measured_against_sdpa_and_float64(tmp_path, capsys):
    found = bench(tmp_path, "--providers", "Native-Math,auto", "--mask", "causal", "--kv-heads", "2")
    assert {name for name, _ in found} == {"sdpa", "native_math", "auto"}
    for passes, factor in (("forward", 1), ("forward+backward", 3.5)):
        one, sdpa = found["native_math", passes], found["sdpa", passes]
        assert one.provider == "native_math"
        assert len(one.rounds_ms) == 5
        assert one.speedups == {"sdpa": pytest.approx(sdpa.ms / one.ms)}
        assert one.tflops * one.ms * 1e9 == pytest.approx(factor * 4 * 2 * 4 * 32 * (96 * 97 / 2))
        assert 0 < one.error < 0.01
        assert one.peak_mib >= 2 * 4 * 96 * 32 * 2 / 2**20
    assert "TFLOP/s" in capsys.readouterr().out


def test_a_provider_that_declines_is_never_timed_as_its_fallback(tmp_path):
    adapter = planted.Planted(planted.exact)
    adapter.decline = lambda request, options: "has no backward" if request.needs_grad else None
    register_provider("forward_only", adapter)
    found = bench(tmp_path, "--providers", "forward_only")
    assert found["forward_only", "forward"].status == "timed"
    declined = found["forward_only", "forward+backward"]
    assert (declined.status, declined.reason, declined.ms) == ("declined", "has no backward", None)


def test_options_reach_the_provider(tmp_path):
    labels = ["fp8_emulated:min_seq=0", "fp8_emulated:min_seq=1000"]
    found = bench(tmp_path, "--pass", "forward", "--dtype", "bf16", "--providers", *labels)
    assert found[labels[0], "forward"].error > 0.01
    assert "min_seq" in found[labels[1], "forward"].reason


def test_failures_and_wrong_results_are_shown_and_the_rest_is_timed(tmp_path):
    register_provider("raises", planted.raises)
    register_provider("drops_mask", planted.drops_mask)
    register_provider("nan", planted.Planted(lambda request: Result(request.query * math.nan)))
    arguments = ["--pass", "forward", "--mask", "packed", "--providers", "raises", "drops_mask", "nan"]
    found = bench(tmp_path, *arguments, exit_code=1)
    assert found["raises", "forward"].reason == "RuntimeError: no kernel image"
    assert found["drops_mask", "forward"].error > 0.5
    assert math.isnan(found["nan", "forward"].error)


def test_an_interrupted_run_keeps_what_it_measured(tmp_path):
    def interrupt_backward(request):
        if request.needs_grad:
            raise KeyboardInterrupt
        return planted.exact(request)

    register_provider("interrupted", planted.Planted(interrupt_backward))
    assert main([*TINY, "--json", str(tmp_path / "results.json"), "--providers", "interrupted"]) == 130
    saved = read_versioned(tmp_path / "results.json", Results)
    assert [one.passes for one in saved.measurements] == ["forward", "forward"]


def test_warming_runs_each_pass_once():
    calls = []
    register_provider("counted", planted.Planted(lambda x: calls.append(x.needs_grad) or planted.exact(x)))
    assert main([*TINY, "--providers", "counted", "--warm-only"]) == 0
    assert calls == [False, True]


@pytest.mark.parametrize("name", PATTERNS)
def test_a_structured_mask_keeps_what_its_dense_twin_does(name):
    batch, length = 5, 1100
    pattern = PATTERNS[name](batch, length, CPU)
    index = torch.arange(length)
    dense = pattern.keeps(torch.arange(batch).view(-1, 1, 1, 1), index[:, None], index[None])
    assert torch.equal(*torch.broadcast_tensors(dense, pattern.structured().to_dense(length, length)))


@pytest.mark.parametrize(
    ("name", "pairs"),
    [
        ("flux-masked", 4608 * (4608 - 312)),
        ("padded", 4096 * sum(range(512, 4097, 512))),
        ("causal-padded", sum(n * (n + 1) // 2 for n in (4096, 3584, 3072, 2048))),
        ("packed", 8 * 1024 * 1025 // 2),
        ("window", 1024 * 1025 // 2 + (8192 - 1024) * 1024),
    ],
)
def test_named_masks_keep_the_stated_pairs(name, pairs):
    (named,) = workloads.named([name])
    batch, _, length, _ = named.shape
    thin = workloads.Workload(name, (batch, 1, length, 1), mask=named.mask)
    assert softmax.prepare(thin, [], CPU, torch.float32).forward_flops == pytest.approx(4 * pairs)


def test_the_first_format_is_still_read_and_redrawn(tmp_path, capsys):
    picture = tmp_path / "plot.svg"
    assert main(["bench", "--from", str(STORED), "--workloads", "small-causal", "--plot", str(picture)]) == 0
    table = capsys.readouterr().out
    assert "small-causal, forward" in table
    assert "packed" not in table
    assert "Speed-up over sdpa" in picture.read_text()


def test_a_sweep_of_lengths_is_drawn_as_lines(tmp_path):
    picture = tmp_path / "plot.svg"
    shapes = ["--shape", "2x4x32x32", "--shape", "(2, 4, 64, 32)"]
    assert main([*TINY, *shapes, "--providers", "native", "--plot", str(picture)]) == 0
    assert "Length L, in shape (2, 4, L, 32)" in picture.read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "other"}, "holds something else"),
        ({"measurements": [{}]}, "damaged at measurements.0.workload"),
    ],
)
def test_a_bad_result_file_is_explained(tmp_path, change, message):
    path = tmp_path / "results.json"
    path.write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(InvalidArguments, match=message):
        read_versioned(path, Results)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workloads", "flx"], "did you mean 'flux'"),
        (["--providers", "nativ"], "native"),
        (["--providers", "native:qk"], "is not name=value"),
        (["--mask", "causal"], "describe a --shape"),
        (["--shape", "1,4,8,8", "--kv-heads", "3"], "must divide"),
        (["--shape", "1,4,8"], "four positive sizes"),
        (["--rounds", "2"], "5 or more"),
        (["--budget", "nan"], "positive number"),
        (["--device", "tpu"], "use cpu"),
        (["--plot", "plot.doc"], "must end in"),
        (["--json", "."], "can't write"),
        (["--from", "absent.json"], "can't read absent.json"),
        (["--from", __file__], "is not JSON"),
        (["--from", str(STORED), "--workloads", "flux"], "nothing in"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(["bench", *arguments]))
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_host_time_is_measured_on_a_gpu(tmp_path):
    one = bench(tmp_path, "--providers", "native_flash")["native_flash", "forward+backward"]
    assert one.host_us > 0
    assert one.error < 0.01
