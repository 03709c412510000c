"""What the suite found, as a file and as a table."""

from collections import Counter
from typing import Literal

from pydantic import BaseModel

from attention_dispatch.utils.environment import Environment
from attention_dispatch.utils.text import table

Status = Literal["right", "declined", "wrong", "torch_fault", "skipped", "unavailable"]
_SERVED = ("right", "wrong", "torch_fault")
_LISTED = {"skipped": "Skipped", "torch_fault": "torch's own faults (`native` is SDPA)", "wrong": "WRONG"}


class Wrong(Exception):
    """A provider's result breaks the contract."""


class Skipped(Exception):
    """A case can't be run here, or asks for more than this provider owes."""


class Outcome(BaseModel):
    """One provider on one case. `errors` holds what was measured against float64, and `status` is one of:

    - `right`: this provider's adapter ran, and is within the bounds.
    - `declined`: it refused the call, with a `reason`.
    - `wrong`: it was out of bounds, changed an input, raised, crashed its process or hung. The run goes on.
    - `torch_fault`: the same under `native`, which is SDPA untouched. It does not fail the run.
    - `skipped`: the case needs more GPU memory than is free, is too large for plain PyTorch, follows two
      hangs of this provider, or shows a leak that it is allowed.
    """

    provider: str
    case: str
    status: Status
    reason: str | None = None
    errors: dict[str, float] = {}
    seconds: float = 0.0


class Report(BaseModel):
    """The `outcomes` of a run, which print as a table.

    `verify --json` saves it, in format `attention-dispatch-verify`, version 1. `unfinished` counts the cases
    still to come, in the file of a run that was cut short.
    """

    format: Literal["attention-dispatch-verify"] = "attention-dispatch-verify"
    version: Literal[1] = 1
    command: str | None = None
    environment: Environment
    unfinished: int = 0
    unavailable: dict[str, str] = {}
    outcomes: list[Outcome] = []

    @property
    def passed(self) -> bool:
        """No result is wrong, and each provider served a case. torch's faults under `native` don't count."""
        statuses = {outcome.status for outcome in self.outcomes}
        idle = served_nothing(self).keys() - self.unavailable.keys()
        return "wrong" not in statuses and not statuses.isdisjoint(_SERVED) and not idle

    def add(self, outcome: Outcome) -> None:
        if outcome.status == "unavailable":
            self.unavailable[outcome.provider] = outcome.reason or ""
        else:
            self.outcomes.append(outcome)

    def __str__(self) -> str:
        counts = Counter[tuple[str, str]]((outcome.provider, outcome.status) for outcome in self.outcomes)
        providers = dict.fromkeys(outcome.provider for outcome in self.outcomes)
        columns = ("right", "declined", "wrong", "torch_fault", "skipped")
        rows = [[name, *(str(counts[name, column]) for column in columns)] for name in providers]
        header = ["provider", "right", "declined", "wrong", "torch's fault", "skipped"]
        parts = [str(self.environment), table(header, rows)]
        for status, title in _LISTED.items():
            lines = [f"  {x.provider}, {x.case}: {x.reason}" for x in self.outcomes if x.status == status]
            if lines:
                parts.append("\n".join([f"{title}:", *lines]))
        reasons = served_nothing(self)
        if idle := [f"  {name}: {why}" for name, why in reasons.items() if name not in self.unavailable]:
            parts.append("\n".join(["SERVED NOTHING, so nothing was checked:", *idle]))
        if self.unavailable:
            parts.append(f"Not checked (see `attention-dispatch list`): {', '.join(self.unavailable)}")
        return "\n\n".join(parts)

    __repr__ = __str__  # For notebooks, and for pytest's `assert report.passed`.


def served_nothing(report: Report) -> dict[str, str]:
    """The providers that declined or skipped every case, each with its most frequent reason."""
    served = {outcome.provider for outcome in report.outcomes if outcome.status in _SERVED}
    reasons: dict[str, Counter[str]] = {}
    for outcome in report.outcomes:
        if outcome.provider not in served:
            reasons.setdefault(outcome.provider, Counter())[outcome.reason or ""] += 1
    return {provider: counts.most_common(1)[0][0] for provider, counts in reasons.items()}
