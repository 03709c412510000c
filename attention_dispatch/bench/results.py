"""The benchmark's result file, and its table."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveFloat, model_validator

from attention_dispatch.utils.environment import Environment
from attention_dispatch.utils.text import table

Pass = Literal["forward", "forward+backward"]


class Measurement(BaseModel):
    """One contender on one workload. Only a `timed` one has figures; the others have a `reason`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")  # A NaN error is a finding, and must be kept.

    workload: str
    description: str
    shape: tuple[int, int, int, int]
    passes: Pass
    contender: str
    status: Literal["timed", "declined", "failed"]
    reason: str | None = None
    provider: str | None = None
    ms: PositiveFloat | None = None
    rounds_ms: list[float] = []
    host_us: float | None = None
    tflops: float | None = None
    speedups: dict[str, float] = {}
    peak_mib: float | None = None
    error: float | None = None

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

    def __str__(self) -> str:
        groups: dict[str, list[Measurement]] = {}
        for one in self.measurements:
            groups.setdefault(f"{one.workload}, {one.passes}: {one.description}", []).append(one)
        tables = [f"{title}\n{_table(group)}" for title, group in groups.items()]
        return "\n\n".join([str(self.environment), *tables])


def _table(group: list[Measurement]) -> str:
    baselines = list(dict.fromkeys(name for one in group for name in one.speedups))
    header = ["contender", "ms", "TFLOP/s", *(f"vs {b}" for b in baselines), "peak MiB", "error", "host us"]
    rows = [_row(one, baselines) for one in group if one.status == "timed"]
    untimed = {one.contender: f"{one.status}: {one.reason}" for one in group if one.status != "timed"}
    return "\n".join([table(header, rows), *(f"{name} {why}" for name, why in untimed.items())])


def _row(one: Measurement, baselines: list[str]) -> list[str]:
    chosen = one.provider not in (None, one.contender.partition(":")[0])
    figures = [(one.ms, "{:.4g}"), (one.tflops, "{:.3g}")]
    figures += [(one.speedups.get(baseline), "{:.2f}x") for baseline in baselines]
    figures += [(one.peak_mib, "{:.1f}"), (one.error, "{:.1e}"), (one.host_us, "{:.0f}")]
    name = f"{one.contender} ({one.provider})" if chosen else one.contender
    return [name, *("-" if value is None else template.format(value) for value, template in figures)]
