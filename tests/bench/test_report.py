"""Each benchmark script at a tiny size, and the section of the docs that shows its file."""

import json
import runpy
import sys

import pytest
import torch

from attention_dispatch import cli, uninstall
from tests.paths import ROOT

pytest.importorskip("matplotlib")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the scripts run at full size on a GPU"),
]


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Runs a script in the folder of results, and returns the file that its last argument names."""

    def run(command):
        script, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(ROOT / script))["main"](*[arguments] * ("whole_models" in script))
        return json.loads(next(tmp_path.glob("*.json")).read_text())

    monkeypatch.chdir(tmp_path)
    yield run
    uninstall()


@pytest.fixture
def render(tmp_path):
    def filled(request):
        page = tmp_path / "page.md"
        page.write_text(f"<!-- needs: a GPU -->\n\nKept.\n\n<!-- {request} -->\nStale.\n<!-- end -->\n")
        text = runpy.run_path(str(ROOT / "benchmarks/report.py"))["refreshed"](
            page, draw=False, folder=tmp_path
        )
        assert "Kept." in text and "Stale." not in text
        return text

    return filled


def rows(text):
    """The cells of a table, less its header."""
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("|")][2:]


def number(cell):
    return float(cell.split()[0].rstrip("×%").replace(",", ""))


def test_a_missing_file_is_not_measured_and_an_unknown_kind_is_refused(render):
    assert "\nNot measured.\n" in render("models: model-*.json")
    with pytest.raises(SystemExit, match="asks for a section 'modles'"):
        render("modles: model-wan.json")


def test_whole_models(measure, render):
    pytest.importorskip("transformers")
    settings = "--shrink 16 --depth 1 --rounds 1 --modes eager"
    sdpa, *ours = measure(f"benchmarks/whole_models.py llama {settings} --out .")["rows"]
    text = render("models: model-wan.json model-llama.json")
    assert [number(row[6]) for row in rows(text)] == [round(sdpa["ms"] / one["ms"], 2) for one in ours]
    assert f"from `python benchmarks/whole_models.py llama {settings}` on" in text


def test_one_ranks_compute_and_the_estimate(measure, render):
    settings = "--workload small-plain --providers native_flash --ranks 4 --budget 0.001"
    shares = measure(f"benchmarks/rank_compute.py {settings} --json ranks.json")["shares"]
    assert all(one["error"] < torch.finfo(torch.bfloat16).eps for one in shares)
    ring, ulysses = shares[:2]
    slice_mb = 4 * (512 / 4) * 64 * 2 / 1e6
    # The ring sends keys and values to three ranks; Ulysses, three quarters of each of four tensors.
    assert [ring["sent_mb"], ulysses["sent_mb"]] == pytest.approx([6 * slice_mb, 3 * slice_mb])

    excess = 100 * (ring["rank_ms"] / (ring["whole_ms"] / 4) - 1)
    assert number(rows(render("ranks: ranks.json"))[0][6]) == pytest.approx(excess, abs=0.051)
    estimate = ulysses["whole_ms"] / (ulysses["rank_ms"] + ulysses["sent_mb"] / 40)
    assert number(rows(render("scaling: ranks.json"))[1][5]) == pytest.approx(estimate, abs=0.051)


def test_training(measure, render):
    runs = measure("examples/train_packed_gpt.py --steps 2 --json training.json")["runs"]
    text = render("training: training.json")
    losses = [[f"`{name}`", f"{run['final_loss']:.4f}"] for name, run in runs.items()]
    assert [row[:2] for row in rows(text)] == losses
    assert "2 steps of 2 × 256 tokens" in text and "on CPU; torch" in text


def test_overhead(measure, render):
    calls = measure("benchmarks/overhead.py --out overhead.json")["cpu_call_us"]
    (row,) = rows(render("overhead: overhead.json"))
    assert [number(cell) for cell in row[2:]] == pytest.approx(list(calls.values()), abs=0.051)


def test_overhead_on_several_releases(render, tmp_path):
    for minor in (6, 8):
        run = {
            "format": "attention-dispatch-overhead",
            "version": 2,
            "environment": f"A GPU; triton 3.{minor}.0, fa3-fwd 0.0.3",
            "import_s": 0.1,
            "cpu_call_us": {"sdpa": 1},
            "gpu_call_host_us": {"short": {"forward": {"sdpa": 2, "auto": minor}, "new": {"auto": 3}}},
            "first_step_stall_s": minor,
        }
        (tmp_path / f"overhead-3.{minor}.json").write_text(json.dumps(run))
    text = render("overhead: overhead*.json")
    assert rows(text)[1:] == [["short", "forward", "2.0 / 2.0", "6.0 / 8.0"], ["", "new", "-", "3.0 / 3.0"]]
    assert "on Triton 3.6.0 / 3.8.0:" in text and "stalls for 6.0 / 8.0 s" in text

    (tmp_path / "overhead.json").write_text(json.dumps(run | {"version": 1}))
    with pytest.raises(SystemExit, match="not of version 2"):
        render("overhead: overhead*.json")


def test_tuning(measure, render):
    settings = "--workloads small-causal --providers native native_math"
    found = measure(f"benchmarks/tuning.py {settings} --out tuning.json")["rows"]
    shown = rows(render("tuning: tuning.json"))
    assert [row[3] for row in shown] == [f"`{row['tuned']}`" for row in found]
    excess = [100 * (row["ms"]["auto"] / row["ms"][row["best"]] - 1) for row in found]
    assert [number(row[5]) for row in shown] == pytest.approx(excess, abs=0.2)


def test_linear(render, tmp_path):
    path = tmp_path / "linear.json"
    settings = "--linear gated-delta --shape 1,1,8,8 --shape 1,1,80,8 --pass forward --budget 0.001"
    assert cli.main(["bench", *settings.split(), "--json", str(path)]) == 0
    loop, short, _, long = (one["ms"] for one in json.loads(path.read_text())["measurements"])
    assert [row[1:2] + row[3:] for row in rows(render("linear: linear.json"))][0] == [
        "`gated-delta`",
        f"{loop / short:.1f}×",
        f"{long / short:.1f}×",
    ]


def test_bench_where_the_baseline_or_a_figure_is_missing(render, tmp_path):
    path = tmp_path / "memory.json"
    settings = "--shape 1,2,1024,64 --mask window --providers native_math --pass forward --budget 0.001"
    assert cli.main(["bench", *settings.split(), "--json", str(path)]) == 0
    results = json.loads(path.read_text())
    sdpa, ours = results["measurements"]
    sdpa.update(status="failed", ms=None, speedups={})
    ours.update(error=None, speedups={}, ms=1234.5)
    path.write_text(json.dumps(results))
    assert rows(render("table: memory.json --show peak_mib --describe")) == [
        ["(1, 2, 1024, 64), dense window mask, float32", f"{ours['peak_mib']:.0f} MiB"]
    ]
    assert rows(render("table: memory.json --show error")) == [["1x2x1024x64", "-"]]
    assert rows(render("table: memory.json")) == [["1x2x1024x64", "1,234 ms"]]
