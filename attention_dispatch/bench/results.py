"""The benchmark's result file, and its table."""

import os
import shlex
import sys
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, PositiveFloat, model_validator

from attention_dispatch.utils.environment import Environment, describe
from attention_dispatch.utils.files import write_atomically
from attention_dispatch.utils.text import table

Pass = Literal["forward", "forward+backward"]
Figure = float | list[float]


class Measurement(BaseModel):
    """One contender on one workload. One that was `declined` or has `failed` gives only a `reason`.

    A whole job has no `shape`, and its `passes` is "step". `figures` holds whatever else a script measured,
    under names that say the unit. An `untimed` measurement has only those.
    """

    model_config = ConfigDict(ser_json_inf_nan="strings")  # A NaN error is a finding, and must be kept.

    workload: str
    description: str
    shape: tuple[int, int, int, int] | None = None
    passes: Literal[Pass, "step"]
    contender: str
    status: Literal["timed", "untimed", "declined", "failed"]
    reason: str | None = None
    provider: str | None = None
    ms: PositiveFloat | None = None
    rounds_ms: list[float] = []
    host_us: float | None = None
    tflops: float | None = None
    speedups: dict[str, float] = {}
    peak_mib: float | None = None
    error: float | None = None
    figures: dict[str, Figure] = {}

    @model_validator(mode="after")
    def _timed_has_time(self) -> "Measurement":
        if (self.status == "timed") != (self.ms is not None):
            raise ValueError("`ms` must be set exactly when `status` is 'timed'")
        return self


class Results(BaseModel):
    format: Literal["attention-dispatch-bench"] = "attention-dispatch-bench"
    version: Literal[1] = 1
    command: str
    environment: Environment
    measurements: list[Measurement] = []

    @classmethod
    def of_script(cls, device: torch.device) -> "Results":
        """Empty results, for the script that is running."""
        return cls(command=script_command(), environment=describe(device))

    def add(
        self, workload: str, description: str, fields: Mapping[str, Mapping[str, Any]], **shared: Any
    ) -> None:
        """Adds timed contenders from their `fields`, with speed-ups over the first. By default, of a step."""
        baseline = next(iter(fields))
        about = {"workload": workload, "description": description, "passes": "step", **shared}
        for name, own in fields.items():
            speedups = {baseline: fields[baseline]["ms"] / own["ms"]}
            self.measurements += [
                Measurement(contender=name, status="timed", speedups=speedups, **about, **own)
            ]

    def save(self, path: str | os.PathLike[str] | None) -> None:
        """Does nothing without a path."""
        if path is not None:
            write_atomically(path, self.model_dump_json(indent=1, exclude_none=True) + "\n")

    def __str__(self) -> str:
        groups: dict[str, list[Measurement]] = {}
        for one in self.measurements:
            groups.setdefault(f"{one.workload}, {one.passes}: {one.description}", []).append(one)
        tables = [f"{title}\n{_table(group)}" for title, group in groups.items()]
        return "\n\n".join([str(self.environment), *tables])


def script_command() -> str:
    return shlex.join(["python", *sys.argv])


def figure_text(figure: Figure) -> str:
    """A list is given by its range."""
    if isinstance(figure, list):
        return f"{figure_text(min(figure))} to {figure_text(max(figure))}" if figure else "-"
    return f"{figure:.5f}" if 0.99 < figure < 1 else f"{figure:.4g}"  # A cosine must not round to 1.


def _table(group: list[Measurement]) -> str:
    rows = [_cells(one) for one in group if one.status in ("timed", "untimed")]
    header = list(dict.fromkeys(column for row in rows for column in row))
    header = [column for column in header if any(row.get(column) for row in rows)]
    lines = [table(header, [[row.get(column) or "-" for column in header] for row in rows])] if rows else []
    return "\n".join(lines + [f"{one.contender} {one.status}: {one.reason}" for one in group if one.reason])


def _cells(one: Measurement) -> dict[str, str | None]:
    chosen = one.provider not in (None, one.contender.partition(":")[0])
    figures = {"ms": (one.ms, "{:.4g}"), "TFLOP/s": (one.tflops, "{:.3g}")}
    figures |= {f"vs {baseline}": (ratio, "{:.2f}x") for baseline, ratio in one.speedups.items()}
    figures |= {"peak MiB": (one.peak_mib, "{:.1f}"), "error": (one.error, "{:.1e}")}
    figures |= {"host us": (one.host_us, "{:.0f}")}
    return {
        "contender": f"{one.contender} ({one.provider})" if chosen else one.contender,
        **{name: None if value is None else form.format(value) for name, (value, form) in figures.items()},
        **{name: figure_text(figure) for name, figure in one.figures.items()},
    }
