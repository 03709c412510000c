"""An ordinary PyTorch transformer under each usable provider, with its time and its error against float64.

The model knows nothing of the dispatcher. This needs no download and no GPU:

    python examples/compare_providers.py [PROVIDER ...]
"""

import argparse
import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

from attention_dispatch import UnsupportedCall, attention_provider, install, record
from attention_dispatch.conformance.candidates import unless_named
from attention_dispatch.utils.environment import choose_device, describe
from attention_dispatch.utils.text import table
from attention_dispatch.utils.timing import time_alternately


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

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("providers", nargs="*", help="default: each usable one")
    names = parser.parse_args().providers or [one.label for one in unless_named(references=True)]
    device = choose_device(None)
    heads, head_dim, length = (16, 128, 16384) if device.type == "cuda" else (2, 64, 2048)
    torch.manual_seed(0)
    model = nn.Sequential(Block(heads, head_dim), Block(heads, head_dim)).to(device, torch.bfloat16)
    tokens = torch.randn(1, length, heads * head_dim).to(device, torch.bfloat16)

    install()  # From here on, the model's SDPA calls go to the chosen provider.
    with attention_provider("native_math"):
        expected = copy.deepcopy(model).double()(tokens.double())

    def run(name: str) -> torch.Tensor:
        with attention_provider(name, fallback="error"):
            return model(tokens)

    served, errors, declined = {}, {}, {}
    for name in dict.fromkeys(["native", *map(str, names)]):
        print(f"running {name}", file=sys.stderr)
        try:
            with record() as calls:
                out = run(name)
        except UnsupportedCall as error:
            declined[name] = str(error).splitlines()[-1].strip()
            continue
        served[name] = calls[0].provider
        errors[name] = ((out - expected).norm() / expected.norm()).item()

    timings = time_alternately({name: lambda name=name: run(name) for name in served}, device)
    rows = [
        [name, served[name], f"{ms:.1f}", f"{timings['native'].ms / ms:.2f}x", f"{errors[name]:.1e}"]
        for name, (ms, _, _) in timings.items()
    ]
    print(f"\n{describe(device)}\n2 causal layers, {heads} heads of {head_dim}, {length} tokens, bfloat16\n")
    print(table(["provider", "ran on", "ms", "vs SDPA", "error"], rows))
    if declined:
        print("\nDeclined:", *declined.values(), sep="\n  ")


if __name__ == "__main__":
    main()
