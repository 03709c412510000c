"""One call on one provider, against float64."""

import torch

from attention_dispatch import attention_dispatch, explain, record
from tests import reference

EPS = torch.finfo(torch.bfloat16).eps


def inputs(q_len=24, k_len=None, *, batch=2, heads=2, kv_heads=None, dim=16, grad=False, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    keys = batch, kv_heads or heads, k_len or q_len, dim
    shapes = (batch, heads, q_len, dim), keys, keys
    return [
        torch.randn(x, generator=generator).to(device, torch.bfloat16).requires_grad_(grad) for x in shapes
    ]


def reason(provider, qkv, *arguments, **named):
    """Why the provider declines the call, or None."""
    return explain(*qkv, *arguments, provider=provider, **named).declined.get(provider)


def check(provider, qkv, mask=None, *, keep=None, bias=None, bound=EPS, attend=None, **arguments):
    """`keep` and `bias` say to the reference what `mask` says to the provider. `attend` makes the call."""
    copies = [x.detach().clone() for x in qkv]
    if attend is None:
        with record() as calls:
            result = attention_dispatch(*qkv, mask, enable_gqa=True, provider=provider, **arguments)
        assert [call.provider for call in calls] == [provider], calls
    else:
        result = attend(*qkv)
    assert all(map(torch.equal, qkv, copies))

    wide = [
        x.double().requires_grad_(original.requires_grad) for x, original in zip(copies, qkv, strict=True)
    ]
    meaning = {name: arguments.get(name) for name in ("scale", "softcap", "sinks")}
    out, lse = reference.attention(*wide, keep=keep, bias=bias, causal=arguments.get("is_causal"), **meaning)
    actual, expected = [result], [out]
    if arguments.get("return_lse"):
        empty = lse.isneginf()
        assert torch.equal(result[1].isneginf(), empty)
        actual, expected = [result[0], result[1].masked_fill(empty, 0)], [out, lse.masked_fill(empty, 0)]
    for got, right in zip(actual, expected, strict=True):
        assert got.shape == right.shape and reference.relative_error(got, right) < bound
    if qkv[0].requires_grad:
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, generator=generator).to(x) for x in actual]
        got = torch.autograd.grad(actual, qkv, upstream)
        right = torch.autograd.grad(expected, wide, [x.double() for x in upstream])
        # Together: a query that sees one key has a gradient of exactly zero.
        assert (
            reference.relative_error(*(torch.cat([x.flatten() for x in y]) for y in (got, right))) < 2 * bound
        )
