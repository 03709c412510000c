"""The real kernels under ranks that share one GPU. NCCL refuses that, so the ranks talk over gloo."""

import pytest
import torch

from tests.parallel.cases import errors_of
from tests.parallel.worlds import world

SETUPS = [(2, "ring"), (2, "ulysses"), (4, "ring"), (4, "ulysses"), (4, "hybrid")]
CASES = [("contiguous", "plain"), ("zigzag", "causal"), ("contiguous", "key_mask"), ("zigzag", "documents")]
ROUNDING = torch.finfo(torch.bfloat16).eps
EIGHT_BITS = 0.08  # The bound on fp8's gradients in one process.


@pytest.mark.parametrize(
    "provider, cases, tolerance",
    [
        pytest.param("native_flash", CASES[:2], ROUNDING, marks=pytest.mark.gpu, id="native_flash"),
        pytest.param("native_cudnn", CASES[:2], ROUNDING, marks=pytest.mark.gpu, id="native_cudnn"),
        pytest.param("triton", CASES, ROUNDING, marks=pytest.mark.gpu, id="triton"),
        pytest.param("fp8", CASES, EIGHT_BITS, marks=pytest.mark.hopper, id="fp8"),
    ],
)
@pytest.mark.parametrize("size, strategy", SETUPS)
def test_outputs_and_gradients(size, strategy, provider, cases, tolerance):
    call = {"length": 1501, "heads": 6, "kv_heads": 2, "dims": (128, 128), "dtype": torch.bfloat16}
    call |= {"provider": provider, "options": {"min_seq": 0} if provider == "fp8" else None, "device": "cuda"}
    for layout, mask in cases:
        case = {"strategy": strategy, "layout": layout, "mask": mask, "lse": mask == "key_mask"}
        for errors, ran in world(size, "cuda").run(errors_of, **case, **call):
            assert set(ran) == {provider}, (mask, ran)
            assert all(error < tolerance for error in errors.values()), (mask, errors)
        print(provider, size, strategy, mask, {name: f"{error:.1e}" for name, error in errors.items()})
