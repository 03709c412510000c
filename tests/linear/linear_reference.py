"""Linear attention token by token in float64, written without the package, and inputs for each variant."""

import itertools

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

from tests.reference import relative_error

# The number of dimensions of log_decay, and the other arguments.
VARIANTS = {
    "plain": (None, ()),
    "retention": (1, ()),
    "simple_gla": (3, ()),
    "gla": (4, ()),
    "delta": (None, ("beta",)),
    "head_gated_delta": (1, ("beta",)),
    "gated_delta": (3, ("beta",)),
    "channel_gated_delta": (4, ("beta",)),
    "low_rank": (None, ("low_rank",)),
    "gated_low_rank": (3, ("low_rank",)),
    "rwkv7": (4, ("low_rank",)),
    "rwkv6": (4, ("bonus",)),
    "retention_bonus": (1, ("bonus",)),
    "everything": (4, ("beta", "low_rank", "bonus")),
}
COMBINATIONS = [
    (decay_dims, extras)
    for decay_dims in (None, 1, 3, 4)
    for count in range(4)
    for extras in itertools.combinations(("beta", "low_rank", "bonus"), count)
]


def recurrence(
    query,
    key,
    value,
    log_decay=None,
    beta=None,
    low_rank=None,
    bonus=None,
    scale=None,
    initial_state=None,
    cu_seqlens=None,
):
    """Returns (out, state). Differentiable."""
    query, key, value = query.double(), key.double(), value.double()
    batch, heads, length, key_dim = key.shape
    decay = torch.ones_like(key)
    if log_decay is not None:
        view = {1: (1, heads, 1, 1), 3: (*log_decay.shape, 1), 4: log_decay.shape}[log_decay.dim()]
        decay = decay * log_decay.double().exp().reshape(view)
    strength = torch.ones_like(key[..., 0]) if beta is None else beta.double()
    factors = [x.double() for x in low_rank or (key, key)]
    tokens = list(zip(*(x.unbind(2) for x in (query, key, value, decay, strength, *factors)), strict=True))
    outputs, states = [], []
    offsets = [0, length] if cu_seqlens is None else cu_seqlens.tolist()
    for document, (start, end) in enumerate(itertools.pairwise(offsets)):
        state = key.new_zeros(batch, heads, key_dim, value.shape[-1])
        if initial_state is not None:
            state = state + (initial_state if cu_seqlens is None else initial_state[document])
        for q, k, v, d, s, a, b in tokens[start:end]:
            old = state
            state = old * d[..., None]
            if low_rank is not None:
                state = state + outer(b, read(a, old))
            state = state + outer(k, v if beta is None else s[..., None] * (v - read(k, state)))
            outputs.append(read(q, state if bonus is None else old + outer(bonus.double() * k, v)))
        states.append(state)
    return torch.stack(outputs, 2) * (key_dim**-0.5 if scale is None else scale), torch.cat(states)


def read(vector, state):
    return (vector[..., None] * state).sum(-2)


def outer(left, right):
    return left[..., None] * right[..., None, :]


def paired(inputs):
    """Inputs are kept flat, with `low_rank` as `a` and `b`. This gives the arguments of a call."""
    arguments = {name: x for name, x in inputs.items() if name not in ("a", "b")}
    return arguments | ({"low_rank": (inputs["a"], inputs["b"])} if "a" in inputs else {})


def make_inputs(variant, shape, value_dim, dtype=torch.float32, device="cpu", sequences=None, rate=0.05):
    """Inputs for a variant or a combination. Log decays lie between 0 and `-2 * rate`."""
    torch.manual_seed(0)
    batch, heads, _, key_dim = shape
    decay_dims, extras = VARIANTS.get(variant, variant)
    inputs = {
        "query": torch.randn(shape).to(dtype),
        "key": F.normalize(torch.randn(shape), dim=-1).to(dtype),  # Longer keys make the delta rule diverge.
        "value": torch.randn(*shape[:3], value_dim).to(dtype),
        "initial_state": torch.randn(sequences or batch, heads, key_dim, value_dim),
    }
    if decay_dims:
        inputs["log_decay"] = -2 * rate * torch.rand((heads,) if decay_dims == 1 else shape[:decay_dims])
    if "beta" in extras:
        inputs["beta"] = torch.rand(shape[:3]).to(dtype)
    if "low_rank" in extras:  # As in RWKV-7: it erases along one direction, at a rate for each channel.
        direction = F.normalize(torch.randn(shape), dim=-1)
        inputs["a"], inputs["b"] = -direction.to(dtype), (direction * torch.rand(shape)).to(dtype)
    if "bonus" in extras:
        inputs["bonus"] = torch.randn(heads, key_dim)
    return {name: x.to(device) for name, x in inputs.items()}


def tokens_between(inputs, start, end):
    per_token = ("query", "key", "value", "log_decay", "beta", "low_rank")

    def cut(x):
        return x[:, :, start:end] if x.dim() > 1 else x

    return inputs | {name: tree_map(cut, x) for name, x in inputs.items() if name in per_token}


def errors(attend, inputs, grad=True, frozen=(), **keywords):
    """The relative error of `attend`'s output, state and gradients, by name."""

    def evaluate(function, tensors):
        leaves = {name: x.detach().requires_grad_(grad and name not in frozen) for name, x in tensors.items()}
        results = dict(zip(("out", "state"), function(**paired(leaves), **keywords), strict=True))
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
