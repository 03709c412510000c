"""Fills in the tables and plots of the README and the docs from the files in benchmarks/results/.

    python benchmarks/report.py

A page asks for a section with one of these comments, and closes it with `<!-- end -->`:

    <!-- table: FILE [--show ms|error|host_us|peak_mib|tflops] [--against BASELINE] [SELECTION] -->
    <!-- plot: FILE --image NAME.png [SELECTION] -->
    <!-- verify: FILE ... -->
    <!-- dinov2: FILE -->

SELECTION is --workloads, --providers and --pass, as `attention-dispatch bench --from` takes them.
`--brief` leaves out the command, for a page that links to the full figures.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
from collections import Counter
from pathlib import Path

from attention_dispatch import cli
from attention_dispatch.bench import plot
from attention_dispatch.bench.results import Measurement, Results
from attention_dispatch.cli.bench import stored_results
from attention_dispatch.conformance import Report
from attention_dispatch.environment import Environment
from attention_dispatch.files import read_versioned, write_atomically

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SECTION = re.compile(r"^(<!-- (table|plot|verify|dinov2): (.*?) -->\n).*?^<!-- end -->$", re.M | re.S)
FIGURES = {
    "ms": "{:.3g} ms",
    "error": "{:.2g}",
    "host_us": "{:.0f} µs",
    "peak_mib": "{:.0f} MiB",
    "tflops": "{:.0f}",
}

OPTIONS = argparse.ArgumentParser(allow_abbrev=False)
OPTIONS.add_argument("files", nargs="+", type=RESULTS.joinpath)
OPTIONS.add_argument("--show", choices=FIGURES)
OPTIONS.add_argument("--against")
OPTIONS.add_argument("--image", type=(ROOT / "docs" / "images").joinpath)
OPTIONS.add_argument("--brief", action="store_true")


def refreshed(page: Path, *, draw: bool) -> str:
    """The page's text with its sections filled in. `draw` also writes their plots."""

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{section(page, match[2], shlex.split(match[3]), draw)}\n<!-- end -->"

    return SECTION.sub(fill, page.read_text(encoding="utf-8"))


def section(page: Path, kind: str, words: list[str], draw: bool) -> str:
    options, selection = OPTIONS.parse_known_args(words)
    files = [path for path in options.files if path.exists()]
    if not files:
        return "Not measured."
    if kind == "verify":
        return verify_table(page, {path: read_versioned(path, Report) for path in files})
    if kind == "dinov2":
        return dinov2_table(page, files[0])
    results = stored_results(cli.parse(["bench", "--from", str(files[0]), *selection]))
    if kind == "plot":
        if draw:
            plot.save(results, options.image)
        # Pixels vary with matplotlib's version, so the digest is what shows a stale plot.
        digest = hashlib.sha256(results.model_dump_json(exclude_none=True).encode()).hexdigest()[:12]
        title = f"Providers against SDPA on {results.environment.hardware}"
        return f"![{title}]({link(page, options.image)})\n<!-- drawn from {digest} -->"
    table = bench_table(results, options.show, options.against)
    return (
        table
        if options.brief
        else f"{table}\n\n{source(page, files[0], results.environment, results.command)}"
    )


def bench_table(results: Results, show: str | None, against: str | None) -> str:
    """A row for each workload. Without `show`: the baseline's time, and the others' speed-ups over it."""
    timed = [one for one in results.measurements if one.status == "timed"]
    baseline = against or next(name for one in timed for name in one.speedups)
    cells = {(one.workload, one.passes, one.contender): one for one in timed}
    passes = list(dict.fromkeys(one.passes for one in timed))
    contenders = dict.fromkeys([baseline, *(one.contender for one in timed)])

    def cell(one: Measurement | None) -> str:
        if one is None:
            return "-"
        if figure := show or ("ms" if one.contender == baseline else None):
            return FIGURES[figure].format(getattr(one, figure))
        return f"{one.speedups[baseline]:.2f}×" if baseline in one.speedups else "-"

    rows = [
        [workload, *(" / ".join(cell(cells.get((workload, x, name))) for x in passes) for name in contenders)]
        for workload in dict.fromkeys(one.workload for one in timed)
    ]
    title = " / ".join(name.replace("+", " and ") for name in passes).capitalize()
    return markdown([title, *(f"`{name}`" for name in contenders)], rows)


def verify_table(page: Path, reports: dict[Path, Report]) -> str:
    counts: dict[str, Counter[str]] = {}
    for path, report in reports.items():
        if report.unfinished:
            raise SystemExit(f"{path} is of a run that was cut short; run it again")
        for outcome in report.outcomes:
            counts.setdefault(outcome.provider, Counter())[outcome.status] += 1
    statuses = ("right", "declined", "wrong", "torch_fault", "skipped")
    rows = [[f"`{name}`", *(str(count[status]) for status in statuses)] for name, count in counts.items()]
    table = markdown(["Provider", "Right", "Declined", "Wrong", "torch's fault", "Skipped"], rows)
    return "\n\n".join(
        [table, *(source(page, path, x.environment, x.command) for path, x in reports.items())]
    )


def dinov2_table(page: Path, path: Path) -> str:
    figures = json.loads(path.read_bytes())
    (_, sdpa_ms), (provider, our_ms) = figures["ms"].items()
    header = ["Attention shape", "SDPA", f"`{provider}`", "Speed-up", "Mean cosine", "Worst photo"]
    row = [
        f"{tuple(figures['query_shape'])}, {figures['dtype']}",
        *(f"{ms:.1f} ms" for ms in (sdpa_ms, our_ms)),
        f"{sdpa_ms / our_ms:.2f}×",
        *(f"{x:.4f}" for x in (figures["mean_cosine"], min(figures["mean_cosine_by_photo"]))),
    ]
    environment = Environment(**figures["environment"])
    return f"{markdown(header, [row])}\n\n{source(page, path, environment, figures['command'])}"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def source(page: Path, path: Path, environment: Environment, command: str | None) -> str:
    command = re.sub(r" --json \S+", "", command or "")
    return f"[{path.name}]({link(page, path)}), from `{command}` on {environment}."


def link(page: Path, target: Path) -> str:
    return Path(os.path.relpath(target, page.parent)).as_posix()


if __name__ == "__main__":
    for page in PAGES:
        if (text := refreshed(page, draw=True)) != page.read_text(encoding="utf-8"):
            write_atomically(page, text)
            print(f"updated {page.relative_to(ROOT)}")
