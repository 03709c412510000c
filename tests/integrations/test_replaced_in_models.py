"""transformers' and diffusers' own FlashAttention, xformers and Sage paths, on our drop-ins."""

import copy
import subprocess
import sys
from unittest import mock

import pytest
import torch

from attention_dispatch import attention_provider, install, record, uninstall
from tests import reference
from tests.integrations import tiny

FLASH = pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
BACKENDS = ["flash", "flash_varlen", "_flash_varlen_3", "xformers", "sage", "sage_varlen"]


@pytest.fixture
def replaced():
    """Here the libraries were imported first. SDPA is put back, so that only the drop-ins can dispatch."""
    sdpa = torch.nn.functional.scaled_dot_product_attention
    install(replace="all")
    torch.nn.functional.scaled_dot_product_attention = sdpa
    yield
    uninstall()
    tiny.diffusers.models.attention_dispatch._AttentionBackendRegistry.set_active_backend(
        tiny.diffusers.AttentionBackendName.NATIVE
    )


def moved(inputs, device, dtype=None):
    def move(x):
        return x.to(device, dtype if x.is_floating_point() else None) if torch.is_tensor(x) else x

    return {name: move(x) for name, x in inputs.items()}


def assert_like_float64(results, model, plain, inputs, device, calls):
    """`results(model, inputs)` gives tensors. On a GPU, bfloat16 may err twice as much as in `plain`."""
    # transformers' softmax is in float32, where float64's mask makes a padded row NaN.
    with mock.patch("torch.nn.functional.softmax", lambda x, dim, dtype=None: x.softmax(dim)):
        expected = results(copy.deepcopy(plain).double(), moved(inputs, "cpu", torch.float64))
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    inputs = moved(inputs, device, dtype)
    with record() as made:
        actual = results(model.to(device, dtype), inputs)
    assert len(made) == calls
    for ours, usual, exact in zip(actual, results(plain.to(device, dtype), inputs), expected, strict=True):
        limit = 1e-4 if device == "cpu" else 2 * reference.relative_error(usual.cpu(), exact)
        assert reference.relative_error(ours.cpu(), exact) < limit


def with_gradients(out, model):
    loss = (out * torch.linspace(-1, 1, out.shape[-1], device=out.device)).sum()
    grads = torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)
    return out, torch.cat([grad.flatten() for grad in grads if grad is not None])


@FLASH
@DEVICES
@pytest.mark.parametrize(
    ("kind", "form"),
    [("llama", "plain"), ("llama", "right"), ("mistral", "left"), ("mistral", "packed"), ("gemma2", "left")],
)
def test_transformers_matches_eager(replaced, implementation, device, kind, form):
    inputs, real = tiny.tokens(form)
    if form == "packed":  # For FlashAttention, transformers packs only a batch of one row.
        inputs, real = (
            {**inputs, **{name: inputs[name][:1] for name in ("input_ids", "position_ids")}},
            real[:1],
        )

    def results(model, inputs):
        return with_gradients(model(**inputs).logits[real], model)

    models = tiny.decoder(kind, implementation), tiny.decoder(kind)
    assert_like_float64(results, *models, inputs, device, tiny.LAYERS)


@FLASH
@DEVICES
@pytest.mark.parametrize("form", ["plain", "left"])
def test_transformers_generates_as_eager(replaced, implementation, device, form):
    inputs = moved(tiny.tokens(form)[0], device)
    inputs |= dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    with record() as calls:
        actual = tiny.decoder("mistral", implementation).to(device).generate(**inputs)
    expected = tiny.decoder("mistral").to(device).generate(**inputs)
    assert len(calls) == 4 * tiny.LAYERS
    assert reference.relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4


def denoise(model, inputs):
    return with_gradients(model(**inputs).sample, model)


@DEVICES
@pytest.mark.parametrize("backend", BACKENDS)
def test_diffusers_backends_match_its_default(replaced, device, backend):
    (model, inputs, calls), plain = tiny.flux(), tiny.flux()[0]
    plain.set_attention_backend("native")
    model.set_attention_backend(backend)
    assert_like_float64(denoise, model, plain, inputs, device, calls)


@pytest.mark.gpu
def test_diffusers_flash_3_which_it_runs_only_on_a_gpu_and_forward(replaced):
    (model, inputs, calls), plain = tiny.flux(), tiny.flux()[0]
    plain.set_attention_backend("native")
    model.set_attention_backend("_flash_3")
    with torch.no_grad():
        assert_like_float64(
            lambda model, inputs: [model(**inputs).sample], model, plain, inputs, "cuda", calls
        )


@DEVICES
@pytest.mark.parametrize("name", ["unet", "flux"])
def test_diffusers_enables_xformers(replaced, monkeypatch, device, name):
    from xformers.ops import MemoryEfficientAttentionFlashAttentionOp

    (model, inputs, calls), plain = tiny.DENOISERS[name](), tiny.DENOISERS[name]()[0]
    plain.set_attention_backend("native")
    with monkeypatch.context() as patch:
        if device == "cpu":  # It insists on a trial call on a GPU.
            randn = torch.randn
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch, "randn", lambda size, device, dtype: randn(size, dtype=dtype))
        model.enable_xformers_memory_efficient_attention(MemoryEfficientAttentionFlashAttentionOp)
    assert_like_float64(denoise, model, plain, inputs, device, calls)


def test_the_provider_in_force_serves_both(replaced):
    flux, inputs, count = tiny.flux()
    flux.set_attention_backend("sage")
    with attention_provider("native_math"), record() as calls:
        flux(**inputs)
        tiny.decoder("llama", "flash_attention_2")(**tiny.tokens("left")[0])
    assert [call.provider for call in calls] == ["native_math"] * (count + tiny.LAYERS)


def test_uninstall_restores_what_they_know():
    from diffusers.models import attention_dispatch as backends
    from transformers import modeling_flash_attention_utils as flash

    def known():
        switches = {name: value for name, value in vars(backends).items() if name.startswith("_CAN_USE")}
        checks = tiny.diffusers.utils.is_xformers_available, flash.is_flash_attn_2_available
        is_recent = tiny.transformers.utils.is_flash_attn_greater_or_equal("2.8.3")
        return switches, [check() for check in checks], is_recent, backends.flash_attn_func

    before = known()
    install(replace="all")
    during = known()
    uninstall()
    assert known() == before
    assert during[1:3] == ([True, True], True)


INSTALL_FIRST = f"""
import sys
import attention_dispatch

attention_dispatch.install(replace="all")
assert "transformers" not in sys.modules and "diffusers" not in sys.modules
from tests.integrations import tiny
import torch.nn.functional as F

F.scaled_dot_product_attention = None
flux, inputs, count = tiny.flux()
with attention_dispatch.record() as calls:
    for backend in {BACKENDS}:
        flux.set_attention_backend(backend)
        flux(**inputs)
    for version in (2, 3):
        tiny.decoder("mistral", f"flash_attention_{{version}}")(**tiny.tokens("left")[0])
assert len(calls) == {len(BACKENDS)} * count + 2 * tiny.LAYERS
assert tiny.diffusers.utils.is_flash_attn_available()

attention_dispatch.uninstall()
import importlib.util
assert tiny.diffusers.utils.is_xformers_available() == bool(importlib.util.find_spec("xformers"))
"""


@pytest.mark.slow
def test_install_may_come_before_the_libraries(pytestconfig):
    run = subprocess.run(
        [sys.executable, "-c", INSTALL_FIRST], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert "failed to import" not in run.stderr
