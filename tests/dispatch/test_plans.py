"""A kept plan does what a new one would, whatever has changed since it was made."""

import collections
import contextlib
import gc
import logging
import random
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from attention_dispatch import (
    attention_dispatch,
    attention_provider,
    explain,
    linear_attention,
    masks,
    record,
    register_provider,
)
from attention_dispatch.backends import native_math
from attention_dispatch.compat import guards
from attention_dispatch.dispatch import signature
from attention_dispatch.errors import FallbackWarning
from tests import reference
from tests.probes import qkv, run_python
from tests.reference import relative_error


@contextlib.contextmanager
def switched(setter, on, off):
    setter(on)
    try:
        yield
    finally:
        setter(off)


NONE = contextlib.nullcontext
# Each of these decides a call. A walk changes one at a time, so that a plan is always near at hand.
CHOICES = {
    "provider": ["auto", "native", "triton", "fp8", "native_flash", "native_math"],
    "shape": [(2, 4, 24, 16), (4, 2, 24, 16), (2, 4, 16, 24), (2, 4, 1, 16), (8, 24, 16)],
    "kv_heads": [None, 2],
    "value_dim": [None, 20],
    "dtype": [torch.float16, torch.bfloat16, torch.float32],
    "query": ["dense", "transposed", "sliced", "misaligned"],
    "key": ["dense", "transposed", "misaligned", "the query"],
    "value": ["dense", "sliced", "misaligned", "the key"],
    "grad": ["", "q", "k", "v", "mask", "sinks"],
    "mask": [
        None,
        "keys",
        "dense",
        "expanded",
        "misaligned",
        "bias",
        "wide bias",
        "window",
        "other window",
        "documents",
        "padded documents",
    ],
    "is_causal": [False, True],
    "scale": [None, 0.3, -0.3],
    "dropout_p": [0.0, 0.3],
    "softcap": [None, 2.0],
    "sinks": [None, torch.float32, torch.float16],
    "return_lse": [False, True],
    "grad mode": [NONE, torch.no_grad, torch.inference_mode],
    "autocast": [
        NONE,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
    ],
    "determinism": [NONE, lambda: switched(torch.use_deterministic_algorithms, True, False)],
    "precision": [NONE, lambda: switched(torch.set_float32_matmul_precision, "medium", "highest")],
    "switches": [
        NONE,
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ],
    "mode": [NONE, lambda: FlopCounterMode(display=False)],
    "gradient": ["dense", "transposed", "misaligned"],
}


def laid_out(shape, layout, dtype, device):
    x = torch.randn(shape, device=device).to(dtype)
    if layout == "transposed":
        return x.transpose(-2, -3).contiguous().transpose(-2, -3)
    if layout == "misaligned":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(shape)
    return torch.cat([x, x], -1)[..., : shape[-1]] if layout == "sliced" else x


def mask_of(form, q_len, k_len, dtype, device):
    ids, keys = torch.arange(k_len, device=device) // 7, torch.rand(k_len, device=device) < 0.8
    return {
        None: lambda: None,
        "keys": lambda: keys.view(1, 1, -1),
        "dense": lambda: torch.rand(q_len, k_len, device=device) < 0.8,
        "expanded": lambda: keys.expand(q_len, -1),
        "misaligned": lambda: (torch.rand(q_len * k_len + 1, device=device) < 0.8)[1:].view(q_len, k_len),
        "bias": lambda: torch.randn(q_len, k_len, device=device).to(dtype),
        "wide bias": lambda: torch.randn(q_len, k_len, device=device),
        "window": lambda: masks.sliding_window(3),
        "other window": lambda: masks.sliding_window(5),
        "documents": lambda: masks.documents(ids[:q_len], ids),
        "padded documents": lambda: masks.documents(ids[:q_len], ids) & masks.key_padding(keys),
    }[form]()


def outcome(case, seed, device):
    """All that a caller can see of the call and its backward."""
    torch.manual_seed(seed)
    *batch, heads, q_len, dim = case["shape"]
    dtype, key_shape = case["dtype"], (*batch, case["kv_heads"] or heads, 24 if q_len == 1 else q_len)
    q = laid_out(case["shape"], case["query"], dtype, device)
    k = q if case["key"] == "the query" else laid_out((*key_shape, dim), case["key"], dtype, device)
    v = (
        k
        if case["value"] == "the key"
        else laid_out((*k.shape[:-1], case["value_dim"] or dim), case["value"], dtype, device)
    )
    mask = mask_of(case["mask"], q_len, k.shape[-2], dtype, device)
    sinks = case["sinks"] and torch.randn(heads, device=device).to(case["sinks"])
    leaf = dict(q=q, k=k, v=v, mask=mask, sinks=sinks).get(case["grad"])
    if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
        leaf.requires_grad_()
    arguments = {name: case[name] for name in ("is_causal", "scale", "dropout_p", "softcap", "return_lse")}
    options = {"min_seq": 0} if case["provider"] == "fp8" else {}
    with contextlib.ExitStack() as stack:
        for name in ("grad mode", "autocast", "determinism", "precision", "switches", "mode"):
            stack.enter_context(case[name]())
        stack.enter_context(attention_provider(case["provider"], fallback="quiet", **options))
        calls = stack.enter_context(record())
        try:
            found = attention_dispatch(q, k, v, mask, enable_gqa=True, sinks=sinks, **arguments)
        except RuntimeError as error:
            return str(error), []
        tensors = list(found) if case["return_lse"] else [found]
        if tensors[0].requires_grad:
            gradient = laid_out(tensors[0].shape, case["gradient"], tensors[0].dtype, device)
            tensors += torch.autograd.grad(tensors[0], leaf, gradient)
    return (calls, [(x.dtype, x.stride(), x.requires_grad) for x in tensors]), tensors


def walk(seed, steps, device, choices=CHOICES, unplanned=NONE):
    draw = random.Random(seed)
    home = {
        name: values[0] if draw.random() < 0.8 else draw.choice(values) for name, values in choices.items()
    }
    home |= {"provider": choices["provider"][seed % len(choices["provider"])], "mode": NONE}
    changes = [
        {name: value} for name, values in choices.items() for value in values if value is not home[name]
    ]
    for step, change in enumerate([{}, *draw.sample(changes, min(steps, len(changes))), {}]):
        facts, tensors = outcome(home | change, step, device)
        with mock.patch.object(signature, "_plans", collections.OrderedDict()), unplanned():
            fresh_facts, fresh = outcome(home | change, step, device)
        assert facts == fresh_facts, (home, change)
        for x, y in zip(tensors, fresh, strict=True):
            # On Hopper, dQ is summed in no fixed order.
            torch.testing.assert_close(x, y, rtol=0.02 * x.is_cuda, atol=0.002 * x.is_cuda, equal_nan=True)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", [guards.TensorGuards, None], ids=["Dynamo's guards", "ours"])
def test_planned_equals_unplanned(seed, kind):
    with mock.patch.object(guards, "TensorGuards", kind):
        walk(seed, 99, "cpu")


@pytest.fixture
def plans_made():
    with mock.patch.object(signature, "make_plan", wraps=signature.make_plan) as make_plan:
        yield make_plan


@pytest.mark.parametrize("provider", ["auto", "native", "native_flash"])
@pytest.mark.parametrize("form", [None, "keys", "bias", "window", "padded documents"])
def test_a_signature_is_planned_once_recorded_or_not(plans_made, provider, form):
    for block in (NONE, record, NONE):
        with block():
            attention_dispatch(
                *torch.randn(3, 1, 2, 24, 8), mask_of(form, 24, 24, torch.float32, "cpu"), provider=provider
            )
    assert plans_made.call_count == 1


def test_a_plugin_is_asked_and_run_on_every_call():
    plugin = mock.Mock(spec=["decline", "run", "PLANNED"], run=mock.Mock(wraps=native_math.run))
    plugin.decline.side_effect = [None, "not now", None]
    register_provider("moody", plugin)
    with pytest.warns(FallbackWarning, match="not now"):
        for _ in range(3):
            attention_dispatch(*qkv(), provider="moody")
    assert plugin.run.call_count == 2


def test_a_scale_that_is_a_tensor_may_change():
    inputs, scale = qkv(), torch.tensor(0.5)
    for value in (0.5, 0.1):
        found = attention_dispatch(*inputs, scale=scale.fill_(value), provider="native_flash")
        torch.testing.assert_close(found, attention_dispatch(*inputs, scale=value))


def test_a_plan_keeps_no_tensor_or_mask_alive():
    given = [*torch.randn(3, 1, 2, 24, 8).unbind(), masks.documents(torch.arange(24) // 7)]
    attention_dispatch(*given)
    references = [weakref.ref(x) for x in given]
    gc.disable()
    try:
        del given
        assert signature._plans and not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("compiled", [False, True])
def test_each_new_plan_is_logged_once(caplog, compiled):
    def attend(x):
        return attention_dispatch(x, x, x, masks.causal(), provider="triton,auto")

    torch.compiler.reset()
    attend = torch.compile(attend, backend="eager", fullgraph=True) if compiled else attend
    with caplog.at_level(logging.INFO, "attention_dispatch"):
        for length in (9, 9, 12):
            attend(torch.randn(1, 2, length, 8))
    first, second = (each.getMessage() for each in caplog.records if each.name == "attention_dispatch")
    assert first.startswith("native runs (query (1, 2, 9, 8)") and "(1, 2, 12, 8)" in second
    assert "triton declines" in first and ("compiled" in first) == compiled


@pytest.mark.slow
def test_the_variable_sends_the_log_to_stderr():
    code = """
        import sys, torch, attention_dispatch as ad
        sys.stderr = sys.stdout
        ad.attention_dispatch(*torch.ones(3, 1, 2, 4, 8))
    """
    assert run_python(code, ATTN_LOG=" Info ").startswith("attention-dispatch: native runs")
    assert not run_python(code, ATTN_LOG="WARN")
    later = "    import logging; logging.basicConfig(); ad.attention_dispatch(*torch.ones(3, 1, 2, 5, 8))"
    assert run_python(code + later, ATTN_LOG="1").count("native runs") == 2


def test_the_log_tells_of_calls_that_ran_and_of_each_kind(caplog):
    x = torch.randn(1, 3, 11, 8)
    with caplog.at_level(logging.INFO, "attention_dispatch"):
        explain(x[:, :1], x[:, :1], x[:, :1])
        attention_dispatch(x, x, x)
        attention_dispatch(x, x, x, is_causal=True)
        linear_attention(x, x, x)
    assert [each.getMessage().split("cpu")[1].split(")")[0] for each in caplog.records] == [
        "",
        ", causal",
        ", linear",
    ]


@pytest.mark.parametrize("mask", [None, masks.sliding_window(3)])
def test_auto_moves_on_where_the_switches_leave_sdpa_no_kernel(mask):
    qkv = torch.randn(3, 1, 2, 9, 8).unbind()
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION), record() as calls:
        out = attention_dispatch(*qkv, mask)
    assert calls[0].provider == "native_math"
    keep = None if mask is None else mask.to_dense(9, 9)
    assert relative_error(out, reference.attention(*qkv, keep=keep)[0]) < 1e-5
