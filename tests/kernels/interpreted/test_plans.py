"""Our kernels' kept plans, programs and formulas, against none."""

from unittest import mock

import pytest
import torch

from attention_dispatch.kernels.ops import programs
from tests.dispatch.test_plans import CHOICES, walk


@pytest.mark.parametrize("seed", range(2))
def test_planned_equals_unplanned(device, seed):
    # Each dtype and mask form would compile kernels of its own, and the interpreter is slow.
    providers, steps = (["triton"], 25) if device == "cpu" else (["triton", "auto"], 99)
    choices = CHOICES | {
        "provider": providers,
        "grad": ["q", "", "mask"],
        "dtype": [torch.float16],
        "softcap": [None],
    }
    walk(
        seed,
        steps,
        device,
        choices,
        lambda: mock.patch.multiple(programs, _programs={}, _formulas={}, _MOST_FORMULAS=0),
    )
