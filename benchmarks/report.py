"""Fills in the tables and plots of the README and the docs from the files in benchmarks/results/.

    python benchmarks/report.py

A page asks for a section with `<!-- KIND: FILE ... OPTIONS -->`, and closes it with `<!-- end -->`.
Each KIND is a function of `KINDS`, or `verify` or `machine`. FILE may hold a `*`. Besides those of `OPTIONS`,
a section takes --workloads, --providers and --pass, as `attention-dispatch bench --from` does.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import statistics
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from attention_dispatch import cli
from attention_dispatch.bench import plot
from attention_dispatch.bench.results import Measurement, Results, figure_text
from attention_dispatch.cli.bench import selected
from attention_dispatch.conformance import Report
from attention_dispatch.utils.environment import Environment
from attention_dispatch.utils.files import read_versioned, write_atomically

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SECTION = re.compile(r"^(<!-- (?!needs:)(\w+): ([^\n]*) -->\n).*?^<!-- end -->$", re.M | re.S)
# The fields that --show takes: each one's title and form. Any other name is one of a measurement's `figures`.
FIELDS = {
    "ms": ("Time", lambda ms: f"{ms:.3g} ms" if ms < 999.5 else f"{ms:,.0f} ms"),
    "speedup": ("Speed-up", "{:.2f}×".format),
    "error": ("Error", "{:.2g}".format),
    "host_us": ("Host time", "{:,.0f} µs".format),
    "peak_mib": ("Memory", "{:,.0f} MiB".format),
}
LEVEL = 0.97  # A speed-up from here to 1 is within the noise of one run.

OPTIONS = argparse.ArgumentParser(allow_abbrev=False)
OPTIONS.add_argument("files", nargs="+")
OPTIONS.add_argument("--only", nargs="+", default=["*"], help="patterns of workloads to keep")
OPTIONS.add_argument("--skip", nargs="+", default=[], help="patterns of workloads to leave out")
OPTIONS.add_argument("--without", nargs="+", default=[], help="patterns of contenders to leave out")
OPTIONS.add_argument("--show", nargs="+", default=[], help="fields or figures")
OPTIONS.add_argument("--against", help="the baseline, if not the first")
OPTIONS.add_argument("--variants", nargs="+", default=[], help="NAME-VARIANT is a column of the row NAME")
OPTIONS.add_argument("--head", help="the first column's title, or a summary's opening words")
OPTIONS.add_argument("--describe", action="store_true", help="label rows by description")
OPTIONS.add_argument("--brief", action="store_true", help="leave out the file and its command")
OPTIONS.add_argument("--cite", action="store_true", help="give them under a plot too")
OPTIONS.add_argument("--image", help="a plot's name in docs/images")


def refreshed(page: Path, *, draw: bool, folder: Path = RESULTS) -> str:
    """The page's text with its sections filled in. `draw` also writes their plots."""

    def fill(match: re.Match[str]) -> str:
        return f"{match[1]}{section(page, folder, match[2], shlex.split(match[3]), draw)}\n<!-- end -->"

    return SECTION.sub(fill, page.read_text(encoding="utf-8"))


def section(page: Path, folder: Path, kind: str, words: list[str], draw: bool) -> str:
    if kind not in (kinds := [*KINDS, "verify", "machine"]):
        raise SystemExit(f"{page.name} asks for a section {kind!r}; use {', '.join(kinds)}")
    options, selection = OPTIONS.parse_known_args(words, argparse.Namespace(page=page, draw=draw))
    files = [path for pattern in options.files for path in sorted(folder.glob(pattern))]
    if not files:
        return "Not measured."
    if kind == "machine":
        return f"Measured on {', '.join(usual_facts(files))}."
    if kind == "verify":
        text = verify(files)
    else:
        results, *others = (read_versioned(path, Results) for path in files)
        results.measurements = [
            one
            for each in (results, *others)
            for one in each.measurements
            if matches(one.workload, options.only) and not matches(one.workload, options.skip)
            if not matches(one.contender, options.without)
        ]
        results = selected(results, cli.parse(["bench", "--from", str(files[0]), *selection]))
        text = KINDS[kind](results, options)
    if options.brief or (kind == "plot" and not options.cite):
        return text
    usual = usual_facts(sorted(folder.glob("*.json")))
    return "\n\n".join([text, *(source(page, path, usual) for path in files)])


def table(results: Results, options: argparse.Namespace) -> str:
    """A row a workload, and a column a contender: the baseline's time, and the others' speed-ups over it."""
    timed = [one for one in results.measurements if one.status == "timed"]
    baseline, passes = baseline_of(timed, options), distinct(one.passes for one in timed)
    labels, cells = {}, {}
    for one in timed:
        variant = next((x for x in options.variants if one.workload.endswith(f"-{x}")), "")
        row = one.workload.removesuffix(f"-{variant}")
        labels.setdefault(row, one.description if options.describe else row)
        figure = options.show[0] if options.show else "ms" if one.contender == baseline else "speedup"
        cells[row, (variant, one.contender), one.passes] = shown(one, figure, baseline)
    present = {column for _, column, _ in cells}
    contenders = distinct([baseline, *(one.contender for one in timed)])
    if options.show == ["speedup"]:
        contenders.remove(baseline)
    columns = [(x, name) for x in ("", *options.variants) for name in contenders if (x, name) in present]

    def cell(row: str, column: tuple[str, str]) -> str:
        texts = [cells.get((row, column, x), "-") for x in passes]
        return "-" if set(texts) == {"-"} else " / ".join(texts)

    head = options.head or " / ".join(map(pass_name, passes)).capitalize()
    header = [f"`{name}`, {variant}" if variant else f"`{name}`" for variant, name in columns]
    return markdown([head, *header], [[labels[row], *(cell(row, x) for x in columns)] for row in labels])


def figures(results: Results, options: argparse.Namespace) -> str:
    """A row a measurement, and a column for each of --show. A label that never varies is left out."""
    found = [one for one in results.measurements if one.status in ("timed", "untimed")]
    labels = {
        options.head or "Workload": [one.description if options.describe else one.workload for one in found],
        "Provider": [f"`{one.contender}`" for one in found],
        "Pass": [pass_name(one.passes) for one in found],
    }
    columns = {title: x for title, x in labels.items() if len(set(x)) > 1} or dict([*labels.items()][:2])
    for name in options.show:
        title = FIELDS[name][0] if name in FIELDS else name[0].upper() + name[1:]
        columns[title] = [shown(one, name, baseline_of(found, options)) for one in found]
    return markdown(list(columns), zip(*columns.values(), strict=True))


def summary(results: Results, options: argparse.Namespace) -> str:
    """One sentence on all the speed-ups."""
    baseline = baseline_of(results.measurements, options)
    ratios = [
        (one.speedups[baseline], one.workload + (", with the backward" if "backward" in one.passes else ""))
        for one in results.measurements
        if one.contender != baseline and baseline in one.speedups
    ]
    mean, slower = statistics.geometric_mean(x for x, _ in ratios), sum(x < LEVEL for x, _ in ratios)
    worst, best = (f"{ratio:.2f}× ({name})" for ratio, name in (min(ratios), max(ratios)))
    return (
        f"{options.head or 'Speed-ups'}: {worst} to {best}; geometric mean {mean:.2f}×. "
        f"Under {LEVEL}×: {slower} of {len(ratios)}."
    )


def picture(results: Results, options: argparse.Namespace) -> str:
    image = IMAGES / options.image
    if options.draw:
        plot.save(results, image)
    # Pixels vary with matplotlib's version, so the digest is what shows a stale plot.
    digest = hashlib.sha256(results.model_dump_json(exclude_none=True).encode()).hexdigest()[:12]
    title = f"Providers against SDPA on {results.environment.hardware}"
    return f"![{title}]({link(options.page, image)})\n<!-- drawn from {digest} -->"


KINDS = {"table": table, "figures": figures, "summary": summary, "plot": picture}


def verify(paths: list[Path]) -> str:
    counts: dict[str, Counter[str]] = {}
    for path in paths:
        report = read_versioned(path, Report)
        if report.unfinished:
            raise SystemExit(f"{path} is of a run that was cut short; run it again")
        for outcome in report.outcomes:
            counts.setdefault(outcome.provider, Counter())[outcome.status] += 1
    statuses = ("right", "declined", "wrong", "torch_fault", "skipped")
    rows = [[f"`{name}`", *(str(count[status]) for status in statuses)] for name, count in counts.items()]
    return markdown(["Provider", "Right", "Declined", "Wrong", "torch's fault", "Skipped"], rows)


def baseline_of(measurements: list[Measurement], options: argparse.Namespace) -> str:
    first = next((name for one in measurements for name in one.speedups), measurements[0].contender)
    return options.against or first


def shown(one: Measurement, name: str, baseline: str) -> str:
    if name not in FIELDS:
        return figure_text(one.figures[name]) if name in one.figures else "-"
    value = one.speedups.get(baseline) if name == "speedup" else getattr(one, name)
    return "-" if value is None else FIELDS[name][1](value)


def facts(path: Path) -> list[str]:
    """What a file of `bench` or `verify` was measured on."""
    found = Environment(**json.loads(path.read_bytes())["environment"])
    commit = f"commit {found.commit}" if found.commit else "commit unknown"
    return [found.hardware, *(f"{name} {version}" for name, version in found.versions.items()), commit]


def usual_facts(paths: list[Path]) -> list[str]:
    """Those of most of the files, which `machine` states once, the hardware first."""
    every = [facts(path) for path in paths]
    counts = Counter([*(own[0] for own in every), *(fact for own in every for fact in own[1:])])
    return [fact for fact, count in counts.items() if 2 * count > len(paths)]


def source(page: Path, path: Path, usual: list[str]) -> str:
    command = re.sub(r" --json \S+", "", json.loads(path.read_bytes())["command"])
    unusual = ", ".join(fact for fact in facts(path) if fact not in usual)
    return f"[{path.name}]({link(page, path)}): `{command}`" + (f" ({unusual})" if unusual else "")


def matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def distinct(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def markdown(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    first, *rest = ("| " + " | ".join(x.replace("|", r"\|") for x in row) + " |" for row in [header, *rows])
    return "\n".join([first, "|" + "---|" * len(header), *rest])


def pass_name(passes: str) -> str:
    return passes.replace("+", " and ")


def link(page: Path, target: Path) -> str:
    return Path(os.path.relpath(target, page.parent)).as_posix()


if __name__ == "__main__":
    for page in PAGES:
        if (text := refreshed(page, draw=True)) != page.read_text(encoding="utf-8"):
            write_atomically(page, text)
            print(f"updated {page.relative_to(ROOT)}")
