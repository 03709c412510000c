"""What one rank of a context-parallel call computes and sends, measured on one device.

The ranks run in turn in one process, through the real code, with the transfers replaced by a recording of
what the other ranks sent. So packing and merging count, and neither the wire nor NCCL's own calls do. The
host queues its work ahead, as it does behind a model's other layers, and is timed apart. From the bytes, and
a link speed that you assume, it estimates the speed-up on that many GPUs:

    python benchmarks/rank_compute.py --json benchmarks/results/rank-compute.json
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from attention_dispatch import attention_dispatch, attention_provider
from attention_dispatch.bench import softmax, workloads
from attention_dispatch.bench.measure import Trial
from attention_dispatch.bench.results import Measurement, Pass, Results
from attention_dispatch.cli.arguments import at_least, output_file, seconds
from attention_dispatch.parallel.attention.context import SM_MARGIN, ContextParallel
from attention_dispatch.parallel.attention.sharded import Setup
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import even_lengths, positions, spans_of
from attention_dispatch.parallel.comm.ranks import Ranks
from attention_dispatch.utils.environment import choose_device
from attention_dispatch.utils.timing import time_alternately

STRATEGIES = ["ring", "ulysses", "auto"]
# A transfer takes a round to be recorded, and in the hybrid a result follows from three in a row.
_ROUNDS = 4


class RecordedGroup(Group):
    """Receives what the others last sent at this point."""

    def __init__(self, rank: int, size: int, post: dict[tuple[int, int, int], torch.Tensor]) -> None:
        super().__init__()
        self.rank, self.size, self.post = rank, size, post
        self.received: list[torch.Tensor] = []
        self.replaying = False
        self.transfers = self.sent_bytes = 0

    def exchange(self, buffer: torch.Tensor, send_bytes: list[int], receive_bytes: list[int]) -> Any:
        number, self.transfers = self.transfers, self.transfers + 1
        self.sent_bytes += sum(send_bytes) - send_bytes[self.rank]
        if not self.replaying:
            self.post.update({(number, self.rank, to): x for to, x in enumerate(buffer.split(send_bytes))})
            parts = [
                self.post.get((number, sender, self.rank), buffer.new_zeros(size))
                for sender, size in enumerate(receive_bytes)
            ]
            self.received[number:] = [torch.cat(parts)]
        return SimpleNamespace(wait=lambda: self.received[number])


class AlikeRanks(Ranks):
    """The slices are alike, and so are the notes."""

    def post(self, note: bytes, device: torch.device | None) -> Callable[[], bytes]:
        return lambda: note * self.size


def step_on(tensors: Sequence[torch.Tensor], passes: Pass, causal: bool) -> Callable[[], torch.Tensor]:
    qkv = [x.detach().requires_grad_(passes != "forward") for x in tensors[:3]]

    def step() -> torch.Tensor:
        out = attention_dispatch(*qkv, is_causal=causal, enable_gqa=True)
        return out if passes == "forward" else torch.autograd.grad(out, qkv, tensors[3])[0]

    return step


def recorded(trial: Trial, causal: bool, passes: Pass, setup: Setup, size: int) -> tuple[Any, ...]:
    """The first rank's step, which has the most heads, its group, and the error of all the ranks' result."""
    tensors, device, layout = (*trial.inputs, trial.grad_out), trial.grad_out.device, setup.layout
    post: dict[tuple[int, int, int], torch.Tensor] = {}

    def rank_step(group: RecordedGroup) -> Callable[[], torch.Tensor]:
        context = ContextParallel(AlikeRanks([group]), setup)
        step = step_on([context.split(x, 2) for x in tensors], passes, causal)

        def run() -> torch.Tensor:
            group.transfers = group.sent_bytes = 0
            with context:
                return step()

        return run

    groups = [RecordedGroup(rank, size, post) for rank in range(size)]
    steps = [rank_step(group) for group in groups]
    for _ in range(_ROUNDS):
        slices = [step() for step in steps]
    spans = spans_of(even_lengths(trial.shape[2], size, layout), layout)
    order = torch.cat([positions(own, device) for own in spans]).argsort()
    error = trial.error(torch.cat(slices, 2)[:, :, order], None if passes == "forward" else trial.grad_out)
    groups[0].replaying = True
    return steps[0], groups[0], error


def measure(trial: Trial, causal: bool, passes: Pass, setup: Setup, size: int, budget_s: float) -> Any:
    device = trial.grad_out.device
    step, group, error = recorded(trial, causal, passes, setup, size)
    whole = step_on((*trial.inputs, trial.grad_out), passes, causal)
    whole()
    # As many calls as ranks, so that both contenders load the GPU for as long, and its clock falls alike.
    contenders = {"whole": whole, "rank": lambda: [step() for _ in range(size)]}
    # One call at a time: more could fill the launch queue, and the wait for it would count as host time.
    host_us = time_alternately({"rank": step}, device, calls=1)["rank"].host_us
    timings = time_alternately(
        contenders, device, budget_s=budget_s, head_start_ms=1.5e-3 * size * (host_us or 0)
    )
    whole_ms, rank_ms = timings["whole"].ms, timings["rank"].ms / size
    figures = {
        "whole, ms": whole_ms,
        "% over an even share": round(100 * (rank_ms * size / whole_ms - 1), 1),
        "MB sent": group.sent_bytes / 1e6,
    }
    return {"ms": rank_ms, "host_us": host_us, "error": error, "figures": figures}


def estimated_speedup(fields: Any, strategy: str, size: int, gb_per_s: float) -> float:
    """The ring's transfers run under its blocks. Ulysses waits for its own. A hybrid counts as that."""
    rank_ms, wire_ms = fields["ms"], fields["figures"]["MB sent"] / gb_per_s
    total_ms = max(rank_ms, wire_ms + rank_ms / size) if strategy == "ring" else rank_ms + wire_ms
    return fields["figures"]["whole, ms"] / total_ms


def main() -> None:
    plain = [name for name, one in workloads.WORKLOADS.items() if one.mask in (None, "causal")]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workload", default="wan", choices=plain)
    parser.add_argument("--providers", nargs="+", default=["triton", "fp8"], metavar="NAME")
    parser.add_argument("--strategies", nargs="+", default=STRATEGIES, choices=STRATEGIES)
    parser.add_argument("--sm-margin", type=at_least(0), default=SM_MARGIN, metavar="N")
    parser.add_argument("--ranks", nargs="+", type=at_least(2), default=[4, 8], metavar="N")
    # What one GPU is assumed to send: over NVLink within a machine, and 400 Gb/s InfiniBand between two.
    parser.add_argument("--links", nargs="+", type=float, default=[300, 40], metavar="GB_PER_S")
    parser.add_argument("--budget", type=seconds, default=0.1, metavar="SECONDS")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()
    workload, device = workloads.WORKLOADS[args.workload], choose_device(None)
    if any(workload.shape[2] % size for size in args.ranks):
        parser.error(f"--ranks must divide the length, {workload.shape[2]}")

    trial = softmax.prepare(workload, [], device, torch.bfloat16)
    results, causal = Results.of_script(device), workload.mask == "causal"
    cases = itertools.product(args.providers, ("forward", "forward+backward"), args.strategies, args.ranks)
    for provider, passes, strategy, size in cases:
        setup = Setup(strategy, "zigzag" if causal else "contiguous", args.sm_margin)
        with attention_provider(provider, fallback="error"):
            fields = measure(trial, causal, passes, setup, size, args.budget)
        for link in args.links:
            estimate = estimated_speedup(fields, strategy, size, link)
            fields["figures"][f"estimated speed-up at {link:g} GB/s"] = round(estimate, 1)
        about = {"description": f"{trial.description}; one of {size} ranks", "shape": trial.shape}
        results.measurements.append(
            Measurement(
                workload=f"{strategy}-{size}",
                passes=passes,
                contender=provider,
                status="timed",
                **about,
                **fields,
            )
        )
        results.save(args.json)
    print(results)


if __name__ == "__main__":
    main()
