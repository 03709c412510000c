"""The file that `tune` writes and `auto` follows."""

from typing import Annotated, NamedTuple

import torch
from pydantic import BaseModel, Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from attention_dispatch.utils.environment import describe

Size = Annotated[int, Field(gt=0, lt=2**63)]
Shape = tuple[Size, Size, Size, Size]


class Signature(NamedTuple):
    """What calls must share to be tuned as one. `features` are a request's, sorted."""

    dtype: str
    query: tuple[int, ...]
    key: tuple[int, ...]
    value_dim: int
    features: tuple[str, ...]


class Outcome(BaseModel):
    """How one provider did. With a `reason`, it may not be chosen. Only lossy ones have an `error`."""

    provider: str
    options: dict[str, str] = {}
    ms: PositiveFloat | None = None
    host_ms: PositiveFloat | None = None
    error: NonNegativeFloat | None = None
    reason: str | None = None

    @property
    def cost_ms(self) -> float:
        """Calls in a row go no faster than the host can issue them."""
        return max(self.ms or float("inf"), self.host_ms or 0)


class TunedCall(BaseModel):
    """`best` is what `auto` now runs, and `untuned` what it ran before. Both are keys of `outcomes`."""

    dtype: str
    query: Shape
    key: Shape
    value_dim: PositiveInt
    features: tuple[str, ...]
    count: PositiveInt
    best: str
    untuned: str
    outcomes: dict[str, Outcome]

    @model_validator(mode="after")
    def _has_its_outcomes(self) -> "TunedCall":
        for name in (self.best, self.untuned):
            if name not in self.outcomes:
                raise ValueError(f"{name!r} is not one of the outcomes")
        return self

    @property
    def signature(self) -> Signature:
        return Signature(self.dtype, self.query, self.key, self.value_dim, tuple(sorted(self.features)))


class Machine(BaseModel):
    """Timings hold for one kind of device under one set of libraries."""

    hardware: str
    versions: dict[str, str]
    calls: list[TunedCall] = []

    @staticmethod
    def of(device: torch.device) -> "Machine":
        here = describe(device)
        # Neither Python's version nor the thread count, which torchrun sets, makes a file stale.
        versions = {name: version for name, version in here.versions.items() if name != "python"}
        return Machine(hardware=here.hardware.partition(",")[0], versions=versions)

    def differences(self, here: "Machine") -> list[str]:
        """In words, and empty if these timings hold `here`."""
        then, now = ({"hardware": each.hardware, **each.versions} for each in (self, here))
        return [
            f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}"
            for name in then | now
            if then.get(name) != now.get(name)
        ]


class TuningFile(BaseModel):
    format: str = "attention-dispatch-tuning"
    version: int = 1
    machines: list[Machine]

    def find(self, here: Machine) -> Machine | None:
        return next((machine for machine in self.machines if not machine.differences(here)), None)
