"""`sparse`, and a `block_sparse` mask that is new on every call, against dense SDPA. Needs a GPU.

    python benchmarks/sparse_speed.py --json benchmarks/results/sparse-speed.json

Inputs are random, so no block stands out, and `sparse` is timed at fixed densities. Errors are left out.
"""

import argparse
from dataclasses import replace
from functools import partial

import torch

from attention_dispatch import attention_dispatch, attention_provider, masks
from attention_dispatch.bench import runner, softmax
from attention_dispatch.bench.measure import Contender, Trial
from attention_dispatch.bench.results import Results
from attention_dispatch.bench.workloads import WORKLOADS, Workload
from attention_dispatch.cli.arguments import output_file, seconds
from attention_dispatch.conformance import candidates
from attention_dispatch.utils.environment import choose_device

WAN, BLOCK = WORKLOADS["wan"], 128
# At 0.999 it makes its choice, and keeps all of wan's 256 blocks.
ON_WAN = ["fp8", *(f"sparse:density={x}" for x in (0.999, 0.3, 0.15)), "sparse:density=0.3,precision=exact"]
ON_SHORTER = ["fp8", "sparse:density=0.7,min_seq=0"]


def chosen_blocks(workload: Workload, providers: list[str], device: torch.device) -> Trial:
    trial = softmax.prepare(workload, candidates.parse(providers), device)
    return replace(trial, error=lambda *results: None)


def new_masks(workload: Workload, device: torch.device) -> Trial:
    trial, (batch, heads, length, _) = chosen_blocks(workload, [], device), workload.shape
    count, generator = -(-length // BLOCK), torch.Generator(device).manual_seed(0)
    blocks = torch.rand(batch, heads, count, count, generator=generator, device=device) < 0.3

    def attend(provider: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return attention_dispatch(query, key, value, masks.block_sparse(blocks, BLOCK), provider=provider)

    ours = [Contender(name, partial(attend, name), name) for name in ("triton", "fp8")]
    description = f"{trial.description}, a new mask of 30% of the blocks, which SDPA is not given"
    return replace(
        trial, workload="wan-new-mask", description=description, contenders=[*trial.contenders, *ours]
    )


def trials_on(device: torch.device, wan: Workload = WAN) -> runner.Trials:
    trials = {
        "wan": partial(chosen_blocks, wan, ON_WAN, device),
        "wan-new-mask": partial(new_masks, wan, device),
    }
    for part in (8, 4, 2):
        length = 2 ** wan.shape[2].bit_length() // part
        shorter = replace(wan, name=f"length-{length}", shape=(*wan.shape[:2], length, wan.shape[3]))
        trials[shorter.name] = partial(chosen_blocks, shorter, ON_SHORTER, device)
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--budget", type=seconds, default=0.1, metavar="SECONDS")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()
    device = choose_device("cuda")
    results = Results.of_script(device)
    with attention_provider("native", fallback="error"):
        runner.run(trials_on(device), ["forward"], results, budget_s=args.budget, rounds=5, path=args.json)
    print(results)


if __name__ == "__main__":
    main()
