"""The error and time of `fp8` under each of its options, on inputs that trouble 8-bit kernels. Needs a GPU.

python benchmarks/fp8_accuracy.py --json benchmarks/results/fp8-accuracy.json
"""

import argparse
import math
from dataclasses import replace
from functools import partial

import torch

from attention_dispatch import attention_provider
from attention_dispatch.bench import runner, softmax
from attention_dispatch.bench.measure import Trial
from attention_dispatch.bench.results import Results
from attention_dispatch.bench.workloads import WORKLOADS, Workload
from attention_dispatch.cli.arguments import output_file
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device

PROVIDERS = ["fp8", "fp8:qk=fp8", "fp8:repair_tau=0.1", "fp8:repair_tau=0.01"]


def dominant_key(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    """The first key takes about half of each row's weight, as a language model's sink does."""
    k_len, dim = key.shape[2:]
    query[..., 0], key[:, :, 0] = 4, 0
    key[:, :, 0, 0] = math.log(1.65 * k_len) * math.sqrt(dim) / 4


FLUX, LONG = WORKLOADS["flux"], Workload("long", (1, 12, 4096, 128), k_len=131_072)
CASES = {
    "normal": (FLUX, lambda query, key, value: None),
    "q × 3": (FLUX, lambda query, key, value: query.mul_(3)),
    "v + 1": (FLUX, lambda query, key, value: value.add_(1)),
    "v + 1, 131,072 keys": (LONG, lambda query, key, value: value.add_(1)),
    "one dominant key": (FLUX, dominant_key),
}


def prepare(name: str, device: torch.device) -> Trial:
    workload, edit = CASES[name]
    trial = softmax.prepare(replace(workload, name=name), candidates.parse(PROVIDERS), device, torch.bfloat16)
    edit(*trial.inputs)  # The reference is computed later, from these same tensors.
    return trial


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()
    device = choose_device("cuda")
    trials = {name: partial(prepare, name, device) for name in CASES}
    results = Results.of_script(device)
    with attention_provider("native", fallback="error"):
        runner.run(trials, ["forward"], results, budget_s=0.1, rounds=5, path=args.json)
    print(results)


if __name__ == "__main__":
    main()
