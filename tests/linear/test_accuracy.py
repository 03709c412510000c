"""Each variant on each provider, against the float64 recurrence."""

import math
from typing import NamedTuple

import pytest
import torch

from attention_dispatch import linear_attention, record
from tests.linear.linear_reference import VARIANTS, errors, make_inputs, tokens_between

pytestmark = pytest.mark.slow


GATED = [name for name, (decay_dims, _) in VARIANTS.items() if decay_dims]
every_variant = pytest.mark.parametrize("variant", VARIANTS)


class Target(NamedTuple):
    provider: str
    device: str
    dtype: torch.dtype
    tolerance: float
    dim: int

    def inputs(self, variant, length, batch=2, **keywords):
        shape = (batch, 2, length, self.dim)
        return make_inputs(variant, shape, self.dim, self.dtype, self.device, **keywords)

    def attend(self, **arguments):
        with record() as calls:
            result = linear_attention(**arguments, return_state=True, provider=self.provider)
        assert [call.provider for call in calls] == [self.provider]
        assert [x.dtype for x in result] == [self.dtype, torch.float32]
        return result

    def check(self, inputs, attend=None, **keywords):
        before = {name: x.clone() for name, x in inputs.items()}
        measured = errors(attend or self.attend, inputs, **keywords)
        print({name: f"{error:.1e}" for name, error in measured.items()})
        assert {name: error for name, error in measured.items() if not error < self.tolerance} == {}
        assert all(torch.equal(x, before[name]) for name, x in inputs.items())


@pytest.fixture(
    params=[
        pytest.param(Target("native", "cpu", torch.float32, 1e-4, 16), id="native_cpu"),
        pytest.param(
            Target("native", "cuda", torch.float32, 1e-4, 64), id="native_cuda", marks=pytest.mark.gpu
        ),
        pytest.param(Target("fla", "cuda", torch.bfloat16, 0.02, 64), id="fla_cuda", marks=pytest.mark.gpu),
    ]
)
def target(request):
    if request.param.provider == "fla":
        pytest.importorskip("fla.ops")
    return request.param


@every_variant
@pytest.mark.parametrize("length", [1000, 63, 1])
def test_output_state_and_gradients(target, variant, length):
    target.check(target.inputs(variant, length))


@every_variant
def test_two_parts_equal_the_whole(target, variant):
    def in_two_parts(**inputs):
        first, state = target.attend(**tokens_between(inputs, 0, 77))
        second, state = target.attend(**tokens_between(inputs, 77, None) | {"initial_state": state})
        return torch.cat([first, second], 2), state

    target.check(target.inputs(variant, 200), in_two_parts)


@every_variant
@pytest.mark.parametrize("length", [1000, 63, 1])
def test_inference_with_a_negative_scale(target, variant, length):
    target.check(target.inputs(variant, length), grad=False, scale=-0.3)


def test_retention_with_a_fixed_decay(target):
    target.check(target.inputs("retention", 1000), frozen=["log_decay"])


@pytest.mark.parametrize("variant", GATED)
@pytest.mark.parametrize("decay", ["strong", "resets"])
def test_strong_decay_is_stable(target, variant, decay):
    inputs = target.inputs(variant, 200, rate=3 if decay == "strong" else 0.05)
    if decay == "resets":  # Weak decay after huge, which differences of running sums would lose.
        flat = inputs["log_decay"].view(-1)
        flat[::53], flat[7::41] = -math.inf, -1e6
    # 16-bit kernels get this gradient as a difference of far larger terms.
    frozen = ["log_decay"] if decay == "strong" and target.dtype != torch.float32 else []
    target.check(inputs, frozen=frozen)


@pytest.mark.parametrize("variant", ["gated_low_rank", "rwkv7", "everything"])
@pytest.mark.parametrize("shift", [-1.3, -6])
def test_auto_trains_a_strong_decay_under_low_rank(target, variant, shift):
    inputs = target.inputs(variant, 200)
    inputs["log_decay"] += shift
    with record() as calls:
        target.check(inputs, lambda **arguments: linear_attention(**arguments, return_state=True))
    assert [call.provider for call in calls] == [target.provider if shift > -2 else "native"]


@every_variant
def test_small_odd_heads_of_two_sizes(target, variant):
    target.check(make_inputs(variant, (2, 2, 70, 23), 51, target.dtype, target.device))


@every_variant
@pytest.mark.parametrize(
    ("offsets", "grad"), [([0, 1, 64, 64, 70, 200, 200], True), ([0, 1, 2, 2, 5], False)]
)
def test_packed_documents_have_their_own_states(target, variant, offsets, grad):
    inputs = target.inputs(variant, offsets[-1], batch=1, sequences=len(offsets) - 1)
    target.check(inputs, grad=grad, cu_seqlens=torch.tensor(offsets, dtype=torch.int32, device=target.device))


@every_variant
def test_no_initial_state_and_strided_inputs(target, variant):
    inputs = target.inputs(variant, 70)
    del inputs["initial_state"]
    inputs["query"] = inputs["query"].transpose(1, 2).contiguous().transpose(1, 2)
    inputs["value"] = inputs["value"].repeat_interleave(2, -1)[..., ::2]
    target.check(inputs)
