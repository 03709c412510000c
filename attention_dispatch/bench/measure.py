"""Measures the contenders of one trial. It knows nothing of the kind of attention."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention_dispatch import record
from attention_dispatch.bench.results import Measurement, Pass
from attention_dispatch.errors import ProviderUnavailable, UnsupportedCall
from attention_dispatch.utils.timing import as_graph, time_alternately


@dataclass(frozen=True)
class Contender:
    """`attend` takes the trial's inputs and returns the output. It declines by raising `UnsupportedCall`.

    `provider`, unless it is `auto`, must serve the call. Speed-ups are taken against each `baseline`.
    """

    name: str
    attend: Callable[..., Tensor]
    provider: str | None = None
    baseline: bool = False
    decline: Callable[..., str | None] = lambda *inputs: None


@dataclass(frozen=True)
class Trial:
    """A workload with its tensors made.

    `error(result, grad_out)` judges the output, or where there is a `grad_out` the first input's gradient.
    With `eager_and_graph`, it is timed back to back as "NAME-eager", and replayed as "NAME-graph".
    """

    workload: str
    description: str
    shape: tuple[int, int, int, int]
    inputs: Sequence[Tensor]
    grad_out: Tensor
    forward_flops: float
    contenders: Sequence[Contender]
    error: Callable[[Tensor, Tensor | None], float | None]
    eager_and_graph: bool = False


# FlashAttention's convention: the backward's five products against the forward's two.
_FLOPS_FACTOR = {"forward": 1.0, "forward+backward": 3.5}

# By the contender's name: its call, and what is known so far of its `Measurement`.
Steps = dict[str, Callable[[], Tensor]]
Fields = dict[str, dict[str, Any]]


def measure(trial: Trial, passes: Pass, *, budget_s: float, rounds: int) -> list[Measurement]:
    device = trial.grad_out.device
    grad_out = None if passes == "forward" else trial.grad_out
    steps, fields = first_calls(trial, passes)
    for name, step in steps.items():
        result, peak_bytes = with_peak_bytes(step, device)
        fields[name] |= {"peak_mib": peak_bytes / 2**20, "error": trial.error(result, grad_out)}
        del result

    def timed(
        named: Trial, calls: Mapping[str, Callable[[], object]], queued: bool = False
    ) -> list[Measurement]:
        timings = time_alternately(calls, device, budget_s=budget_s, rounds=rounds, back_to_back=queued)
        figures = {name: timing._asdict() for name, timing in timings.items()}
        return measurements(
            named, passes, {name: own | figures.get(name, {}) for name, own in fields.items()}
        )

    if not trial.eager_and_graph:
        return timed(trial, steps)
    found = timed(replace(trial, workload=f"{trial.workload}-eager"), steps, queued=True)
    graphs = {}
    for name, step in steps.items():
        try:
            graphs[name] = as_graph(step, device)
        except UnsupportedCall as error:
            fields[name] = {"status": "declined", "reason": str(error)}
    return found + timed(replace(trial, workload=f"{trial.workload}-graph"), graphs)


def measurements(trial: Trial, passes: Pass, fields: Fields) -> list[Measurement]:
    """`fields`, with the rates and speed-ups that follow from their times."""
    times = {name: own["ms"] for name, own in fields.items() if "ms" in own}
    baselines = [one.name for one in trial.contenders if one.baseline and one.name in times]
    for name, ms in times.items():
        fields[name]["tflops"] = trial.forward_flops * _FLOPS_FACTOR[passes] / ms / 1e9
        fields[name]["speedups"] = {other: times[other] / ms for other in baselines}
    of_trial = partial(Measurement, workload=trial.workload, description=trial.description, shape=trial.shape)
    return [of_trial(passes=passes, contender=name, **own) for name, own in fields.items()]


def first_calls(trial: Trial, passes: Pass) -> tuple[Steps, Fields]:
    """Runs each contender once, which compiles it. Returns the steps that ran, and how each contender did."""
    grad_out = None if passes == "forward" else trial.grad_out
    inputs = [x.detach().requires_grad_(grad_out is not None) for x in trial.inputs]
    steps: Steps = {}
    outcomes: Fields = {}
    for contender in trial.contenders:
        step = partial(_step, contender.attend, inputs, grad_out)
        try:
            if reason := contender.decline(*inputs):
                raise UnsupportedCall(reason)
            # On this thread, as when timed. Autograd's own can abort a process that exits just afterwards.
            with record() as calls, torch.autograd.set_multithreading_enabled(False):
                step()
            served = calls[0].provider if calls else None
            if contender.provider not in (None, "auto", served):
                raise UnsupportedCall(f"the call went to {served}")
        except (UnsupportedCall, ProviderUnavailable) as error:
            outcomes[contender.name] = {"status": "declined", "reason": str(error)}
        except Exception as error:  # Out of memory, or a compiler's failure: the others can still be timed.
            summary = str(error).strip().partition("\n")[0]
            outcomes[contender.name] = {"status": "failed", "reason": f"{type(error).__name__}: {summary}"}
        else:
            outcomes[contender.name] = {"status": "timed", "provider": served}
            steps[contender.name] = step
        try:
            if trial.grad_out.is_cuda:
                torch.cuda.synchronize(trial.grad_out.device)
        except RuntimeError as error:  # CUDA is unusable in this process from here on.
            fault = f"{contender.name} faulted on {trial.workload}"
            raise RuntimeError(f"{fault}; leave it out of --providers") from error
    return steps, outcomes


def _step(attend: Callable[..., Tensor], inputs: Sequence[Tensor], grad_out: Tensor | None) -> Tensor:
    out = attend(*inputs)
    return out if grad_out is None else torch.autograd.grad(out, inputs, grad_out)[0]


def with_peak_bytes(step: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, int]:
    """The step's result, and the most tensor memory that it added, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return step(), torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs every start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())  # type: ignore[union-attr]
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return result, max(itertools.accumulate(changes), default=0)
