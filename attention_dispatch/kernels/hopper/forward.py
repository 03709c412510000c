"""The exact forward on Hopper."""

import torch

from attention_dispatch.kernels.hopper.forward_kernel import Config, run
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.problem import Problem

CONFIGS = {
    64: Config(64, 3, 4, 4, overlap=True, ordered=True, min_saving=10),
    128: Config(128, 2, 3, 2, overlap=True, ordered=True, min_saving=7, query_in_registers=True),
    256: Config(256, 2, 1, 1, overlap=False, ordered=False, min_saving=5),
}


def serves(problem: Problem) -> bool:
    # Row maxima are taken before scaling, which needs a scale that float32 holds as positive.
    return problem.query.itemsize == 2 and problem.scale > 1e-20 and problem.dropout_p == 0


def forward(problem: Problem, want_lse: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    return run(problem, want_lse, CONFIGS[padded_width(problem)], problem.key, problem.value)
