"""The exact forward on Hopper."""

import torch

from attention_dispatch.kernels.hopper.forward_kernel import Config, run
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.portable import tiling
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.sizes import fixed

CONFIGS = {
    64: Config(64, 2, 4, 4, min_saving=10, overlap=True, query_in_registers=True),
    128: Config(128, 2, 3, 2, min_saving=7, overlap=True, query_in_registers=True),
    256: Config(256, 2, 1, 1, min_saving=5, overlap=False, stages_in_query=True),
    512: Config(256, 2, 6, 0, min_saving=3, overlap=False, stages_in_query=True, part_width=64),
}
# Three warpgroups hide each other's softmax, and gain a fifth on long rows. Under a mask their taller blocks
# lose up to 25%.
_UNMASKED_64 = CONFIGS[64]._replace(groups=3, overlap=False)
# Heads of 192 with values of 128, as in MLA.
_NARROW_VALUES = Config(
    128, 2, 2, 2, min_saving=7, overlap=True, stages_in_query=True, part_width=64, key_parts=3
)


def decline_any_forward(problem: Problem) -> str | None:
    if problem.query.itemsize != 2 or problem.dropout_p:
        return "it has neither float32 nor dropout"
    return None if problem.scale > 1e-20 else "it takes row maxima before scaling, so needs a positive scale"


def _few_keys(problem: Problem) -> int:
    """Up to this many, the portable kernel's smaller tiles are mostly faster."""
    dim = problem.widest
    return 640 if dim <= 64 else 256 if dim <= 80 else 64 if dim <= 128 else 0 if dim <= 256 else 256


def decline(problem: Problem) -> str | None:
    if problem.has_raw_mask or problem.widest > 512:
        return "it takes masks only as tiles, and heads of up to 512"
    if tiling.decodes(problem) or (problem.tiles is None and problem.key.shape[2] <= _few_keys(problem)):
        return "its tiles are too large for these lengths"
    bias = problem.bias
    # A float mask is in few tiles. It is told from a true bias by being the same for all heads.
    true_bias = bias is not None and min(bias.shape[1:]) > 1 and bias.stride(1) != 0
    if true_bias and problem.softcap is None and padded_width(problem) == 64:
        return "on small heads the portable kernel, which prefetches a bias, is faster"
    return decline_any_forward(problem)


def forward(problem: Problem, want_lse: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
    config = CONFIGS[padded_width(problem)]
    if config.part_width:
        config = config._replace(key_parts=-(-fixed(problem.key.shape[3]) // config.part_width))
    elif tiling.has_narrow_values(problem):
        config = _NARROW_VALUES
    elif config.width == 64 and problem.unmasked:
        config = _UNMASKED_64
    elif problem.bias is not None:  # A tile of the bias needs those registers.
        config = config._replace(query_in_registers=False)
    return run(problem, want_lse, config)
