"""After `tune`, how far is `auto` from the best provider on each named workload?

    python benchmarks/tuning.py --json benchmarks/results/tuning.json

Its speed-ups are over the "fastest" provider, and over its own "untuned" choice.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from attention_dispatch import tune
from attention_dispatch.bench import softmax, workloads
from attention_dispatch.bench.measure import first_calls
from attention_dispatch.bench.results import Measurement, Results
from attention_dispatch.cli.arguments import output_file
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device
from attention_dispatch.utils.timing import time_alternately

PASSES = ("forward", "forward+backward")
PROVIDERS = ["native", "native_cudnn", "native_flash", "native_efficient", "triton"]
# A provider this much slower than the best, on one call, is not timed again.
HOPELESS = 1.3


def prepare(workload, providers, device):
    trial = softmax.prepare(workload, candidates.parse(["auto", *providers]), device, torch.bfloat16)
    return replace(trial, contenders=[one for one in trial.contenders if not one.baseline])


def compare(trial, passes, providers, path):
    """Tunes on one call of `auto`, then times it against every provider afresh."""
    with tune(path, providers=providers) as tuning:
        first_calls(replace(trial, contenders=trial.contenders[:1]), passes)
    steps, outcomes = first_calls(trial, passes)
    device = trial.grad_out.device
    rough = time_alternately(steps, device, rounds=1, calls=1)
    fastest = min(timing.ms for timing in rough.values())
    chosen = "auto", outcomes["auto"]["provider"]  # One slow call must not rule these out.
    close = {
        name: step for name, step in steps.items() if name in chosen or rough[name].ms < HOPELESS * fastest
    }
    timings = rough | time_alternately(close, device, budget_s=0.12, rounds=9)
    ms = {name: timing.ms for name, timing in timings.items() if name != "auto"}
    baselines = {"fastest": min(ms.values()), "untuned": ms.get(tuning.calls[0].untuned)}
    outcomes["auto"]["speedups"] = {name: x / timings["auto"].ms for name, x in baselines.items() if x}
    for name, timing in timings.items():
        outcomes[name] |= timing._asdict()
    about = {"workload": trial.workload, "description": trial.description, "shape": trial.shape}
    return [Measurement(**about, passes=passes, contender=name, **own) for name, own in outcomes.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", default=["main" if torch.cuda.is_available() else "small"])
    parser.add_argument("--providers", nargs="+", default=PROVIDERS)
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args, device = parser.parse_args(), choose_device(None)
    results = Results.of_script(device)
    with tempfile.TemporaryDirectory() as folder:
        for workload in workloads.named(args.workloads):
            trial = prepare(workload, args.providers, device)
            for passes in PASSES:
                results.measurements += compare(trial, passes, args.providers, Path(folder, "tuning.json"))
            results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
