"""What `run --report` costs a job: its steps with the meter on and off, in turns, by the wall clock.

    python benchmarks/report_cost.py --json benchmarks/results/report-cost.json

The jobs are those of whole_jobs.py. "calls" and "calls-with-backward" do nothing but the smallest attention,
so their difference is the meter's cost to 200 calls. The meter's own table goes to stderr.
"""

import argparse
import itertools
import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial

import torch
from whole_jobs import JOBS, Job, milliseconds

from attention_dispatch import attention_dispatch, install
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import at_least, output_file, seconds
from attention_dispatch.reporting import metering
from attention_dispatch.reporting.meter import Meter
from attention_dispatch.reporting.summary import summary
from attention_dispatch.utils.environment import choose_device

CALLS = 200
LEAST_ROUNDS = 4


def bare_calls(device, depth, trains):
    x = torch.randn(1, 2, 128 if device.type == "cuda" else 4, 64, dtype=torch.bfloat16, requires_grad=trains)

    def step(_):
        out = x
        for _ in range(CALLS):
            out = attention_dispatch(out, x, x)
        if trains:
            torch.autograd.grad(out.sum(), x)

    return Job(f"{CALLS} calls of query {tuple(x.shape)}, and nothing else", step)


ALL_JOBS = JOBS | {
    "calls": partial(bare_calls, trains=False),
    "calls-with-backward": partial(bare_calls, trains=True),
}


def compare(name, job, device, budget_s):
    """The meter starts empty, so its first and most frequent samples count."""
    meter, rounds = Meter(), {"auto": [], "report": []}
    end = time.monotonic() + budget_s
    for order in itertools.cycle([("auto", "report"), ("report", "auto")]):
        if time.monotonic() > end and len(rounds["auto"]) >= LEAST_ROUNDS:
            break
        for contender in order:
            with metering(meter) if contender == "report" else nullcontext():
                rounds[contender].append(milliseconds(job, False, job.length, device))
    print(name, *summary(meter.kinds.values(), time.monotonic()), sep="\n", file=sys.stderr)
    # Means, since a median would hide the steps that hold a sample. The extreme tenths are the machine's.
    pairs = sorted(zip(*rounds.values(), strict=True), key=lambda pair: pair[1] / pair[0])
    kept = pairs[len(pairs) // 10 : len(pairs) - len(pairs) // 10]
    times = dict(zip(rounds, map(statistics.fmean, zip(*kept, strict=True)), strict=True))
    error = statistics.stdev(on / off for off, on in kept) / len(kept) ** 0.5
    cost = times["report"] / times["auto"] - 1
    print(f"cost: {cost:+.2%} ± {error:.2%}, over {len(pairs)} rounds\n", file=sys.stderr)
    return {contender: {"ms": ms, "rounds_ms": rounds[contender]} for contender, ms in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--jobs", nargs="+", choices=ALL_JOBS, default=["bert", "generate", "calls", "calls-with-backward"])
    add("--depth", type=at_least(1), help="this many layers, for a quick try")
    add("--budget", type=seconds, default=7.0, help="seconds for a model, and a tenth of that for bare calls")
    add("--json", type=output_file)
    args, device = parser.parse_args(), choose_device(None)
    results = Results.of_script(device)
    install()
    for name in args.jobs:
        torch.manual_seed(0)
        with device:
            job = ALL_JOBS[name](device, args.depth)
        for metered in (nullcontext(), metering(Meter())):  # These compile.
            with metered:
                milliseconds(job, False, job.length, device)
        budget_s = args.budget / (1 if name in JOBS else 10)
        results.add(name, job.description, compare(name, job, device, budget_s))
        results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
