"""An ordinary PyTorch transformer before and after `install()`, timed side by side on five kinds of batch.

The model knows nothing of the dispatcher. This needs no download, and runs on a CPU too:

    python examples/compare_providers.py [PROVIDER ...]
"""

import argparse
import copy
import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from attention_dispatch import (
    AttentionError,
    UnsupportedCall,
    attention_provider,
    install,
    record,
    set_default_provider,
)
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.text import table
from attention_dispatch.utils.timing import time_alternately

SDPA = F.scaled_dot_product_attention
LAYERS = 2
# The tokens, and SDPA's masking arguments.
Batch = tuple[torch.Tensor, dict[str, Any]]


class Block(nn.Module):
    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        width = heads * head_dim
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        # Scores of a trained model's spread. PyTorch's default leaves attention flat, which hides any error.
        nn.init.normal_(self.qkv[1].weight, std=1.5 * width**-0.5)

    def forward(self, x: torch.Tensor, **masking: Any) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, **masking)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def forward(layers: nn.ModuleList, tokens: torch.Tensor, masking: dict[str, Any]) -> torch.Tensor:
    for layer in layers:
        tokens = layer(tokens, **masking)
    return tokens


def workloads(unit: int, width: int, device: torch.device) -> dict[str, Callable[[], Iterator[Batch]]]:
    """Each gives an endless stream of batches. Lengths scale with `unit`."""
    tokens = torch.randn(32 * unit, width, device=device, dtype=torch.bfloat16)
    causal = {"is_causal": True}

    def batch(rows: int, length: int, masking: dict[str, Any]) -> Batch:
        return tokens[: rows * length].view(rows, length, width), masking

    def fixed(rows: int, length: int, masking: dict[str, Any]) -> Callable[[], Iterator[Batch]]:
        return partial(itertools.repeat, batch(rows, length, masking))

    def growing() -> Iterator[Batch]:
        return (batch(1, length, causal) for length in itertools.count(unit + 1, 2))

    document = torch.arange(8 * unit, device=device) // unit
    packed = (document[:, None] == document).tril()[None, None]
    lengths = torch.arange(1, 9, device=device) * unit // 2
    padded = (torch.arange(4 * unit, device=device) < lengths[:, None])[:, None, None]
    return {
        f"8 documents packed in {8 * unit} tokens": fixed(1, 8 * unit, {"attn_mask": packed}),
        f"8 rows padded to {4 * unit} tokens": fixed(8, 4 * unit, {"attn_mask": padded}),
        f"a new length each time, from {unit + 1}": growing,
        f"{16 * unit} tokens, causal": fixed(1, 16 * unit, causal),
        f"8 rows of {unit // 4} tokens, causal": fixed(8, unit // 4, causal),
    }


def compare(
    layers: nn.ModuleList, stream: Callable[[], Iterator[Batch]], providers: list[str]
) -> list[list[str]]:
    """A row for SDPA, and one for each provider."""
    dispatcher = F.scaled_dot_product_attention
    tokens, masking = next(stream())
    with attention_provider("native_math"):
        expected = forward(copy.deepcopy(layers).float(), tokens.float(), masking)

    def on_sdpa(batches: Iterator[Batch]) -> torch.Tensor:
        F.scaled_dot_product_attention = SDPA  # So that the baseline pays nothing for the dispatcher.
        try:
            return forward(layers, *next(batches))
        finally:
            F.scaled_dot_product_attention = dispatcher

    def on_provider(name: str, batches: Iterator[Batch]) -> torch.Tensor:
        with nullcontext() if name == "auto" else attention_provider(name, fallback="error"):
            return forward(layers, *next(batches))

    runs = {"SDPA": on_sdpa} | {name: partial(on_provider, name) for name in providers}
    served, errors, declined = {}, {}, []
    for name, run in runs.items():
        try:
            with record() as calls:
                out = run(stream())
        except UnsupportedCall as error:
            print(" ", str(error).splitlines()[-1].strip(), file=sys.stderr)
            declined.append([name, "declined", "-", "-", "-"])
            continue
        served[name] = calls[0].provider if calls else "-"
        errors[name] = ((out - expected).norm() / expected.norm()).item()

    # The batches are dealt out. With the same ones, whoever met a length first would pay for planning the
    # linear layers at it, on behalf of all.
    dealt = {
        name: partial(runs[name], itertools.islice(stream(), turn, None, len(served)))
        for turn, name in enumerate(served, start=1)
    }
    # By the wall clock, so that host time counts. Equal counts of calls keep their lengths close.
    timings = time_alternately(dealt, tokens.device, calls=4, back_to_back=True)
    rows = [
        [name, served[name], f"{ms:.2f}", f"{timings['SDPA'].ms / ms:.2f}x", f"{errors[name]:.1e}"]
        for name, (ms, _, _) in timings.items()
    ]
    return rows + declined


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("providers", nargs="*", help="more to compare, such as fp8; auto is always there")
    providers = ["auto", *parser.parse_args().providers]
    device = choose_device(None)
    heads, head_dim, unit = (16, 128, 1024) if device.type == "cuda" else (2, 32, 32)
    torch.manual_seed(0)
    with device:
        layers = nn.ModuleList(Block(heads, head_dim) for _ in range(LAYERS)).bfloat16()

    install()  # From here on, the model's SDPA calls go to `auto`, or to the provider of a block.
    set_default_provider("auto")  # The default, unless ATTN_PROVIDER is set.
    rows = []
    for workload, stream in workloads(unit, heads * head_dim, device).items():
        print(f"running {workload}", file=sys.stderr)
        try:
            first, *others = compare(layers, stream, providers)
        except AttentionError as error:
            parser.error(str(error))
        rows += [[workload, *first], *(["", *row] for row in others)]

    print(f"\n{describe(device)}")
    print(f"The whole forward pass of {LAYERS} layers with {heads} heads of {head_dim}, in bfloat16.")
    print("auto is what a bare install() gives. Errors are against float32, and compiling is not timed.\n")
    print(table(["batch", "provider", "ran on", "ms", "vs SDPA", "error"], rows))
    if device.type != "cuda":
        print("\nOur kernels need an NVIDIA GPU. Here auto runs SDPA itself, so there is no gain to expect.")


if __name__ == "__main__":
    main()
