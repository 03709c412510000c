"""`tune`: record a model's calls, time the providers on them, and save the winners."""

import math
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch

from attention_dispatch.auto.table import Table, alike, nearest, signature_of
from attention_dispatch.auto.tuning_file import Machine, Signature, TunedCall
from attention_dispatch.compat.torch_names import graph_task_id
from attention_dispatch.conformance.candidates import Candidate
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.request import Request
from attention_dispatch.scope.chains import Step
from attention_dispatch.scope.recording import Call
from attention_dispatch.scope.state import state
from attention_dispatch.tuning import saving
from attention_dispatch.tuning.gain import Gain
from attention_dispatch.tuning.race import choose_candidates, race, winner
from attention_dispatch.tuning.sample import Sample
from attention_dispatch.tuning.watching import watching
from attention_dispatch.utils.paths import typed_path
from attention_dispatch.utils.text import table

DEFAULT_PATH = "attention-tuning.json"
# Decoding meets a new length at every token. Past this many sizes of one kind, near ones share an entry.
_SIZES_OF_A_KIND = 8


@dataclass
class Tuning:
    """What `tune` yields. It is filled when the block ends, and prints as a table of `calls`, then `gain`."""

    path: Path
    calls: list[TunedCall] = field(default_factory=list)
    gain: str = ""

    def __str__(self) -> str:
        header = ("calls", "query", "key", "dtype", "features", "untuned", "ms", "best", "ms", "error")
        return f"{table(header, map(_row, self.calls))}\n\n{self.gain}".rstrip()


@contextmanager
def tune(
    path: str | os.PathLike[str] | None = None,
    *,
    max_error: float = 0.0,
    providers: str | Iterable[str] | None = None,
) -> Iterator[Tuning]:
    """Run your model inside this block. When it ends, `auto` follows the fastest provider for each call.

    During the run, SDPA is routed, compiled code runs eagerly, and earlier tuning is set aside. The model's
    results and random numbers stay as they were. One call's inputs are kept for each entry until the block
    ends, when the file is written atomically.

    What the block yields then prints the choices, and a step's attention time. Steps are counted by how often
    each layer ran, less a checkpoint's second forward; if that differs between layers, the times are of the
    whole run. The error shown for a lossy provider that did not compete is that of each entry's first call.

    Args:
        path: The file to add the choices to. By default ATTN_TUNING_FILE, or else attention-tuning.json.
        max_error: The relative error that a lossy provider may have on any call. At 0, none is tried.
        providers: The ones to try, such as `["triton", "fp8:qk=fp8"]`. By default, every usable one.
    """
    check_budget(max_error)
    file = file_for(path)
    saving.read(file)  # A damaged file or a wrong name is reported before the model runs.
    named = None if providers is None else list(choose_candidates(providers, max_error))
    with tune_unchecked(file, max_error, named) as tuning:
        yield tuning


@contextmanager
def tune_unchecked(path: Path, max_error: float, providers: list[str] | None) -> Iterator[Tuning]:
    """It loads no provider before the first call: a script may yet set their libraries' variables."""
    tuning, recorder = Tuning(path), _Recorder(providers, max_error)
    with watching(recorder.add, all_threads=True):
        yield tuning
    machines = saving.pooled(recorder.measure())
    tuning.calls = [call for machine in machines for call in machine.calls]
    if not tuning.calls:
        raise AttentionError("no attention call reached the dispatcher, so there is nothing to tune")
    state.tuning = Table(path, saving.save(path, machines, max_error))
    tuning.gain = recorder.gain.in_words({call.signature: call.best for call in tuning.calls})


def file_for(path: str | os.PathLike[str] | None) -> Path:
    return typed_path(path or state.settings.tuning_file or DEFAULT_PATH).absolute()


def check_budget(max_error: float) -> None:
    if not (isinstance(max_error, (int, float)) and 0 <= max_error < math.inf):
        raise InvalidArguments(f"max_error={max_error!r} is out of range; pass 0 or more, such as 0.05")


@dataclass
class _Group:
    """The calls that share an entry: the first, how many, and each lossy provider's worst error on them."""

    sample: Sample
    count: int = 0
    recomputes: int = 0
    errors: dict[str, float] = field(default_factory=dict)


class _Recorder:
    def __init__(self, providers: list[str] | None, max_error: float) -> None:
        self.providers, self.max_error, self.gain = providers, max_error, Gain()
        self.groups: dict[torch.device, dict[Signature, _Group]] = {}
        self.lock = threading.Lock()

    @cached_property
    def field(self) -> dict[str, Candidate]:
        return choose_candidates(self.providers, self.max_error)

    @cached_property
    def lossy(self) -> dict[str, Step]:
        return {label: candidate.step for label, candidate in self.field.items() if candidate.lossy}

    def add(self, call: Call, request: Request) -> None:
        if not (request.query.is_cpu or request.query.is_cuda):
            return  # Nothing competes with SDPA on other devices.
        sample = Sample(request, request.needs_grad)
        # On every call: `auto` can't tell layers or steps apart, so the budget must hold for the worst.
        judged = sample.without_dropout(sample.trains)
        served = {label: step for label, step in self.lossy.items() if not judged.decline(step)}
        errors = {label: _error(judged, step) for label, step in served.items()}
        with self.lock:
            groups, signature = self.groups.setdefault(request.device, {}), signature_of(request)
            if len(alike(signature, groups)) >= _SIZES_OF_A_KIND:
                signature = nearest(signature, groups) or signature
            group = groups.setdefault(signature, _Group(sample))
            group.count += 1
            if graph_task_id() >= 0:
                group.recomputes += 1
            else:
                self.gain.note_call()
            group.errors |= {label: max(error, group.errors.get(label, 0)) for label, error in errors.items()}

    def measure(self) -> list[Machine]:
        machines = []
        for device, groups in self.groups.items():
            machines.append(Machine.of(device))
            gpus, total = [device.index] if device.type == "cuda" else [], len(groups)
            # Dropout must not use up the model's random numbers, and the caller may be in inference mode.
            with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.cuda.device(*gpus or [-1]):
                for number, signature in enumerate(list(groups), 1):
                    print(f"[{number}/{total}] timing {signature.query} on {device}", file=sys.stderr)
                    machines[-1].calls.append(self._entry(signature, groups.pop(signature)))
        return machines

    def _entry(self, signature: Signature, group: _Group) -> TunedCall:
        untuned = group.sample.untuned()
        field = {untuned.name: Candidate(untuned.name, untuned.name, {}), **self.field}
        outcomes = race(group.sample, field, group.errors, self.max_error)
        best = winner(outcomes, untuned.name)
        # Only one of a checkpoint's two calls has a backward.
        calls = group.count - group.recomputes or group.count
        self.gain.add(signature, calls, group.sample, field, outcomes, untuned.name)
        return TunedCall(
            **signature._asdict(), count=group.count, best=best, untuned=untuned.name, outcomes=outcomes
        )


def _error(sample: Sample, step: Step) -> float:
    try:
        return sample.error(step)
    except Exception:  # The user's run goes on. The race meets the failure again, and reports it.
        return math.inf


def _row(call: TunedCall) -> tuple[str, ...]:
    untuned, best = call.outcomes[call.untuned], call.outcomes[call.best]
    described = str(call.count), str(call.query), str(call.key), call.dtype, ",".join(call.features)
    error = "exact" if best.error is None else f"{best.error:.2g}"
    return *described, call.untuned, f"{untuned.cost_ms:.3g}", call.best, f"{best.cost_ms:.3g}", error
