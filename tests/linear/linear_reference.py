"""Linear attention token by token in float64, written without the package, and inputs for each variant."""

import itertools

import torch
import torch.nn.functional as F

from tests.reference import relative_error

# The number of dimensions of log_decay, and whether there is a beta.
VARIANTS = {
    "plain": (None, False),
    "retention": (1, False),
    "simple_gla": (3, False),
    "gla": (4, False),
    "delta": (None, True),
    "head_gated_delta": (1, True),
    "gated_delta": (3, True),
    "channel_gated_delta": (4, True),
}


def recurrence(query, key, value, log_decay=None, beta=None, scale=None, initial_state=None, cu_seqlens=None):
    """Returns (out, state). Differentiable."""
    query, key, value = query.double(), key.double(), value.double()
    batch, heads, length, key_dim = key.shape
    decay = torch.ones_like(key)
    if log_decay is not None:
        view = {1: (1, heads, 1, 1), 3: (*log_decay.shape, 1), 4: log_decay.shape}[log_decay.dim()]
        decay = decay * log_decay.double().exp().reshape(view)
    strength = torch.ones_like(key[..., 0]) if beta is None else beta.double()
    tokens = list(zip(*(x.unbind(2) for x in (query, key, value, decay, strength)), strict=True))
    outputs, states = [], []
    offsets = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    for document, (start, end) in enumerate(itertools.pairwise(offsets)):
        state = key.new_zeros(batch, heads, key_dim, value.shape[-1])
        if initial_state is not None:
            state = state + (initial_state if cu_seqlens is None else initial_state[document])
        for q, k, v, d, b in tokens[start:end]:
            state = state * d[..., None]
            if beta is not None:
                v = b[..., None] * (v - (k[..., None] * state).sum(-2))
            state = state + k[..., None] * v[..., None, :]
            outputs.append((q[..., None] * state).sum(-2))
        states.append(state)
    return torch.stack(outputs, 2) * (key_dim**-0.5 if scale is None else scale), torch.cat(states)


def make_inputs(variant, shape, value_dim, dtype=torch.float32, device="cpu", sequences=None, rate=0.05):
    """Keyword arguments for `linear_attention`. Log decays lie between 0 and `-2 * rate`."""
    torch.manual_seed(0)
    batch, heads, _, key_dim = shape
    decay_dims, has_beta = VARIANTS[variant]
    inputs = {
        "query": torch.randn(shape).to(dtype),
        "key": F.normalize(torch.randn(shape), dim=-1).to(dtype),  # Longer keys make the delta rule diverge.
        "value": torch.randn(*shape[:3], value_dim).to(dtype),
        "initial_state": torch.randn(sequences or batch, heads, key_dim, value_dim),
    }
    if decay_dims:
        inputs["log_decay"] = -2 * rate * torch.rand((heads,) if decay_dims == 1 else shape[:decay_dims])
    if has_beta:
        inputs["beta"] = torch.rand(shape[:3]).to(dtype)
    return {name: x.to(device) for name, x in inputs.items()}


def tokens_between(inputs, start, end):
    per_token = ("query", "key", "value", "log_decay", "beta")
    return {
        name: x[:, :, start:end] if name in per_token and x.dim() > 1 else x for name, x in inputs.items()
    }


def errors(attend, inputs, grad=True, frozen=(), **keywords):
    """The relative error of `attend`'s output, state and gradients, by name."""

    def evaluate(function, tensors):
        leaves = {name: x.detach().requires_grad_(grad and name not in frozen) for name, x in tensors.items()}
        results = dict(zip(("out", "state"), function(**leaves, **keywords), strict=True))
        if grad:
            generator = torch.Generator().manual_seed(1)
            weights = [torch.randn(x.shape, generator=generator).bfloat16() for x in results.values()]
            sum((x * w.to(x)).sum() for x, w in zip(results.values(), weights, strict=True)).backward()
            results |= {f"grad {name}": x.grad for name, x in leaves.items() if name not in frozen}
        return results

    actual = evaluate(attend, inputs)
    expected = evaluate(recurrence, {name: x.double().cpu() for name, x in inputs.items()})
    assert {name: x.shape for name, x in actual.items()} == {name: x.shape for name, x in expected.items()}
    return {name: relative_error(x.cpu(), expected[name]) for name, x in actual.items()}
