"""`fp8` against FlashAttention 3's FP8 forward, which is given its inputs already quantised.

Ours quantises inside the timing. Needs a Hopper GPU and FA3 (`pip install fa3-fwd`):

    python benchmarks/fa3_fp8.py --json benchmarks/results/fa3-fp8.json
"""

import argparse
from dataclasses import replace
from functools import partial

import torch

from attention_dispatch import attention_provider, registry
from attention_dispatch.bench import runner, softmax, workloads
from attention_dispatch.bench.measure import Contender, Trial
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import output_file, seconds
from attention_dispatch.conformance import candidates
from attention_dispatch.scope.chains import resolve
from attention_dispatch.utils.environment import choose_device

E4M3 = torch.float8_e4m3fn


def quantise(x: torch.Tensor, kv_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """FA3's form: (batch, length, heads, dim) codes, and one scale for each batch row and key head."""
    groups = x.float().unflatten(1, (kv_heads, -1))
    scale = groups.abs().amax((2, 3, 4)) / torch.finfo(E4M3).max
    codes_blhd = (groups / scale[..., None, None, None]).flatten(1, 2).transpose(1, 2).contiguous().to(E4M3)
    return codes_blhd, scale


def prepare(workload: workloads.Workload, providers: list[str], device: torch.device) -> Trial:
    trial = softmax.prepare(workload, candidates.parse(providers), device, torch.bfloat16)
    codes, scales = zip(*(quantise(x, workload.key_shape[1]) for x in trial.inputs), strict=True)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    fa3 = registry.load("flash_3").adapter.module.flash_attn_func

    def attend(*unquantised: torch.Tensor) -> torch.Tensor:
        return fa3(*codes, causal=workload.mask == "causal", **descales).transpose(1, 2)

    peer = Contender("fa3-fp8-prequantised", attend, baseline=True)
    return replace(trial, contenders=[*trial.contenders, peer])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--providers", nargs="+", default=["fp8"], metavar="NAME[:OPTIONS]")
    parser.add_argument("--budget", type=seconds, default=0.2, metavar="SECONDS")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()
    resolve("flash_3")  # Says how to install it, if it is missing.

    device = choose_device("cuda")
    chosen = workloads.named(["flux", "wan", "llama"])
    trials = {one.name: partial(prepare, one, args.providers, device) for one in chosen}
    results = Results.of_script(device)
    with attention_provider("native", fallback="error"):
        runner.run(trials, ["forward"], results, budget_s=args.budget, rounds=5, path=args.json)
    print(results)


if __name__ == "__main__":
    main()
