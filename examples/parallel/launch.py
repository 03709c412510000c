"""What the examples in this folder share: joining torchrun's ranks, and the flags for splitting."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist


def parser_for(doc: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--strategy", default="auto", choices=["auto", "ring", "ulysses"])
    parser.add_argument("--provider", default="auto", help="any provider, such as fp8")
    return parser


@contextmanager
def ranks() -> Iterator[str]:
    """Yields the device: "cuda" if each rank has a GPU of its own, and otherwise "cpu"."""
    if "LOCAL_WORLD_SIZE" not in os.environ:
        raise SystemExit("start this with: torchrun --standalone --nproc-per-node 2 SCRIPT")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch.manual_seed(0)  # Every rank needs the same weights and the same noise.
    try:
        yield "cuda" if on_gpus else "cpu"
    finally:
        dist.destroy_process_group()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def say_difference(result: torch.Tensor, on_one_rank: torch.Tensor) -> None:
    difference = (result - on_one_rank).float().norm() / on_one_rank.float().norm()
    say(f"{dist.get_world_size()} ranks differ from one by {difference:.1e}")
