"""Chooses providers and cases, and gathers their outcomes."""

import fnmatch
import itertools
from collections.abc import Callable, Sequence
from contextlib import closing

import torch

from attention_dispatch import registry
from attention_dispatch.conformance import candidates, linear, suites, workers
from attention_dispatch.conformance.outcomes import Report, served_nothing
from attention_dispatch.errors import InvalidArguments, ProviderUnavailable
from attention_dispatch.scope.chains import resolve
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.text import hyphenated


def verify(
    providers: str | Sequence[str] | None = None,
    *,
    cases: str | Sequence[str] = "*",
    device: str | torch.device | None = None,
    jobs: int = 0,
    timeout: float = 300.0,
    progress: Callable[[Report], None] | None = None,
) -> Report:
    """Checks providers against float64. `assert verify("mine").passed` is a plugin's whole test.

    Args:
        providers: Names, with options as in `fp8:qk=fp8`. One that can't be loaded raises, and one that
            serves no case fails. By default, each that downloads nothing and serves a case here.
        cases: Names, with `*` as a wildcard. One that starts with `!` leaves cases out.
        device: By default the GPU, if there is one.
        jobs: Worker processes, which contain crashes and hangs. With 0 the cases run in this process, which
            is the only one that knows a provider added by `register_provider`.
        timeout: The seconds that a worker may spend on one case, compiling included.
        progress: Called after each case with the report so far.
    """
    chosen_device = choose_device(device)
    names = _provider_names(providers)
    patterns = [cases] if isinstance(cases, str) else cases
    shards = _shards(names, patterns, chosen_device, named=providers is not None)
    pending = {(shard.provider, case) for shard in shards for case in shard.cases}
    report = Report(environment=describe(chosen_device))
    here = (suites.run_case(x.provider, case, chosen_device, x.named) for x in shards for case in x.cases)
    outcomes = workers.run(shards, chosen_device, jobs, timeout) if jobs else here
    with closing(outcomes):  # Ends the workers, whatever is raised here.
        for outcome in outcomes:
            if outcome.status == "unavailable":
                if providers is not None:
                    raise ProviderUnavailable(outcome.reason)
                pending = {pair for pair in pending if pair[0] != outcome.provider}
            pending.discard((outcome.provider, outcome.case))
            report.add(outcome)
            report.unfinished = len(pending)
            if progress:
                progress(report)
    if providers is None:  # Nobody expected `triton` to run on a machine with no GPU.
        report.unavailable |= {name: f"served no case: {why}" for name, why in served_nothing(report).items()}
    report.outcomes.sort(key=lambda outcome: (names.index(outcome.provider), outcome.case))
    report.unavailable = {name: report.unavailable[name] for name in names if name in report.unavailable}
    return report


def _provider_names(providers: str | Sequence[str] | None) -> list[str]:
    if providers is None:
        return [*registry.names(), *(linear.PREFIX + name for name in registry.linear_names())]
    labels = []
    for text in [providers] if isinstance(providers, str) else providers:
        if text.strip().lower().startswith(linear.PREFIX):
            labels.append(linear.PREFIX + registry.canonical(text.partition(":")[2]))
            continue
        for candidate in candidates.parse([text]):
            registry.canonical(candidate.provider)
            # Checking options imports the library, which is otherwise left to the workers.
            if candidate.options:
                resolve(candidate.provider, candidate.options)
            labels.append(candidate.label)
    if not labels:
        raise InvalidArguments("providers is empty; name some, or leave it out for each usable one")
    return list(dict.fromkeys(labels))


def _shards(
    providers: list[str], patterns: Sequence[str], device: torch.device, *, named: bool
) -> list[workers.Shard]:
    cases = [(provider, case) for provider in providers for case in suites.suite_of(provider).CASES]
    runnable = [(provider, case) for provider, case in cases if device.type == "cuda" or not case.needs_gpu]
    wanted = _matching({case.name for _, case in runnable}, patterns)
    variants: dict[str, dict[object, workers.Shard]] = {provider: {} for provider in providers}
    for provider, case in runnable:
        if case.name in wanted:
            shard = variants[provider].setdefault(case.variant, workers.Shard(provider, [], case.huge, named))
            shard.cases.append(case.name)
    # The slowest cases are listed last. They start first, so that the workers end together.
    turns = itertools.zip_longest(*(reversed(shards.values()) for shards in variants.values()))
    return [shard for turn in turns for shard in turn if shard]


def _matching(names: set[str], patterns: Sequence[str]) -> set[str]:
    kept: set[str] = set()
    dropped: set[str] = set()
    for pattern in map(hyphenated, patterns):
        found = fnmatch.filter(names, pattern.removeprefix("!"))
        if not found and not pattern.startswith("!"):
            raise InvalidArguments(
                f"no case on this device matches {pattern!r}; use {', '.join(sorted(names))}"
            )
        (dropped if pattern.startswith("!") else kept).update(found)
    if not (wanted := (kept or names) - dropped):
        raise InvalidArguments(f"cases={list(patterns)} leaves out every case")
    return wanted
