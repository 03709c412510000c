"""Goes through trials, shows progress, and saves the results as they come."""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from attention_dispatch.bench.measure import Trial, first_calls, measure
from attention_dispatch.bench.results import Pass, Results

# Each trial is made when its turn comes, so that one workload's tensors are held at a time.
Trials = Mapping[str, Callable[[], Trial]]


def run(
    trials: Trials, passes: list[Pass], results: Results, *, budget_s: float, rounds: int, path: Path | None
) -> None:
    """Adds to `results`. An interrupted run leaves what it had measured at `path`."""
    for number, (name, prepare) in enumerate(trials.items(), 1):
        start = time.perf_counter()
        print(f"[{number}/{len(trials)}] {name} ...", end=" ", file=sys.stderr, flush=True)
        trial = prepare()
        for one_pass in passes:
            results.measurements += measure(trial, one_pass, budget_s=budget_s, rounds=rounds)
            results.save(path)
        del trial
        print(f"{time.perf_counter() - start:.1f} s", file=sys.stderr)


def warm(trials: Trials, passes: list[Pass]) -> bool:
    """Runs everything once and times nothing, which fills the compilers' disk caches. True if none failed."""
    failed = False
    for name, prepare in trials.items():
        trial = prepare()
        for one_pass in passes:
            for contender, outcome in first_calls(trial, one_pass)[1].items():
                state = f"{outcome['status']}: {outcome['reason']}" if "reason" in outcome else "warm"
                print(f"{name}, {one_pass}: {contender} {state}", flush=True)
                failed |= outcome["status"] == "failed"
    return not failed
