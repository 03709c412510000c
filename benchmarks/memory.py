"""The peak memory of our kernels under a structured mask, at one length and at ten times that. Needs a GPU.

python benchmarks/memory.py --json benchmarks/results/memory.json
"""

import argparse
from dataclasses import replace
from functools import partial

import torch

from attention_dispatch.bench import runner, softmax
from attention_dispatch.bench.measure import Trial
from attention_dispatch.bench.results import Results
from attention_dispatch.bench.workloads import Workload
from attention_dispatch.cli.arguments import output_file
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device

WORKLOADS = [
    Workload(f"{mask}-{length}", (1, 8, length, 128), mask=mask, structured=True)
    for mask in ("packed", "window")
    for length in (13_000, 130_000)
]


def prepare(workload: Workload, device: torch.device) -> Trial:
    """Without SDPA, whose dense mask would take 17 GB at the longer length."""
    trial = softmax.prepare(workload, candidates.parse(["triton", "fp8"]), device, torch.bfloat16)
    return replace(trial, contenders=[one for one in trial.contenders if not one.baseline])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()
    device = choose_device("cuda")
    trials = {one.name: partial(prepare, one, device) for one in WORKLOADS}
    results = Results.of_script(device)
    runner.run(trials, ["forward", "forward+backward"], results, budget_s=0.02, rounds=5, path=args.json)
    print(results)


if __name__ == "__main__":
    main()
