"""Fills in the tables and plots of the README and the docs from the files in benchmarks/results/.

    python benchmarks/report.py

A page asks for a section with one of these comments, and closes it with `<!-- end -->`:

    <!-- table: FILE [--show ms|error|host_us|peak_mib|tflops] [--against BASELINE] [SELECTION] -->
    <!-- plot: FILE --image NAME.png [SELECTION] -->
    <!-- KIND: FILE ... -->

The first two read the files of `bench`. SELECTION is --workloads, --providers and --pass, as
`attention-dispatch bench --from` takes them. `--describe` adds each workload's shape, `--head` names the
first column, and `--brief` leaves out the command, for a page that links to the full figures. The other kinds
are those of `TABLES`. FILE may hold a `*`.
"""

import argparse
import hashlib
import json
import os
import re
import runpy
import shlex
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from attention_dispatch import cli
from attention_dispatch.bench import plot
from attention_dispatch.bench.results import Measurement, Results
from attention_dispatch.cli.bench import stored_results
from attention_dispatch.conformance import Report
from attention_dispatch.utils.environment import Environment
from attention_dispatch.utils.files import read_versioned, write_atomically

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SECTION = re.compile(r"^(<!-- (?!needs:)(\w+): ([^\n]*) -->\n).*?^<!-- end -->$", re.M | re.S)
FIGURES: dict[str, Callable[[float], str]] = {
    "ms": lambda ms: f"{ms:.3g} ms" if ms < 999.5 else f"{ms:,.0f} ms",
    "error": "{:.2g}".format,
    "host_us": "{:.0f} µs".format,
    "peak_mib": "{:,.0f} MiB".format,
    "tflops": "{:.0f}".format,
}
# What one GPU is assumed to send, in GB/s: over NVLink within a machine, and 400 Gb/s InfiniBand between two.
LINKS = (300, 40)

OPTIONS = argparse.ArgumentParser(allow_abbrev=False)
OPTIONS.add_argument("files", nargs="+")
OPTIONS.add_argument("--show", choices=FIGURES)
OPTIONS.add_argument("--against")
OPTIONS.add_argument("--image")
OPTIONS.add_argument("--head")
OPTIONS.add_argument("--describe", action="store_true")
OPTIONS.add_argument("--brief", action="store_true")


def refreshed(page: Path, *, draw: bool, folder: Path = RESULTS) -> str:
    """The page's text with its sections filled in. `draw` also writes their plots."""

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{section(page, folder, match[2], shlex.split(match[3]), draw)}\n<!-- end -->"

    return SECTION.sub(fill, page.read_text(encoding="utf-8"))


def section(page: Path, folder: Path, kind: str, words: list[str], draw: bool) -> str:
    if kind not in ("table", "plot", *TABLES):
        raise SystemExit(f"{page.name} asks for a section {kind!r}; use table, plot, {', '.join(TABLES)}")
    options, selection = OPTIONS.parse_known_args(words)
    files = [path for pattern in options.files for path in sorted(folder.glob(pattern))]
    if not files:
        return "Not measured."
    if kind in TABLES:
        parts = [TABLES[kind](files)]
        if options.image and (IMAGES / options.image).exists():  # The script that measured has drawn it.
            parts.append(f"![The same figures, drawn]({link(page, IMAGES / options.image)})")
    else:
        results = stored_results(cli.parse(["bench", "--from", str(files[0]), *selection]))
        if kind == "plot":
            return bench_plot(page, results, IMAGES / options.image, draw)
        parts = [bench_table(results, options.show, options.against, options.describe, options.head)]
    return "\n\n".join(parts if options.brief else [*parts, *(source(page, path) for path in files)])


def bench_plot(page: Path, results: Results, image: Path, draw: bool) -> str:
    if draw:
        plot.save(results, image)
    # Pixels vary with matplotlib's version, so the digest is what shows a stale plot.
    digest = hashlib.sha256(results.model_dump_json(exclude_none=True).encode()).hexdigest()[:12]
    title = f"Providers against SDPA on {results.environment.hardware}"
    return f"![{title}]({link(page, image)})\n<!-- drawn from {digest} -->"


def bench_table(
    results: Results, show: str | None, against: str | None, describe: bool, head: str | None
) -> str:
    """A row for each workload. Without `show`: the baseline's time, and the others' speed-ups over it."""
    timed = [one for one in results.measurements if one.status == "timed"]
    baseline = against or next((name for one in timed for name in one.speedups), timed[0].contender)
    cells = {(one.workload, one.passes, one.contender): one for one in timed}
    passes = list(dict.fromkeys(one.passes for one in timed))
    contenders = dict.fromkeys([baseline, *(one.contender for one in timed)])

    def cell(one: Measurement | None) -> str:
        if one is None:
            return "-"
        if figure := show or ("ms" if one.contender == baseline else None):
            return "-" if (value := getattr(one, figure)) is None else FIGURES[figure](value)
        return times(one.speedups[baseline]) if baseline in one.speedups else "-"

    rows = [
        [label, *(" / ".join(cell(cells.get((workload, x, name))) for x in passes) for name in contenders)]
        for workload, label in {x.workload: x.description if describe else x.workload for x in timed}.items()
    ]
    return markdown([head or " / ".join(map(pass_name, passes)).capitalize(), *map(code, contenders)], rows)


def verify_table(paths: list[Path]) -> str:
    counts: dict[str, Counter[str]] = {}
    for path in paths:
        report = read_versioned(path, Report)
        if report.unfinished:
            raise SystemExit(f"{path} is of a run that was cut short; run it again")
        for outcome in report.outcomes:
            counts.setdefault(outcome.provider, Counter())[outcome.status] += 1
    statuses = ("right", "declined", "wrong", "torch_fault", "skipped")
    rows = [[code(name), *(str(count[status]) for status in statuses)] for name, count in counts.items()]
    return markdown(["Provider", "Right", "Declined", "Wrong", "torch's fault", "Skipped"], rows)


def dinov2_table(paths: list[Path]) -> str:
    figures = load(paths[0])
    (_, sdpa_ms), (provider, our_ms) = figures["ms"].items()
    header = ["Attention shape", "SDPA", code(provider), "Speed-up", "Mean cosine", "Worst photo"]
    row = [
        f"{tuple(figures['query_shape'])}, {figures['dtype']}",
        *(f"{ms:.1f} ms" for ms in (sdpa_ms, our_ms)),
        times(sdpa_ms / our_ms),
        *(f"{x:.4f}" for x in (figures["mean_cosine"], min(figures["mean_cosine_by_photo"]))),
    ]
    return markdown(header, [row])


def sparse_table(paths: list[Path]) -> str:
    def effect(run: Any) -> str:
        if "perplexity" in run:
            return f"Perplexity {run['perplexity'] / run['exact_perplexity'] - 1:+.1%}"
        if "patch_cosine" in run:
            return f"Patch cosine {run['patch_cosine']:.4f}; worst photo {min(run['by_photo']):.4f}"
        return f"Error of the predicted noise {run['error']:.2g}"

    rows = [
        [
            *(model["workload"], str(run["top_p"]), f"{run['skipped']:.1%}"),
            *(f"{min(run['skipped_by_layer']):.0%} to {max(run['skipped_by_layer']):.0%}", effect(run)),
        ]
        for model in map(load, paths)
        for run in model["runs"]
    ]
    return markdown(["Model", "`top_p`", "Blocks skipped", "By layer", "Against exact attention"], rows)


def models_table(paths: list[Path]) -> str:
    rows = []
    for model in map(load, paths):
        sdpa_ms = {row["mode"]: row["ms"] for row in model["rows"] if row["route"] == "SDPA"}
        rows += [
            [
                *(model["workload"], code(model["provider"]), row["mode"], code(row["route"])),
                *map(FIGURES["ms"], (sdpa_ms[row["mode"]], row["ms"])),
                *(times(row["speedup"]), FIGURES["error"](row["difference"])),
            ]
            for row in model["rows"]
            if row["route"] != "SDPA"
        ]
    return markdown(["Step", "Provider", "Mode", "Way in", "SDPA", "Ours", "Speed-up", "Difference"], rows)


def shares_table(path: Path, header: list[str], cells: Callable[[Any], list[str]]) -> str:
    # The script's own model reads its file, so that the estimate has one formula.
    results = read_versioned(path, runpy.run_path(str(ROOT / "benchmarks" / "rank_compute.py"))["Shares"])
    rows = [
        [code(one.provider), pass_name(one.passes), one.strategy, str(one.ranks), *cells(one)]
        for one in results.shares
    ]
    return f"For {results.workload}:\n\n{markdown(['Provider', 'Pass', 'Strategy', 'Ranks', *header], rows)}"


def ranks_table(paths: list[Path]) -> str:
    def cells(one: Any) -> list[str]:
        excess = one.rank_ms * one.ranks / one.whole_ms - 1
        whole, rank, host = (FIGURES["ms"](x) if x else "-" for x in (one.whole_ms, one.rank_ms, one.host_ms))
        return [whole, rank, f"{excess:+.1%}", host, f"{one.sent_mb:,.1f} MB"]

    header = ["The whole", "One rank", "Over an even share", "Its host time", "Sent by a rank"]
    return shares_table(paths[0], header, cells)


def scaling_table(paths: list[Path]) -> str:
    header = [f"Estimate at {speed} GB/s" for speed in LINKS]
    return shares_table(paths[0], header, lambda one: [f"{one.estimated_speedup(x):.1f}×" for x in LINKS])


def training_table(paths: list[Path]) -> str:
    figures = load(paths[0])
    first = next(iter(figures["runs"].values()))
    rows = [
        [
            *(code(name), f"{run['final_loss']:.4f}", f"{run['final_loss'] / first['final_loss'] - 1:+.2%}"),
            *(FIGURES["ms"](run["step_ms"]), times(first["step_ms"] / run["step_ms"])),
        ]
        for name, run in figures["runs"].items()
    ]
    size = "{layers} layers, {heads} heads of size {head_dim}, {steps} steps of {batch} × {length:,} tokens:"
    table = markdown(["Provider", "Held-out loss", "Change", "Median step", "Speed-up"], rows)
    return f"{size.format(**figures['size'])}\n\n{table}"


def overhead_table(paths: list[Path]) -> str:
    """Each file is of one Triton release, and has a figure in each cell."""
    runs = [load(path) for path in paths]
    cells: dict[tuple[str, str], dict[str, dict[int, float]]] = {}
    for index, (path, run) in enumerate(zip(paths, runs, strict=True)):
        if run["version"] != 2:
            raise SystemExit(
                f"{path.name} is not of version 2; run: python benchmarks/overhead.py --out {path}"
            )
        groups = {
            "(1, 1, 4, 8) on the CPU": {"forward": run["cpu_call_us"]},
            **run.get("gpu_call_host_us", {}),
        }
        for shape, kinds in groups.items():
            for kind, by_name in kinds.items():
                for name, us in by_name.items():
                    cells.setdefault((shape, kind), {}).setdefault(name, {})[index] = us

    def each(figures: Iterable[float | None], form: str = ".1f") -> str:
        return " / ".join("-" if figure is None else format(figure, form) for figure in figures)

    names = list(dict.fromkeys(name for by_name in cells.values() for name in by_name))
    rows, above = [], None
    for (shape, kind), by_name in cells.items():
        figures = [each(map(by_name[x].get, range(len(runs)))) if x in by_name else "-" for x in names]
        rows.append(["" if shape == above else shape, kind, *figures])
        above = shape
    releases = [re.search(r"\btriton ([^,]+)", run["environment"]) for run in runs]
    lead = "In µs" + (
        f", on Triton {' / '.join(x[1] if x else '-' for x in releases)}" if any(releases) else ""
    )
    notes = f"Importing the package, after torch, takes {each([run['import_s'] for run in runs], '.3f')} s."
    if any(stalls := [run.get("first_step_stall_s") for run in runs]):
        notes += (
            f" With nothing compiled yet, a masked training job's first step stalls for {each(stalls)} s."
        )
    return f"{lead}:\n\n{markdown(['Query', 'Call', *map(code, names)], rows)}\n\n{notes}"


def adapters_table(paths: list[Path]) -> str:
    rows = []
    for path in paths:
        for name, timings in load(path)["providers"].items():
            direct, ours = timings["direct"]["ms"], timings["adapter"]["ms"]
            rows.append([code(name), f"{direct:.3f} ms", f"{ours:.3f} ms", f"{ours / direct - 1:+.1%}"])
    return markdown(["Provider", "Direct", "Through the adapter", "Added"], rows)


def linear_table(paths: list[Path]) -> str:
    """A row for each workload that the token loop ran, beside its twin of ten times the length."""
    timed = [one for one in read_versioned(paths[0], Results).measurements if one.status == "timed"]
    native = {
        (one.workload.rpartition("-")[0], one.shape, one.passes): one
        for one in timed
        if one.contender == "native"
    }
    rows: dict[tuple[str, str], list[list[str]]] = {}
    for (variant, (batch, heads, length, dim), passes), one in native.items():
        if "token-loop" in one.speedups and one.ms:
            longer = native.get((variant, (batch, heads, 10 * length, dim), passes))
            growth = f"{longer.ms / one.ms:.1f}×" if longer and longer.ms else "-"
            cells = [FIGURES["ms"](one.ms), f"{one.speedups['token-loop']:.1f}×", growth]
            rows.setdefault((str(one.shape), code(variant)), []).append(cells)
    header = ["Shape", "Variant", "`native`", "Speed-up over the loop", "Time at 10× the length"]
    by_shape = sorted(rows, key=lambda label: label[0])
    return markdown(header, [[*x, *map(" / ".join, zip(*rows[x], strict=True))] for x in by_shape])


def tuning_table(paths: list[Path]) -> str:
    rows = [
        [
            *(row["workload"], pass_name(row["passes"])),
            *(code(row[choice]) for choice in ("untuned", "tuned", "best")),
            f"{row['auto_over_best'] - 1:+.1%}",
        ]
        for row in load(paths[0])["rows"]
    ]
    return markdown(["Workload", "Pass", "Untuned", "Tuned", "Fastest", "`auto` over the fastest"], rows)


TABLES: dict[str, Callable[[list[Path]], str]] = {
    "adapters": adapters_table,
    "dinov2": dinov2_table,
    "linear": linear_table,
    "models": models_table,
    "overhead": overhead_table,
    "ranks": ranks_table,
    "scaling": scaling_table,
    "sparse": sparse_table,
    "training": training_table,
    "tuning": tuning_table,
    "verify": verify_table,
}
# The formats that record no command.
SCRIPTS = {
    "attention-dispatch-overhead": "python benchmarks/overhead.py",
    "attention-dispatch-training": "python examples/train_packed_gpt.py",
    "attention-dispatch-tuning-check": "python benchmarks/tuning.py",
}


def source(page: Path, path: Path) -> str:
    figures = load(path)
    command = re.sub(r" --(json|out) \S+", "", figures.get("command") or SCRIPTS.get(figures["format"], ""))
    machine = figures.get("environment") or f"{figures['device']}; torch {figures['torch']}"
    machine = Environment(**machine) if isinstance(machine, dict) else machine
    return f"[{path.name}]({link(page, path)}), from `{command}` on {machine}."


def load(path: Path) -> Any:
    return json.loads(path.read_bytes())


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def code(name: str) -> str:
    return f"`{name}`"


def times(ratio: float) -> str:
    return f"{ratio:.2f}×"


def pass_name(passes: str) -> str:
    return passes.replace("+", " and ")


def link(page: Path, target: Path) -> str:
    return Path(os.path.relpath(target, page.parent)).as_posix()


if __name__ == "__main__":
    for page in PAGES:
        if (text := refreshed(page, draw=True)) != page.read_text(encoding="utf-8"):
            write_atomically(page, text)
            print(f"updated {page.relative_to(ROOT)}")
