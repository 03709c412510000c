"""Running a model with and without the dispatcher, and comparing the two."""

from contextlib import contextmanager

import torch

from attention_dispatch import attention_provider, install, record, uninstall

TRAINABLE = ["auto", "native", "native_flash", "native_math"]
EXACT = [*TRAINABLE, "flex"]  # torch's flex has no backward on the CPU, so only its outputs are compared.
# float32 rounding, grown over a dozen layers. A lost mask, scale or bias costs more than 1e-2.
TOLERANCE = 1e-4


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def with_gradients(model, output):
    """The output, and the gradients of a fixed random mix of it, joined into one vector."""
    if not torch.is_grad_enabled():
        return (output,)
    mix = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output, trained, mix, materialize_grads=True)
    return output.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_close(actual, expected):
    expected = expected if torch.is_grad_enabled() else expected[:1]
    errors = [error(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(value < TOLERANCE for value in errors), errors


@contextmanager
def dispatching(provider, model=None, implementation=None, *, fallback="error"):
    """Installs, chooses and records. A transformers model is switched to `implementation` meanwhile."""
    install()
    before = implementation and model.config._attn_implementation
    try:
        if implementation:
            _switch(model, implementation)
        gradients = torch.set_grad_enabled(provider in TRAINABLE)
        with gradients, attention_provider(provider, fallback=fallback), record() as calls:
            yield calls
    finally:
        if implementation:
            _switch(model, before)
        uninstall()


def _switch(model, implementation):
    for module in model.modules():  # T5's two stacks each hold a copy of the config.
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation(implementation)


def assert_served(calls, provider, count):
    """Each of the model's `count` attention calls was dispatched, and ran on `provider`."""
    assert len(calls) == count
    assert {call.provider for call in calls} <= set(EXACT if provider == "auto" else [provider])
