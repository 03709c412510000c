"""Runs `triton` and `fp8` forward and backward, beside the float64 reference."""

from contextlib import contextmanager

import torch

from attention_dispatch import attention_dispatch, record
from tests import reference

OPTIONS = {"triton": None, "fp8": {"min_seq": 0}, "fp8_emulated": {"min_seq": 0}}
FP8_ERROR, FP8_GRADIENT_ERROR = 0.05, 0.08


def inputs(batch, heads, q_len, k_len, dim, dtype, device, *, kv_heads=None, value_dim=None, grad=True):
    kv_heads = kv_heads or heads
    shapes = [(heads, q_len, dim), (kv_heads, k_len, dim), (kv_heads, k_len, value_dim or dim)]
    return [torch.randn(batch, *shape, device=device).to(dtype).requires_grad_(grad) for shape in shapes]


def call(provider, *args, options=None, **kwargs):
    """For use under torch.compile too, where nothing is recorded."""
    options = {**(OPTIONS[provider] or {}), **(options or {})}
    return attention_dispatch(*args, provider=provider, attention_kwargs=options, enable_gqa=True, **kwargs)


def run(provider, *args, **kwargs):
    with record() as calls:
        result = call(provider, *args, **kwargs)
    assert [each.provider for each in calls] == [provider]
    return result


def results(out, lse, leaves):
    """Output, log-sum-exp and the gradient of each leaf, for a fixed loss on both."""
    random = torch.Generator(out.device).manual_seed(0)
    grad_out = torch.randn(out.shape, generator=random, device=out.device).bfloat16().to(out.dtype)
    loss = (out * grad_out).sum()
    found = {"out": out}
    if lse is not None:
        found["lse"] = lse.masked_fill(lse == -torch.inf, -1)
        loss = loss + (found["lse"] * torch.randn(lse.shape, generator=random, device=out.device)).sum()
    wanted = {name: leaf for name, leaf in leaves.items() if leaf is not None and leaf.requires_grad}
    grads = torch.autograd.grad(loss, list(wanted.values())) if wanted else []
    return {**found, **{f"d{name}": grad for name, grad in zip(wanted, grads, strict=True)}}


def expected(q, k, v, *, lse=False, keep=None, bias=None, sinks=None, **kwargs):
    leaves = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks}
    leaves = {
        name: x.detach().double().requires_grad_(x.requires_grad)
        for name, x in leaves.items()
        if x is not None
    }
    keep = None if keep is None else keep.to(q.device)
    out, whole = reference.attention(**leaves, keep=keep, **kwargs)
    return results(out, whole if lse else None, leaves)


def errors(actual, wanted):
    assert actual.keys() == wanted.keys()
    # A gradient that is truly zero, as with one key, is measured against an ordinary one.
    return {
        name: ((actual[name] - x).norm() / x.norm().clamp_min(1e-2 * x.numel() ** 0.5)).item()
        for name, x in wanted.items()
    }


def assert_close(provider, actual, wanted):
    exact = max(2 * torch.finfo(actual["out"].dtype).eps, 1e-5)
    found = errors(actual, wanted)
    for name, error in found.items():
        lossy = FP8_GRADIENT_ERROR if name.startswith("d") else FP8_ERROR
        assert error < (exact if provider == "triton" else lossy), found


def check(
    provider, q, k, v, mask=None, *, keep=None, bias=None, sinks=None, causal=False, lse=False, **kwargs
):
    """`mask` goes to the provider; `keep` and `bias` say what it means."""
    result = run(provider, q, k, v, mask, is_causal=causal, sinks=sinks, return_lse=lse, **kwargs)
    leaves = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks}
    actual = results(*(result if lse else (result, None)), leaves)
    kwargs.pop("options", None)
    wanted = expected(q, k, v, lse=lse, keep=keep, bias=bias, sinks=sinks, causal=causal, **kwargs)
    assert_close(provider, actual, wanted)
    return actual


@contextmanager
def never_waiting():
    """Inside, whatever makes the host wait for the GPU raises."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
