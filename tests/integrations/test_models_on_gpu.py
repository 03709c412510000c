"""transformers and diffusers models on our kernels."""

import copy

import pytest
import torch

from attention_dispatch import apply_provider, attention_provider, record
from tests.integrations import tiny
from tests.integrations.comparing import dispatching, error, with_gradients
from tests.provider_checks import never_waiting

pytestmark = pytest.mark.gpu
OURS = "attention_dispatch"


def on_gpu(inputs):
    return {name: value.cuda() if torch.is_tensor(value) else value for name, value in inputs.items()}


def run(model, form):
    inputs, real = tiny.tokens(form)
    return with_gradients(model, model(**on_gpu(inputs)).logits[real].float())


@pytest.mark.parametrize(
    ("kind", "route", "form"),
    [
        ("llama", "sdpa", "packed"),
        ("llama", OURS, "packed"),
        ("mistral", OURS, "right"),
        ("gemma2", OURS, "left"),
        ("gpt_oss", OURS, "left"),
    ],
)
def test_triton_is_as_accurate_as_eager_attention(kind, route, form):
    half = tiny.decoder(kind, head_dim=64, initializer_range=0.05).cuda().half()
    half.set_experts_implementation("eager")
    expected, eager = run(copy.deepcopy(half).float(), form), run(half, form)
    with dispatching("triton", half, route) as calls, torch.enable_grad():
        actual = run(half, form)
    assert [call.provider for call in calls] == ["triton"] * tiny.LAYERS
    for ours, theirs, exact in zip(actual, eager, expected, strict=True):
        assert error(ours, exact) < 2 * error(theirs, exact)


@pytest.mark.parametrize("form", ["left", "plain"])
def test_a_padded_forward_pass_never_waits_for_the_gpu(installed, form):
    model = tiny.decoder("mistral", OURS, head_dim=64).cuda().half()
    inputs = dict(on_gpu(tiny.tokens(form)[0]), use_cache=False)  # A new sliding cache waits by itself.
    with torch.no_grad(), attention_provider("triton", fallback="error"):
        model(**inputs)  # Compiles the kernels.
        with never_waiting(), record() as calls:
            model(**inputs)
    assert [call.provider for call in calls] == ["triton"] * tiny.LAYERS


@pytest.mark.parametrize("cache", ["dynamic", "static"])  # With a static cache, `generate` compiles its step.
def test_generate_gives_eager_attentions_tokens(cache):
    model = tiny.decoder("gemma2", head_dim=64).cuda()
    inputs = dict(on_gpu(tiny.tokens("left")[0]), max_new_tokens=6)
    expected = model.generate(**inputs, cache_implementation="dynamic")
    with dispatching("auto", model, OURS) as calls:
        assert torch.equal(model.generate(**inputs, cache_implementation=cache), expected)
    assert len(calls) >= tiny.LAYERS


@pytest.mark.hopper
@pytest.mark.parametrize("kind", ["flux", "wan"])
@torch.no_grad()
def test_a_denoiser_runs_on_fp8(installed, kind):
    model, inputs, count = tiny.DENOISERS[kind]()
    model, inputs = model.cuda(), on_gpu(inputs)
    expected = model(**inputs).sample
    apply_provider(model, "fp8", min_seq=0, fallback="error")
    with torch.autocast("cuda", torch.float16), record() as calls:
        assert error(model(**inputs).sample, expected) < 0.05
    assert [call.provider for call in calls] == ["fp8"] * count
