"""Pooling the measurements of every rank, and adding them to the file."""

import os
from pathlib import Path

import torch.distributed as dist

from attention_dispatch.auto.tuning_file import Machine, Outcome, TunedCall, TuningFile
from attention_dispatch.tuning.race import winner
from attention_dispatch.utils.files import read_versioned, write_atomically


def read(path: Path) -> TuningFile:
    """What the file holds so far. A damaged one raises, and so is never written over."""
    return read_versioned(path, TuningFile) if path.exists() else TuningFile(machines=[])


def pooled(own: list[Machine]) -> list[Machine]:
    """The measurements of every device and rank, combined in the same way on each rank."""
    by_rank = [own]
    if _has_ranks():
        by_rank = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(by_rank, own)
    pool = TuningFile(machines=[])
    for machine in (machine for machines in by_rank for machine in machines):
        section = _section(pool, machine)
        calls = {call.signature: call for call in section.calls}
        for call in machine.calls:
            earlier = calls.get(call.signature)
            calls[call.signature] = call if earlier is None else _combined(earlier, call)
        section.calls = list(calls.values())
    return pool.machines


def save(path: Path, machines: list[Machine], max_error: float) -> TuningFile:
    """Add these measurements. Other machines and calls keep their entries, if the budget allows them."""
    file = read(path)
    for machine in machines:
        section = _section(file, machine)
        allowed = [call for call in section.calls if (call.outcomes[call.best].error or 0) <= max_error]
        section.calls = list({call.signature: call for call in (*allowed, *machine.calls)}.values())
    # Pooled ranks all write the same, so each node gets a copy. Once their group is gone, they would differ.
    if _has_ranks() or os.environ.get("RANK", "0") == "0":
        write_atomically(path, file.model_dump_json(indent=1, exclude_none=True) + "\n")
    return file


def _has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized()


def _section(file: TuningFile, machine: Machine) -> Machine:
    section = file.find(machine)
    if section is None:
        section = Machine(hardware=machine.hardware, versions=machine.versions)
        file.machines.append(section)
    return section


def _combined(first: TunedCall, second: TunedCall) -> TunedCall:
    outcomes = {label: _worse(one, second.outcomes.get(label)) for label, one in first.outcomes.items()}
    best, count = winner(outcomes, first.untuned), first.count + second.count
    return first.model_copy(update={"outcomes": outcomes, "best": best, "count": count})


def _worse(one: Outcome, other: Outcome | None) -> Outcome:
    """A step takes as long as its slowest rank, and the budget must hold on each."""
    if other is None:
        return one.model_copy(update={"reason": one.reason or "it is not usable on every rank"})
    pairs = {name: (getattr(one, name), getattr(other, name)) for name in ("ms", "host_ms", "error")}
    worst = {name: max((x for x in pair if x is not None), default=None) for name, pair in pairs.items()}
    return one.model_copy(update={**worst, "reason": one.reason or other.reason})
