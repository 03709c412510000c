"""Times the candidates on one sample."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial

import torch

from attention_dispatch.auto.tuning_file import Outcome
from attention_dispatch.conformance import candidates
from attention_dispatch.conformance.candidates import Candidate
from attention_dispatch.dispatch.selection import decline
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.tuning.sample import Sample
from attention_dispatch.utils.timing import Timing, time_alternately

# After one timed call, a provider this much slower than the best gets no more.
_HOPELESS = 1.5
# For each provider that is still in the race.
_SECONDS = 0.05
# A gain smaller than this is within the noise of timing, and no reason to leave the rules.
_LEAST_GAIN = 1.01


def choose_candidates(providers: str | Iterable[str] | None, max_error: float) -> dict[str, Candidate]:
    """By label. Unless named, that leaves out the slow references and whatever would download a kernel."""
    if providers is None:
        usable = candidates.unless_named(references=False)
        named = [one for one in usable if one.provider != "auto" and (max_error > 0 or not one.lossy)]
    else:
        named = candidates.parse([providers] if isinstance(providers, str) else providers)
    found = {candidate.label: candidate for candidate in named}
    for label, candidate in found.items():
        if candidate.step.name == "auto":
            raise InvalidArguments("'auto' is what is being tuned; name the providers that it may choose")
        if candidate.lossy and max_error == 0:
            raise InvalidArguments(f"{label!r} is lossy; give an error budget, such as max_error=0.05")
    return found


def race(
    sample: Sample, field: Mapping[str, Candidate], errors: Mapping[str, float], max_error: float
) -> dict[str, Outcome]:
    """How each candidate does. `errors` holds the lossy ones' worst over all the calls like this sample."""
    device, judged = sample.request.device, sample.without_dropout(trains=False)
    outcomes, runs = {}, {}
    for label, candidate in field.items():
        outcome = outcomes[label] = Outcome(provider=candidate.step.name, options=candidate.options)
        outcome.reason = sample.decline(candidate.step) or _failure(sample, judged, candidate)
        if outcome.reason is not None:
            continue
        runs[label] = partial(sample.run, candidate.step)
        if candidate.lossy:
            error = errors.get(label, math.inf)
            outcome.error = error if math.isfinite(error) else None
            if error > max_error:
                outcome.reason = f"its error of {error:.2g} is over the budget of {max_error:g}"
    del judged

    _note(outcomes, time_alternately(runs, device, rounds=1, calls=1))
    best = min((one.cost_ms for one in outcomes.values() if one.reason is None), default=math.inf)
    # By device time: one call says little about the host's.
    close = {label: run for label, run in runs.items() if (outcomes[label].ms or 0) <= _HOPELESS * best}
    _note(outcomes, time_alternately(close, device, budget_s=_SECONDS))
    return outcomes


def time_aside(sample: Sample, field: Mapping[str, Candidate]) -> dict[str, Outcome]:
    """For comparison only, so SDPA's known faults don't rule it out. Those that can't serve it are absent."""
    outcomes, runs, judged = {}, {}, sample.without_dropout(sample.trains)
    for label, candidate in field.items():
        with suppress(Exception):  # As in `_failure`. SDPA may lack the memory.
            with torch.set_grad_enabled(sample.trains):
                if decline(candidate.step, sample.request) is not None:
                    continue
            sample.run(candidate.step)
            error = judged.error(candidate.step) if candidate.lossy else None
            outcomes[label] = Outcome(provider=candidate.step.name, error=error)
            runs[label] = partial(sample.run, candidate.step)
    del judged
    if runs:
        _note(outcomes, time_alternately(runs, sample.request.device, budget_s=_SECONDS))
    return outcomes


def winner(outcomes: Mapping[str, Outcome], untuned: str) -> str:
    def cost(label: str) -> float:
        return outcomes[label].cost_ms / (_LEAST_GAIN if label == untuned else 1)

    return min((label for label, one in outcomes.items() if one.reason is None), key=cost, default=untuned)


def _failure(sample: Sample, judged: Sample, candidate: Candidate) -> str | None:
    """Runs the candidate once, which compiles it, and says what went wrong."""
    try:
        sample.run(candidate.step)
        if candidate.lossy or judged.decline(candidate.step) is not None:
            return None
        error = judged.error(candidate.step)
    except Exception as fault:  # Out of memory, or a compiler's failure: the others can still be timed.
        summary = str(fault).strip().partition("\n")[0]
        return f"it failed with {type(fault).__name__}: {summary}"
    # Exact providers differ by a few roundings.
    if error > max(8 * torch.finfo(sample.request.dtype).eps, 1e-3):
        return f"it should be exact, but is off by {error:.2g}; run `attention-dispatch verify`"
    return None


def _note(outcomes: dict[str, Outcome], timings: dict[str, Timing]) -> None:
    for label, (ms, _, host_us) in timings.items():
        outcomes[label].ms = float(f"{ms:.4g}")
        outcomes[label].host_ms = None if host_us is None else float(f"{host_us / 1e3:.4g}")
