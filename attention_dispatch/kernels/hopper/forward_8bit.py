"""The 8-bit forward on Hopper."""

import torch

from attention_dispatch.kernels.fp8 import repair
from attention_dispatch.kernels.fp8.quantise import Quantised, quantise
from attention_dispatch.kernels.hopper import forward as exact
from attention_dispatch.kernels.hopper.forward_kernel import Config, run
from attention_dispatch.kernels.layout import padded_width
from attention_dispatch.kernels.problem import Problem

CONFIGS = {
    64: Config(64, 3, 4, 4, min_saving=16, overlap=False, query_in_registers=True),
    128: Config(128, 2, 4, 4, min_saving=14, overlap=True),
}
# A third warpgroup gains 3% on very long rows, and loses up to 13% on short or masked ones.
_LONG_128 = Config(128, 3, 3, 3, min_saving=14, overlap=False)
_LONG_KEYS = 24576


def decline(problem: Problem) -> str | None:
    if padded_width(problem) not in CONFIGS:
        return "the head size is too large"
    return exact.decline_any_forward(problem)


def attend(
    problem: Problem,
    want_lse: bool,
    quantised: Quantised,
    tau: float | None = None,
    repairs: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    config = CONFIGS[padded_width(problem)]
    if repairs is not None or problem.bias is not None:  # These need the registers that overlapping takes.
        config = config._replace(overlap=False)
    elif quantised.tile_means is not None or problem.stand_ins:  # Taller blocks would skip fewer tiles.
        config = config._replace(groups=2, overlap=True)
    elif config.width == 128 and problem.unmasked and problem.key.shape[2] >= _LONG_KEYS:
        config = _LONG_128
    return run(problem, want_lse, config, quantised, tau, repairs)


def _round_and_attend(
    problem: Problem, want_lse: bool, qk: str, tau: float, repairs: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    quantised = quantise(problem, qk, interleave=True)
    return attend(problem, want_lse, quantised, None if repairs is None else float(tau), repairs)


def forward(
    problem: Problem, want_lse: bool, qk: str, repair_tau: float
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return repair.forward(_round_and_attend, exact.forward, problem, want_lse, qk, repair_tau)
