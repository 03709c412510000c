"""Forgetting attention as a bias: softmax attention with a learned gate on each token.

A key's weight is multiplied by every forget gate between it and the query. In logarithms that is
`total[i] - total[j]`, where `total` is the gates' running sum. A softmax ignores what a whole row shares, so
`-total[j]` is enough: one number a key, where the whole bias would take length x length.

    python examples/forgetting_attention.py
"""

import torch
import torch.nn.functional as F

from attention_dispatch import attention_dispatch, record


def forgetting_attention(query, key, value, log_forget):
    """`log_forget` is (batch, heads, length), and at most 0."""
    # float32 whatever the model's dtype: the sum grows with the length, and its small steps must survive.
    bias = -log_forget.float().cumsum(-1)[:, :, None, :]
    return attention_dispatch(query, key, value, attn_mask=bias, is_causal=True)


def by_definition(query, key, value, log_forget):
    total = log_forget.double().cumsum(-1)
    scores = (
        query.double() @ key.double().mT * query.shape[-1] ** -0.5 + total[..., None] - total[..., None, :]
    )
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -torch.inf).softmax(-1) @ value.double()


def main():
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    query, key, value = torch.randn(3, 2, 4, 512, 64, device=device, dtype=dtype)
    gate_logits = (3 + torch.randn(2, 4, 512, device=device)).requires_grad_()

    with record() as calls:
        out = forgetting_attention(query, key, value, F.logsigmoid(gate_logits))
    expected = by_definition(query, key, value, F.logsigmoid(gate_logits))
    grad, expected_grad = (torch.autograd.grad(x.square().sum(), gate_logits)[0] for x in (out, expected))
    print(f"provider: {calls[0].provider}")
    print(f"output error: {(out - expected).norm() / expected.norm():.1e}")
    print(f"gate gradient error: {(grad - expected_grad).norm() / expected_grad.norm():.1e}")


if __name__ == "__main__":
    main()
