"""`bench` under torchrun: each provider over all the ranks, against SDPA on the whole sequence on one."""

import itertools
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from attention_dispatch.bench import measure
from attention_dispatch.bench.measure import Contender, Fields, Steps, Trial, first_calls, with_peak_bytes
from attention_dispatch.bench.results import Measurement, Pass, Results
from attention_dispatch.bench.runner import Trials
from attention_dispatch.errors import AttentionError, InvalidArguments
from attention_dispatch.parallel.attention.context import ContextParallel, context_parallel
from attention_dispatch.utils.timing import time_alternately

# A round's calls. Every rank must make as many, so they can't be fitted to a time budget.
_CALLS = 5


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    """Joins torchrun's ranks, and makes this rank's GPU the current one."""
    gpus, local_ranks = torch.cuda.device_count(), int(os.environ["LOCAL_WORLD_SIZE"])
    if device.index is not None:
        raise InvalidArguments("under torchrun each rank takes its own GPU; pass --device cuda")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    is_shared = device.type == "cuda" and local_ranks > gpus  # NCCL refuses such ranks.
    dist.init_process_group("nccl" if device.type == "cuda" and not is_shared else "gloo")
    if is_shared and dist.get_rank() == 0:
        print("The ranks share a GPU, so these times say nothing about scaling.", file=sys.stderr)
    try:
        yield
    finally:
        dist.destroy_process_group()


def run(
    trials: Trials,
    passes: Sequence[Pass],
    results: Results,
    device: torch.device,
    *,
    strategies: Sequence[str],
    layout: str,
    rounds: int,
    path: Path | None,
) -> None:
    """Adds to `results` on every rank. The first one shows progress and saves."""
    size, is_first = dist.get_world_size(), dist.get_rank() == 0
    contexts = {strategy: _context(device, strategy, layout) for strategy in strategies}
    for name, prepare in trials.items():
        trial = prepare()
        for (strategy, context), one_pass in itertools.product(contexts.items(), passes):
            setup = f"{strategy} over {size} ranks, {layout}, {dist.get_backend()}"
            if is_first:
                print(f"{name}, {one_pass}: {setup} ...", file=sys.stderr, flush=True)
            description = f"{trial.description}; {setup}"
            labelled = replace(trial, workload=f"{name}-{strategy}", description=description)
            results.measurements += _measure(labelled, context, one_pass, rounds)
            if is_first:
                results.save(path)
        del trial, labelled


def _context(device: torch.device, strategy: str, layout: str) -> ContextParallel:
    size = dist.get_world_size()
    shape: tuple[int, ...] = (size,)
    if strategy == "hybrid":  # Ulysses within a machine; on a single machine, the squarest mesh.
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        squarest = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
        ring = size // local if local < size else squarest
        shape = (ring, size // ring)
    return context_parallel(init_device_mesh(device.type, shape), strategy=strategy, layout=layout)


def _measure(trial: Trial, context: ContextParallel, passes: Pass, rounds: int) -> list[Measurement]:
    """Times and memory are the slowest and the fullest rank's."""
    device, grad_out = trial.grad_out.device, None if passes == "forward" else trial.grad_out
    steps, fields = _first_calls(trial, context, passes)
    baselines = [one.name for one in trial.contenders if one.baseline and one.name in steps]
    peaks = {}
    for name, step in steps.items():
        result, peaks[name] = with_peak_bytes(step, device)
        whole = result.detach() if name in baselines else context.gather(result.detach(), 2)
        fields[name]["error"] = trial.error(whole, grad_out)
        del result, whole

    timings = time_alternately(steps, device, rounds=rounds, calls=_CALLS)
    everyone = context._ranks.share({name: [timings[name]._asdict(), peaks[name]] for name in steps})
    for name in steps:
        fields[name] |= max((rank[name][0] for rank in everyone), key=lambda timing: timing["ms"])
        fields[name]["peak_mib"] = max(rank[name][1] for rank in everyone) / 2**20
    return measure.measurements(trial, passes, fields)


def _first_calls(trial: Trial, context: ContextParallel, passes: Pass) -> tuple[Steps, Fields]:
    """As `first_calls`, keeping only the steps that ran on every rank."""
    slices = [context.split(x, 2) for x in (*trial.inputs, trial.grad_out)]
    sliced = replace(trial, inputs=slices[:-1], grad_out=slices[-1])
    steps: Steps = {}
    outcomes = {}
    for contender in trial.contenders:
        own, entered = (trial, contender) if contender.baseline else (sliced, _on_slices(contender, context))
        step, outcome = first_calls(replace(own, contenders=[entered]), passes)
        mine = outcome[contender.name]
        if mine["status"] == "failed" and not contender.baseline:
            # The others may be waiting for a transfer. Ending this rank makes torchrun end them.
            raise AttentionError(f"{contender.name} failed ({mine['reason']}); leave it out of --providers")
        everyone = context._ranks.share(mine)
        outcomes[contender.name] = next((x for x in everyone if x["status"] != "timed"), everyone[0])
        if outcomes[contender.name]["status"] == "timed":
            steps |= step
    return steps, outcomes


def _on_slices(contender: Contender, context: ContextParallel) -> Contender:
    """It names no provider, since a rank may have no work. A provider that declines still raises."""

    def attend(*slices: torch.Tensor) -> torch.Tensor:
        with context:
            return contender.attend(*slices)

    return Contender(contender.name, attend)
