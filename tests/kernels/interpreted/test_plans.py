"""Our kernels' kept plans, programs and formulas, against none."""

from unittest import mock

import pytest
import torch

from attention_dispatch import attention_dispatch, attention_provider
from attention_dispatch.dispatch import execution, plan
from attention_dispatch.kernels.ops import programs
from tests import reference
from tests.dispatch.test_plans import CHOICES, walk
from tests.reference import relative_error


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


@pytest.mark.parametrize("wide", ["q", "kv", "b", "qkvb"])
@pytest.mark.parametrize("bias_shape", [(1, 2, 24, 24), (24, 24)])
def test_a_kept_plan_casts_as_autocast_does_and_builds_no_request(device, wide, bias_shape):
    def error():
        shapes = dict.fromkeys("qkv", (1, 2, 24, 16)) | {"b": bias_shape}
        rounded = [torch.randn(shape, device=device).half() for shape in shapes.values()]
        given = [
            (x.float() if name in wide else x).requires_grad_()
            for name, x in zip(shapes, rounded, strict=True)
        ]
        exact = [x.detach().double().requires_grad_() for x in given]
        with torch.autocast(device, torch.float16), attention_provider("triton", fallback="error"):
            out = attention_dispatch(*given)
        wanted, gradient = reference.attention(*exact[:3], bias=exact[3])[0], torch.randn_like(out)
        found = out, *torch.autograd.grad(out, given, gradient)
        assert [x.dtype for x in found] == [torch.float16, *(x.dtype for x in given)]
        return max(
            map(relative_error, found, (wanted, *torch.autograd.grad(wanted, exact, gradient.double())))
        )

    torch.manual_seed(0)
    assert error() < 2e-3
    with (
        mock.patch.object(plan, "normalise") as planning,
        mock.patch.object(execution, "normalise") as running,
    ):
        assert error() < 2e-3
    assert not planning.called and not running.called


@pytest.mark.parametrize("shared", [False, True], ids=["distinct", "the key as value"])
def test_a_plan_from_inference_mode_does_not_cost_training_its_gradients(device, shared):
    q, k, v = (torch.randn(1, 2, 24, 16, device=device, requires_grad=True) for _ in range(3))
    with torch.autocast(device, torch.float16), attention_provider("triton", fallback="error"):
        with torch.inference_mode(), torch.enable_grad():
            attention_dispatch(q, k, k if shared else v)
        assert attention_dispatch(q, k, k if shared else v).requires_grad
