"""Seven recurrent models, each in a few lines on `linear_attention`.

Each function is its model's token mixer, without the projections, short convolutions and output norm around
it. Tensors are (batch, heads, length, dim), and gates are logarithms, at most 0.

    python examples/linear_models.py
"""

import torch
import torch.nn.functional as F

from attention_dispatch import linear_attention, record


def rwkv6(receptance, key, value, log_decay, bonus):
    """A decay for each channel. A token reads the old state, and its own write weighted by `bonus`."""
    return linear_attention(receptance, key, value, log_decay=log_decay, bonus=bonus, scale=1.0)


def rwkv7(receptance, key, value, log_decay, removal_key, rate):
    """Beside the decay, it removes what `removal_key` (of length 1) reads, at a `rate` for each channel."""
    low_rank = (-removal_key, removal_key * rate)
    return linear_attention(receptance, key, value, log_decay=log_decay, low_rank=low_rank, scale=1.0)


def comba(query, key, value, log_decay, beta, feedback, correction):
    """A delta rule that reads the state before its decay. `feedback` and `correction` are (heads,)."""
    query = (query - correction[:, None, None] * key).to(key.dtype)
    written_key = (beta[..., None] * key).to(key.dtype)
    low_rank = (-feedback[:, None, None] * key, written_key)
    return linear_attention(query, written_key, value, log_decay=log_decay, low_rank=low_rank)


def delta_product(query, key, value, log_decay, beta):
    """Several delta steps a token. `key`, `value` and `beta` have an axis of steps after the length."""
    steps = key.shape[3]
    # A token decays the state before its first step, and reads after its last.
    log_decay = F.pad(log_decay[..., None], (0, steps - 1))
    query = F.pad(query[:, :, :, None], (0, 0, steps - 1, 0))
    query, key, value, log_decay, beta = (x.flatten(2, 3) for x in (query, key, value, log_decay, beta))
    return linear_attention(query, key, value, log_decay=log_decay, beta=beta)[:, :, steps - 1 :: steps]


def hgrn(x, log_forget):
    """`h = forget * h + (1 - forget) * x` on (batch, length, channels): each channel is a head of size 1."""
    write = (-log_forget.expm1() * x).to(x.dtype).mT[..., None]
    ones = torch.ones_like(write)
    return linear_attention(ones, ones, write, log_decay=log_forget.mT)[..., 0].mT


def gated_slot_attention(query, key, value, log_forget):
    """Softmax attention over a few slots, each a running average of the keys and of the values.

    `log_forget` is (batch, heads, length, slots).
    """
    heads, slots = key.shape[1], log_forget.shape[3]
    write = -log_forget.expm1().to(key.dtype)
    # The slots' keys decay along the state's value axis, so each slot is scored as a head of its own.
    query, key = (x.repeat_interleave(slots, 1) for x in (query, key))
    slot_write, slot_forget = (x.mT.flatten(1, 2) for x in (write, log_forget))
    scores = linear_attention(query, key, slot_write[..., None], log_decay=slot_forget)
    weights = scores[..., 0].unflatten(1, (heads, slots)).mT.softmax(-1)
    return linear_attention(weights, write, value, log_decay=log_forget, scale=1.0)


def mesa(query, key, value, log_decay, beta, ridge, steps=30):
    """Each token's answer from a ridge regression of the values so far on their keys.

    That is `solve(K + diag(ridge), q) @ V`, where the states `K` and `V` sum `beta * outer(k, k)` and
    `beta * outer(k, v)`. `ridge` is (heads, key dim), and above 0.
    """
    written_key = (beta[..., None] * key).to(key.dtype)

    def read(x, values):
        return linear_attention(x.to(key.dtype), written_key, values, log_decay=log_decay, scale=1.0)

    def multiply(x):
        return read(x, key) + ridge[:, None] * x

    solution = conjugate_gradients(multiply, query, steps)
    residual = query - multiply(solution)
    if residual.requires_grad:  # The matrix is symmetric, so the solution's backward is one more solve.
        residual.register_hook(lambda grad: conjugate_gradients(multiply, grad, steps))
    return read(solution + (residual - residual.detach()), value)


@torch.no_grad()
def conjugate_gradients(multiply, target, steps):
    """The x with `multiply(x) = target`, for every token at once."""
    target = target.to(torch.promote_types(target.dtype, torch.float32))
    size = target.norm(dim=-1, keepdim=True).clamp_min(1e-30)  # At length 1, the floors below fit any target.
    x, residual, direction = torch.zeros_like(target), target / size, target / size
    error = residual.square().sum(-1, keepdim=True)
    for _ in range(steps):
        product = multiply(direction)
        step = error / (direction * product).sum(-1, keepdim=True).clamp_min(1e-30) * (error > 1e-14)
        x, residual = x + step * direction, residual - step * product
        error, last_error = residual.square().sum(-1, keepdim=True), error
        direction = residual + error / last_error.clamp_min(1e-30) * direction * (error > 1e-14)
    return x * size


def random_inputs(shape, device, dtype):
    """Arguments for each model. Gates and parameters are in float32, as in mixed-precision training."""
    batch, heads, length, dim = shape

    def normal(*sizes):
        return torch.randn(sizes, device=device).to(dtype)

    def unit(*sizes):
        return F.normalize(torch.randn(sizes, device=device), dim=-1).to(dtype)

    def gate(*sizes):
        return F.logsigmoid(2 + torch.randn(sizes, device=device))

    def parameter(*sizes):
        return torch.rand(sizes, device=device)

    tokens, steps, slots = (batch, heads, length), 2, 8
    q, k, v, beta = normal(*shape), unit(*shape), normal(*shape), normal(*tokens).sigmoid()
    step_beta = 2 * normal(*tokens, steps).sigmoid()  # Up to 2, so that a step can reflect the state.
    return {
        rwkv6: (q, k, v, gate(*shape), parameter(heads, dim)),
        rwkv7: (q, k, v, gate(*shape), unit(*shape), normal(*shape).sigmoid()),
        comba: (q, k, v, gate(*tokens), beta, parameter(heads), parameter(heads)),
        delta_product: (q, unit(*tokens, steps, dim), normal(*tokens, steps, dim), gate(*tokens), step_beta),
        hgrn: (normal(batch, length, heads * slots), gate(batch, length, heads * slots)),
        gated_slot_attention: (q, normal(*shape), v, gate(*tokens, slots)),
        mesa: (q, k, v, gate(*tokens), beta, 0.25 + parameter(heads, dim)),
    }


def main():
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    for model, inputs in random_inputs((2, 2, 200, 64), device, dtype).items():
        with record() as calls:
            out = model(*inputs)
        print(f"{model.__name__}: {tuple(out.shape)} from {len(calls)} call(s) on {calls[0].provider}")


if __name__ == "__main__":
    main()
