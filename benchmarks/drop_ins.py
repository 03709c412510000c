"""The FlashAttention drop-ins beside the real FA2 and FA3, and the host time that a drop-in adds.

Needs a Hopper GPU, `flash_attn` and `fa3_fwd_interface` (`pip install fa3-fwd`):

    python benchmarks/drop_ins.py --json benchmarks/results/drop-ins.json

Each workload is timed by the wall clock over calls made back to back ("eager"), and as a CUDA graph.
"""

import argparse
import importlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention_dispatch import attention_dispatch, masks
from attention_dispatch.bench import runner
from attention_dispatch.bench.measure import Contender, Trial
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import output_file, seconds
from attention_dispatch.conformance import reference
from attention_dispatch.drop_in import flash_attn as drop_in
from attention_dispatch.utils.environment import choose_device

HEAD_DIM = 128
RAGGED = 3011, 187, 1460, 742, 2555, 96, 4096, 1203, 619, 2415
# Heads, the lengths, and whether it is causal. One length alone is a plain call.
WORKLOADS = {
    "flux": (24, (4608,), False),
    "varlen-packed": (32, (1024,) * 8, True),
    "varlen-ragged": (32, RAGGED, True),
    "varlen-ragged-open": (32, RAGGED, False),
}
# So small that only the host's time shows.
TINY = {"host-plain": (2, (64,), False), "host-varlen": (2, (64, 64), True)}


def offsets_of(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def caller(library: Any, lengths: Sequence[int], causal: bool, device: torch.device) -> Callable[..., Tensor]:
    if len(lengths) == 1:
        return lambda q, k, v: library.flash_attn_func(q, k, v, causal=causal)
    offsets, longest = offsets_of(lengths, device), max(lengths)
    return lambda q, k, v: library.flash_attn_varlen_func(
        q, k, v, offsets, offsets, longest, longest, causal=causal
    )


def trial_of(name: str, heads: int, lengths: Sequence[int], causal: bool, device: torch.device) -> Trial:
    """With the drop-in as its only contender. Errors are those of the first head of the last sequence."""
    total, last = sum(lengths), lengths[-1]
    shape = (1, total, heads, HEAD_DIM)[len(lengths) > 1 :]
    generator = torch.Generator(device).manual_seed(0)
    *qkv, grad_out = torch.randn((4, *shape), generator=generator, device=device, dtype=torch.bfloat16)

    def sample(x: Tensor) -> Tensor:
        return x.reshape(total, heads, HEAD_DIM)[None, -last:, 0].double()

    def error(result: Tensor, grad_out: Tensor | None) -> float:
        q, k, v = (sample(x).requires_grad_() for x in qkv)
        keep = torch.ones(last, last, dtype=torch.bool, device=device).tril() if causal else None
        right, _ = reference.attention(q, k, v, keep=keep)
        if grad_out is not None:
            (right,) = torch.autograd.grad(right, q, sample(grad_out))
        return reference.relative_error(sample(result), right)

    pairs = sum(n * (n + 1) / 2 if causal else n * n for n in lengths)
    return Trial(
        workload=name,
        description=f"{shape}, {len(lengths)} sequences{', causal' if causal else ''}, bfloat16",
        shape=(1, heads, total, HEAD_DIM),
        inputs=qkv,
        grad_out=grad_out,
        forward_flops=4.0 * heads * HEAD_DIM * pairs,
        contenders=[Contender("drop-in", caller(drop_in, lengths, causal, device))],
        error=error,
        eager_and_graph=device.type == "cuda",
    )


def against_libraries(name: str, device: torch.device) -> Trial:
    heads, lengths, causal = WORKLOADS[name]
    fa2, fa3 = (importlib.import_module(module) for module in ("flash_attn", "fa3_fwd_interface"))
    trial = trial_of(name, heads, lengths, causal, device)

    def forward_only(q: Tensor, *_: Tensor) -> str | None:
        return "fa3-fwd has no backward" if q.requires_grad else None

    peers = [
        Contender("fa2", caller(fa2, lengths, causal, device), baseline=True),
        Contender("fa3", caller(fa3, lengths, causal, device), baseline=True, decline=forward_only),
    ]
    return replace(trial, contenders=[*peers, *trial.contenders])


def against_direct_calls(name: str, device: torch.device) -> Trial:
    """`direct` changes the layout by itself and reuses one mask. `direct-no-views` is spared even that."""
    heads, lengths, causal = TINY[name]
    trial = trial_of(name, heads, lengths, causal, device)
    mask = None if len(lengths) == 1 else masks.sequences(offsets_of(lengths, device))

    def heads_first(x: Tensor) -> Tensor:
        return (x if mask is None else x[None]).transpose(1, 2)

    def direct(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = attention_dispatch(heads_first(q), heads_first(k), heads_first(v), mask, is_causal=causal)
        return out.transpose(1, 2) if mask is None else out.transpose(1, 2)[0]

    views = [heads_first(x) for x in trial.inputs]
    peers = [
        Contender("direct", direct, baseline=True),
        Contender("direct-no-views", lambda *_: attention_dispatch(*views, mask, is_causal=causal)),
    ]
    return replace(trial, contenders=[*peers, *trial.contenders], error=lambda *_: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, *TINY], default=[*WORKLOADS, *TINY])
    parser.add_argument("--budget", type=seconds, default=0.15, metavar="SECONDS")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()

    device = choose_device(args.device)
    results = Results.of_script(device)
    run = partial(runner.run, results=results, budget_s=args.budget, path=args.json)
    large = {name: partial(against_libraries, name, device) for name in args.workloads if name in WORKLOADS}
    tiny = {name: partial(against_direct_calls, name, device) for name in args.workloads if name in TINY}
    run(large, ["forward", "forward+backward"], rounds=5)
    run(tiny, ["forward"], rounds=31)
    print(results)
    for name in tiny:
        times = {
            x.contender: x.host_us or 1e3 * x.ms
            for x in results.measurements
            if x.workload in (name, f"{name}-eager") and x.ms
        }
        added = [
            f"{times['drop-in'] - us:.1f} us to {other}" for other, us in times.items() if other != "drop-in"
        ]
        print(f"{name}: the drop-in adds {', and '.join(added)}")


if __name__ == "__main__":
    main()
