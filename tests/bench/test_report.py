"""Each benchmark script at a tiny size, and the section of the docs that shows its file."""

import importlib
import io
import json
import runpy
import sys
from contextlib import redirect_stdout

import pytest
import torch

from attention_dispatch import cli, uninstall
from attention_dispatch.bench import workloads
from attention_dispatch.bench.results import Results
from attention_dispatch.utils.environment import Environment
from attention_dispatch.utils.files import read_versioned
from tests.paths import ROOT

pytest.importorskip("matplotlib")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="the scripts run at full size on a GPU"),
]


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Runs a script, checks that `bench --from` shows its file, and returns the measurements."""

    def run(command):
        monkeypatch.setattr(sys, "argv", [*command.split(), "--json", "run.json"])
        runpy.run_path(str(ROOT / sys.argv[0]))["main"]()
        results = read_versioned("run.json", Results)
        assert results.command == f"python {command} --json run.json"
        with redirect_stdout(io.StringIO()) as out:
            assert cli.main(["bench", "--from", "run.json", "--plot", "run.svg"]) == 0
        shown = out.getvalue()
        assert all(name in shown for one in results.measurements for name in (one.contender, *one.figures))
        return results.measurements

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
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
    return [line[2:-2].split(" | ") for line in text.splitlines() if line.startswith("| ")][1:]


def number(cell):
    return float(cell.split()[0].rstrip("×%").replace(",", ""))


def write(path, times, commit=None, **versions):
    """`times` holds each workload's, for SDPA and for auto."""
    environment = Environment(hardware="A GPU", versions=versions, date="2026-01-01", commit=commit)
    results = Results(command=f"python jobs.py --json {path.name}", environment=environment)
    for name, (sdpa, auto) in times.items():
        results.add(name, "a | b", {"sdpa": {"ms": sdpa}, "auto": {"ms": auto}})
    results.save(path)


def test_a_missing_file_is_not_measured_and_an_unknown_kind_is_refused(render):
    assert "\nNot measured.\n" in render("table: model-*.json")
    with pytest.raises(SystemExit, match="asks for a section 'tabel'"):
        render("tabel: model-wan.json")


def test_variants_share_a_row_and_a_summary_names_the_worst(render, tmp_path):
    write(tmp_path / "jobs.json", {"a": (1, 2), "a-new": (90, 3), "b": (8, 1)})
    assert rows(render("table: jobs.json --variants new")) == [
        ["a", "1 ms", "0.50×", "90 ms", "30.00×"],
        ["b", "8 ms", "8.00×", "-", "-"],
    ]
    assert rows(render("table: jobs.json --only b --describe --show speedup")) == [[r"a \| b", "8.00×"]]
    assert rows(render("figures: jobs.json --without sdpa --skip b --show ms")) == [
        ["a", "2 ms"],
        ["a-new", "3 ms"],
    ]
    sentence = ": 0.50× (a) to 8.00× (b); geometric mean 2.00×. Under 0.97×: 1 of 2."
    assert sentence in render("summary: jobs.json --skip *-new")


def test_what_most_files_share_is_stated_once_and_the_rest_under_each(render, tmp_path):
    for name in "abc":
        write(tmp_path / f"{name}.json", {"x": (1, 1)}, "abc123", triton="3.8")
    write(tmp_path / "edited.json", {"x": (1, 1)}, "abc123-dirty", triton="3.8")
    write(tmp_path / "old.json", {"x": (1, 1)}, triton="3.6")
    assert "\nMeasured on A GPU, triton 3.8, commit abc123.\n" in render("machine: *.json")
    assert "(a.json): `python jobs.py`\n" in render("table: a.json")
    assert "`python jobs.py` (commit abc123-dirty)\n" in render("table: edited.json")
    assert "`python jobs.py` (triton 3.6, commit unknown)\n" in render("table: old.json")


def test_whole_models(measure, render):
    pytest.importorskip("transformers")
    command = "benchmarks/whole_models.py llama --shrink 16 --depth 1 --rounds 1 --modes eager"
    sdpa, *ours = measure(command)
    text = render("figures: run.json --without sdpa --show speedup")
    assert rows(text) == [
        [f"`{x}`", f"{sdpa.ms / one.ms:.2f}×"] for x, one in zip(("auto", "auto-by-name"), ours, strict=True)
    ]
    assert f"`python {command}`" in text


def test_one_ranks_compute_and_the_estimate(measure):
    shares = measure(
        "benchmarks/rank_compute.py --workload small-plain --providers native_flash --ranks 4 --budget 0.001"
    )
    assert all(one.error < torch.finfo(torch.bfloat16).eps for one in shares)
    ring, ulysses = shares[:2]
    slice_mb = 4 * (512 / 4) * 64 * 2 / 1e6
    # The ring sends keys and values to three ranks; Ulysses, three quarters of each of four tensors.
    assert [ring.figures["MB sent"], ulysses.figures["MB sent"]] == pytest.approx(
        [6 * slice_mb, 3 * slice_mb]
    )

    excess = 100 * (ring.ms / (ring.figures["whole, ms"] / 4) - 1)
    assert ring.figures["% over an even share"] == pytest.approx(excess, abs=0.051)
    estimate = ulysses.figures["whole, ms"] / (ulysses.ms + 3 * slice_mb / 40)
    assert ulysses.figures["estimated speed-up at 40 GB/s"] == pytest.approx(estimate, abs=0.051)


def test_training(measure, render):
    runs = measure("examples/train_packed_gpt.py --steps 2")
    text = render("figures: run.json --show 'held-out loss' 'training loss'")
    for row, run in zip(rows(text), runs, strict=True):
        losses = run.figures["training loss"]
        assert row[0] == f"`{run.contender}`" and row[2] == f"{min(losses):.4g} to {max(losses):.4g}"
        assert number(row[1]) == pytest.approx(run.figures["held-out loss"], rel=1e-3)


def test_overhead(measure, render):
    start, *calls = measure("benchmarks/overhead.py")
    assert start.workload == "import" and [one.contender for one in calls] == ["sdpa", "native", "auto"]
    (row,) = rows(render("table: run.json --only cpu --show host_us"))
    assert [number(cell) for cell in row[1:]] == pytest.approx([1e3 * one.ms for one in calls], abs=0.51)


def test_tuning(measure):
    auto, *others = measure("benchmarks/tuning.py --workloads small-causal --providers native native_math")[
        :3
    ]
    assert auto.provider in [one.contender for one in others]
    assert auto.speedups["fastest"] == pytest.approx(min(one.ms for one in others) / auto.ms)


def test_a_job_is_also_timed_at_lengths_that_it_has_not_seen(measure, monkeypatch):
    jobs, seen = importlib.import_module("whole_jobs"), []
    monkeypatch.setitem(jobs.JOBS, "bert", lambda *_: jobs.Job("A job", seen.append, 128, True))
    monkeypatch.setattr(
        sys, "argv", ["whole_jobs.py", "--jobs", "bert", "--rounds", "2", "--json", "run.json"]
    )
    jobs.main()
    found = [
        (x.workload, x.contender, len(x.rounds_ms)) for x in read_versioned("run.json", Results).measurements
    ]
    assert found == [(name, x, 2) for name in ("bert", "bert-new-lengths") for x in ("sdpa", "auto")]
    assert seen == [128] * 8 + [111, 111, 94, 94]


def test_the_reports_cost(measure):
    plain, metered = measure("benchmarks/report_cost.py --jobs calls --budget 0.001")
    assert metered.passes == "step" and metered.speedups == {"auto": plain.ms / metered.ms}


def test_drawn_calls_record_their_script(measure, monkeypatch):
    for name in ("GROUPS", "WORKLOADS"):
        monkeypatch.setattr(workloads, name, dict(getattr(workloads, name)))
    found = measure("benchmarks/drawn_calls.py --workloads small-plain --pass forward --budget 0.001")
    assert [one.contender for one in found] == ["sdpa", "auto"]


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("benchmarks/results/[!v]*.json")), ids=lambda path: path.stem
)
def test_bench_shows_every_published_file(path, capsys):
    assert cli.main(["bench", "--from", str(path)]) == 0
    shown = capsys.readouterr().out
    for one in json.loads(path.read_bytes())["measurements"]:
        assert all(name in shown for name in (one["workload"], one["contender"], *one.get("figures", ())))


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
