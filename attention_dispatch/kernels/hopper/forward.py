"""The exact forward on Hopper."""

import torch

from attention_dispatch.kernels.hopper.forward_kernel import Config, run
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.problem import Problem

CONFIGS = {
    64: Config(64, 2, 4, 4, min_saving=10, overlap=True, query_in_registers=True),
    128: Config(128, 2, 3, 2, min_saving=7, overlap=True, query_in_registers=True),
    256: Config(256, 2, 1, 1, min_saving=5, overlap=False),
}
# A third warpgroup gains 14% on long rows. Under a mask its taller blocks lose up to 25%.
_UNMASKED_64 = CONFIGS[64]._replace(groups=3, query_in_registers=False)


def can_run(problem: Problem) -> bool:
    # Row maxima are taken before scaling, which needs a scale that float32 holds as positive.
    return problem.query.itemsize == 2 and problem.scale > 1e-20 and problem.dropout_p == 0


def serves(problem: Problem) -> bool:
    """On small heads the portable kernel, which prefetches a bias, is faster where every tile has one.

    A float mask has few such tiles. It is told from a true bias by being the same for all heads.
    """
    bias = problem.bias
    true_bias = bias is not None and min(bias.shape[1:]) > 1 and bias.stride(1) != 0
    return can_run(problem) and not (true_bias and problem.softcap is None and padded_width(problem) == 64)


def forward(problem: Problem, want_lse: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    config = CONFIGS[padded_width(problem)]
    if config.width == 64 and problem.unmasked:
        config = _UNMASKED_64
    elif problem.bias is not None:  # A tile of the bias needs those registers.
        config = config._replace(query_in_registers=False)
    return run(problem, want_lse, config)
