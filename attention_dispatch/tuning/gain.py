"""The attention time of a step under SDPA, under the choices, and with a lossy provider."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from attention_dispatch.auto.tuning_file import Outcome, Signature
from attention_dispatch.conformance import candidates
from attention_dispatch.conformance.candidates import Candidate
from attention_dispatch.tuning.race import time_aside
from attention_dispatch.tuning.sample import Sample
from attention_dispatch.tuning.watching import running_modules
from attention_dispatch.utils.text import table

_SDPA = Candidate("native", "native", {})


class _Entry(NamedTuple):
    signature: Signature
    calls: int
    untuned: str
    outcomes: dict[str, Outcome]


class Gain:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._lossy_labels: dict[str, None] = {}
        self._calls_by_layer: Counter[int | None] = Counter()

    def note_call(self) -> None:
        running = running_modules()
        self._calls_by_layer[id(running[0]) if running else None] += 1

    def add(
        self,
        signature: Signature,
        calls: int,
        sample: Sample,
        field: Mapping[str, Candidate],
        outcomes: Mapping[str, Outcome],
        untuned: str,
    ) -> None:
        """Times whichever of SDPA and the lossy providers the race left out."""
        timed = {label: one for label, one in outcomes.items() if one.ms is not None}
        lossy = [one for one in field.values() if one.lossy] or self._usable_lossy
        self._lossy_labels |= dict.fromkeys(one.label for one in lossy)
        others = {one.label: one for one in (_SDPA, *lossy) if one.label not in timed}
        self._entries.append(_Entry(signature, calls, untuned, timed | time_aside(sample, others)))

    def in_words(self, choices: Mapping[Signature, str]) -> str:
        entries = [one for one in self._entries if one.untuned in one.outcomes]
        if not entries:
            return ""
        steps = self._steps()

        def total(picked: list[Outcome]) -> float:
            return sum(one.calls * pick.cost_ms for one, pick in zip(entries, picked, strict=True)) / steps

        untuned = [one.outcomes[one.untuned] for one in entries]
        sdpa = [one.outcomes.get(_SDPA.label, rule) for one, rule in zip(entries, untuned, strict=True)]
        tuned = [one.outcomes.get(choices[one.signature], x) for one, x in zip(entries, untuned, strict=True)]
        rows = [("auto, untuned", untuned), ("auto, tuned", tuned)]
        for label in self._lossy_labels:
            offers = [one.outcomes.get(label, x) for one, x in zip(entries, tuned, strict=True)]
            picked = [min(pair, key=lambda x: x.cost_ms) for pair in zip(tuned, offers, strict=True)]
            rows += [(f"with {label} too", picked)] if total(picked) < total(tuned) else []
        cells = [
            (name, f"{total(picked):.4g}", f"{total(sdpa) / total(picked):.2f}x", _worst_error(picked))
            for name, picked in [("SDPA", sdpa), *rows]
        ]
        span = f"a step, the mean of {steps:.4g}" if steps > 1 else "the whole run"
        lines = [f"Attention time of {span}:", table(("under", "ms", "vs SDPA", "error"), cells)]
        if lacking := sum(one.calls for one in entries if _SDPA.label not in one.outcomes):
            lines.append(f"SDPA can't serve {lacking} of the calls, which count there as untuned.")
        if len(rows) == 2:
            lines.append("No lossy provider would add to that.")
        return "\n".join(lines)

    def _steps(self) -> float:
        """Where every layer ran equally often, that is the number of steps. The last may be cut short."""
        counts = self._calls_by_layer
        if None in counts or not counts or max(counts.values()) - min(counts.values()) > 1:
            return 1
        return counts.total() / len(counts)

    @cached_property
    def _usable_lossy(self) -> list[Candidate]:
        return [one for one in candidates.unless_named(references=False) if one.lossy]


def _worst_error(picked: list[Outcome]) -> str:
    errors = [one.error for one in picked if one.error is not None]
    return f"{max(errors):.2g}" if errors else "exact"
