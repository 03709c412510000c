"""`triton` against SDPA on the calls that its portable kernels carry on Hopper too.

Those are dropout, a bias that needs a gradient, a deterministic backward, float32 and head size 256:

    python benchmarks/portable_kernels.py --json benchmarks/results/portable-kernels.json
"""

import argparse
import math
import sys
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from attention_dispatch import attention_dispatch
from attention_dispatch.bench import runner
from attention_dispatch.bench.measure import Contender, Trial
from attention_dispatch.bench.results import Results
from attention_dispatch.cli.arguments import output_file, seconds
from attention_dispatch.conformance.reference import relative_error
from attention_dispatch.utils.environment import choose_device


class Case(NamedTuple):
    """`padded` hides up to half of the keys. `bias` is learned, and "shared" by the batch or "full"."""

    shape: tuple[int, int, int, int]
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    padded: bool = False
    bias: str | None = None
    dropout_p: float = 0.0
    deterministic: bool = False

    def __str__(self) -> str:
        parts = {
            "is_causal": self.causal,
            "key mask": self.padded,
            f"learned {self.bias} bias": self.bias,
            f"dropout {self.dropout_p}": self.dropout_p,
            "deterministic": self.deterministic,
        }
        asked = [name for name, present in parts.items() if present]
        return ", ".join([str(self.shape), *asked, str(self.dtype).removeprefix("torch.")])


CASES = {
    "dropout-padded": Case((32, 12, 512, 64), padded=True, dropout_p=0.1),
    "dropout-padded-short": Case((32, 12, 128, 64), padded=True, dropout_p=0.1),
    "dropout-causal": Case((8, 12, 1024, 64), causal=True, dropout_p=0.1),
    "dropout-causal-128": Case((2, 16, 4096, 128), causal=True, dropout_p=0.1),
    "dropout-padded-128": Case((8, 16, 2048, 128), padded=True, dropout_p=0.1),
    "t5": Case((16, 12, 512, 64), bias="full", dropout_p=0.1),
    "shared-bias": Case((16, 12, 512, 64), bias="shared"),
    "shared-bias-windows": Case((2048, 4, 49, 32), bias="shared"),
    "shared-bias-128": Case((4, 16, 2048, 128), bias="shared"),
    "deterministic-causal": Case((2, 16, 4096, 128), causal=True, deterministic=True),
    "deterministic-padded": Case((8, 12, 2048, 64), padded=True, deterministic=True),
    "float32": Case((2, 12, 2048, 64), torch.float32),
    "float32-short": Case((8, 12, 256, 64), torch.float32),
    "float32-padded": Case((8, 12, 1024, 64), torch.float32, padded=True),
    "float32-128": Case((1, 16, 2048, 128), torch.float32),
}


def prepare(name: str, device: torch.device) -> Trial:
    case = CASES[name]
    batch, heads, length, dim = case.shape
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(case.deterministic)
    *inputs, grad_out = torch.randn(4, *case.shape, device=device, dtype=case.dtype)
    if case.bias:
        inputs.append(torch.randn(batch if case.bias == "full" else 1, heads, length, length).to(grad_out))
    lengths = torch.linspace(length / 2, length, batch, device=device).view(-1, 1, 1, 1)
    keep = torch.arange(length, device=device) < lengths if case.padded else None

    def call(attend: Any, q: Any, k: Any, v: Any, mask: Any = keep) -> torch.Tensor:
        return attend(q, k, v, mask, case.dropout_p, case.causal)

    def error(result: torch.Tensor, grad_out: torch.Tensor | None) -> Any:
        """Of the first head. Dropout leaves nothing to compare with."""
        if case.dropout_p:
            return None
        q, k, v, *bias = (x[0, 0].double().requires_grad_() for x in inputs)
        scores = q @ k.T / math.sqrt(dim) + sum(bias)
        seen = torch.ones_like(scores, dtype=torch.bool).tril(0 if case.causal else length)
        expected = scores.where(seen if keep is None else keep[0, 0], -math.inf).softmax(1) @ v
        if grad_out is not None:
            (expected,) = torch.autograd.grad(expected, q, grad_out[0, 0].double())
        return relative_error(result[0, 0].detach(), expected.detach())

    contenders = [
        Contender("sdpa", partial(call, F.scaled_dot_product_attention), baseline=True),
        Contender("triton", partial(call, partial(attention_dispatch, provider="triton")), "triton"),
    ]
    share = 0.5 if case.causal else 1.0 if keep is None else keep.float().mean().item()
    flops = 4 * batch * heads * length**2 * dim * share
    return Trial(name, str(case), case.shape, inputs, grad_out, flops, contenders, error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", nargs="+", choices=CASES, default=list(CASES), metavar="NAME")
    parser.add_argument("--budget", type=seconds, default=0.05, metavar="SECONDS")
    parser.add_argument("--warm-only", action="store_true", help="compile everything, and time nothing")
    parser.add_argument("--json", type=output_file, metavar="FILE")
    args = parser.parse_args()

    device = choose_device("cuda")
    # In deterministic mode torch fills each new tensor with NaN, which is no part of either kernel.
    torch.utils.deterministic.fill_uninitialized_memory = False
    trials = {name: partial(prepare, name, device) for name in args.workloads}
    if args.warm_only:
        sys.exit(not runner.warm(trials, ["forward", "forward+backward"]))
    results = Results.of_script(device)
    runner.run(
        trials, ["forward", "forward+backward"], results, budget_s=args.budget, rounds=5, path=args.json
    )
    print(results)


if __name__ == "__main__":
    main()
