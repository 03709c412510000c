"""Each model of the example against its own recurrence, token by token in float64."""

import runpy

import pytest
import torch

from attention_dispatch import record
from tests.paths import ROOT
from tests.reference import relative_error

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "linear_models.py"))


def outer(left, right):
    return left[..., :, None] * right[..., None, :]


def apply(matrix, vector):
    return (matrix @ vector[..., None])[..., 0]


def each_token(*tensors):
    return zip(*(x.unbind(2) for x in tensors), strict=True)


def zeros(values, keys):
    """States here are (value dim, key dim), the transpose of the library's, and transitions are matrices."""
    return keys.new_zeros(*keys.shape[:2], values.shape[-1], keys.shape[-1])


def rwkv6(receptance, key, value, log_decay, bonus):
    state = zeros(value, key)
    for r, k, v, w in each_token(receptance, key, value, log_decay.exp()):
        yield apply(state + outer(v, k) @ bonus.diag_embed(), r)
        state = state @ w.diag_embed() + outer(v, k)


def rwkv7(receptance, key, value, log_decay, removal_key, rate):
    state = zeros(value, key)
    for r, k, v, w, kappa, a in each_token(receptance, key, value, log_decay.exp(), removal_key, rate):
        state = state @ (w.diag_embed() - outer(kappa, a * kappa)) + outer(v, k)
        yield apply(state, r)


def comba(query, key, value, log_decay, beta, feedback, correction):
    state = zeros(value, key)
    for q, k, v, alpha, b in each_token(query, key, value, log_decay.exp(), beta):
        error = v - apply(state, feedback[:, None] * k)
        state = alpha[..., None, None] * state + b[..., None, None] * outer(error, k)
        yield apply(state, q - correction[:, None] * k) / key.shape[-1] ** 0.5


def delta_product(query, key, value, log_decay, beta):
    state, identity = zeros(value, key), torch.eye(key.shape[-1])
    for q, alpha, *steps in each_token(query, log_decay.exp(), key, value, beta[..., None, None]):
        state = alpha[..., None, None] * state
        for k, v, b in each_token(*steps):
            state = state @ (identity - b * outer(k, k)) + b * outer(v, k)
        yield apply(state, q) / key.shape[-1] ** 0.5


def hgrn(x, log_forget):
    hidden = 0
    for token, forget in zip(x.unbind(1), log_forget.exp().unbind(1), strict=True):
        hidden = forget * hidden + (1 - forget) * token
        yield hidden


def gated_slot_attention(query, key, value, log_forget):
    slot_keys = slot_values = 0
    for q, k, v, alpha in each_token(query, key, value, log_forget.exp()):
        slot_keys = alpha[..., None] * slot_keys + outer(1 - alpha, k)
        slot_values = alpha[..., None] * slot_values + outer(1 - alpha, v)
        yield apply(slot_values.mT, (apply(slot_keys, q) / key.shape[-1] ** 0.5).softmax(-1))


def mesa(query, key, value, log_decay, beta, ridge):
    """With an exact solve."""
    key_key = value_key = 0
    gates = (x[..., None, None] for x in (log_decay.exp(), beta))
    for q, k, v, gamma, b in each_token(query, key, value, *gates):
        key_key = gamma * key_key + b * outer(k, k)
        value_key = gamma * value_key + b * outer(v, k)
        yield apply(value_key, torch.linalg.solve(key_key + ridge.diag_embed(), q[..., None])[..., 0])


def check(recurrence, shape, provider, device, dtype, tolerance):
    model = EXAMPLE[recurrence.__name__]
    torch.manual_seed(0)
    inputs = EXAMPLE["random_inputs"](shape, "cpu", dtype)[model]
    exact = [x.double().requires_grad_() for x in inputs]
    expected = torch.stack(list(recurrence(*exact)), -2)
    grad_out = torch.randn(expected.shape).to(dtype)

    given = [x.to(device).requires_grad_() for x in inputs]
    with record() as calls:
        out = model(*given)
        actual = [out, *torch.autograd.grad(out, given, grad_out.to(device))]
    assert {call.provider for call in calls} == {provider}
    assert (out.shape, out.dtype) == (expected.shape, dtype)
    wanted = [expected, *torch.autograd.grad(expected, exact, grad_out.double())]
    # In two tokens RWKV-6's decay acts on nothing, and a gradient of zero has no relative error.
    pairs = zip(actual, wanted, strict=True)
    errors = [relative_error(x.cpu(), y) if y.any() else x.norm().item() for x, y in pairs]
    print(recurrence.__name__, *(f"{error:.1e}" for error in errors))
    assert all(error < tolerance for error in errors), errors


every_model = pytest.mark.parametrize(
    "recurrence", [rwkv6, rwkv7, comba, delta_product, hgrn, gated_slot_attention, mesa]
)


@every_model
@pytest.mark.parametrize("shape", [(2, 3, 75, 16), (1, 2, 2, 5)], ids=["chunks", "two_tokens"])
def test_output_and_gradients_on_native(recurrence, shape):
    check(recurrence, shape, "native", "cpu", torch.float32, 1e-4)


@pytest.mark.gpu
@every_model
def test_output_and_gradients_on_fla(recurrence):
    pytest.importorskip("fla.ops")
    check(recurrence, (2, 2, 200, 64), "fla", "cuda", torch.bfloat16, 0.02)


def test_mesa_takes_a_loss_that_ignores_some_tokens():
    """Their systems have a target of zero, where conjugate gradients would divide 0 by 0."""
    torch.manual_seed(0)
    query, *others = EXAMPLE["random_inputs"]((1, 1, 9, 8), "cpu", torch.float32)[EXAMPLE["mesa"]]
    exact = query.double().requires_grad_()
    list(mesa(exact, *(x.double() for x in others)))[4].sum().backward()
    EXAMPLE["mesa"](query.requires_grad_(), *others)[:, :, 4].sum().backward()
    assert relative_error(query.grad, exact.grad) < 1e-4


@pytest.mark.parametrize("recurrence", [comba, delta_product, mesa])
def test_beta_may_be_wider_than_the_keys(recurrence):
    torch.manual_seed(0)
    model = EXAMPLE[recurrence.__name__]
    inputs = list(EXAMPLE["random_inputs"]((1, 2, 9, 8), "cpu", torch.bfloat16)[model])
    inputs[4] = inputs[4].float()
    expected = torch.stack(list(recurrence(*(x.double() for x in inputs))), -2)
    assert relative_error(model(*inputs), expected) < 0.02


def test_it_runs_as_a_script(capsys):
    EXAMPLE["main"]()
    assert len(capsys.readouterr().out.splitlines()) == 7
