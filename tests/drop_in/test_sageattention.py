import itertools
import random
import warnings

import pytest
import torch

from attention_dispatch import (
    InvalidArguments,
    UnsupportedCall,
    attention_provider,
    record,
    set_default_provider,
)
from attention_dispatch.backends import fp8, fp8_emulated
from attention_dispatch.dispatch import signature
from attention_dispatch.drop_in import sageattention
from attention_dispatch.drop_in.sageattention import sageattn, sageattn_varlen
from attention_dispatch.scope import settings
from attention_dispatch.scope.state import state
from tests import reference
from tests.drop_in.xformers_calls import assert_close
from tests.provider_checks import inputs, results


def in_float64(qkv, **kwargs):
    leaves = {name: x.detach().double().requires_grad_() for name, x in zip("qkv", qkv, strict=True)}
    return *reference.attention(*leaves.values(), **kwargs), leaves


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", [name for name in sageattention.__all__ if "varlen" not in name])
def test_drawn_calls_match_float64(name, layout):
    draw = random.Random(name + layout)
    torch.manual_seed(0)
    for causal, lse in itertools.product((False, True), repeat=2):
        q_len, k_len, scale = draw.randint(2, 20), draw.randint(2, 20), draw.choice([None, 0.3])
        qkv = inputs(2, 4, q_len, k_len, 16, torch.float32, "cpu", kv_heads=draw.choice([1, 2, 4]))
        given = [x if layout == "HND" else x.transpose(1, 2).contiguous() for x in qkv]
        before = [x.clone() for x in given]
        options = dict(tensor_layout=layout, is_causal=causal, sm_scale=scale, return_lse=lse, smooth_k=True)
        found = getattr(sageattention, name)(*given, **options)
        out, found_lse = found if lse else (found, None)
        assert out.is_contiguous() and all(map(torch.equal, given, before))
        actual = results(
            out if layout == "HND" else out.transpose(1, 2), found_lse, dict(zip("qkv", qkv, strict=True))
        )
        out, whole, leaves = in_float64(qkv, causal=causal, scale=scale)
        assert_close(actual.values(), results(out, whole if lse else None, leaves).values(), 1e-5)


def varlen_call(seed, causal, same):
    """Returns the arguments, and the output in float64."""
    draw = random.Random(seed)
    q_lens, k_lens = ([draw.randint(1, 9) for _ in range(3)] for _ in range(2))
    k_lens = q_lens if same else k_lens
    cu_q, cu_k = (torch.tensor([0, *each]).cumsum(0) for each in (q_lens, k_lens))
    torch.manual_seed(seed)
    q, k, v = (
        torch.randn(sum(n), h, 8, requires_grad=True) for n, h in ((q_lens, 4), (k_lens, 2), (k_lens, 2))
    )
    runs = zip(q.split(q_lens), k.split(k_lens), v.split(k_lens), strict=True)
    outs = [
        reference.attention(*(x.transpose(0, 1) for x in run), causal=causal, scale=0.3)[0] for run in runs
    ]
    return (q, k, v, cu_q, cu_q if same else cu_k, max(q_lens), max(k_lens), causal, 0.3), torch.cat(
        outs, 1
    ).transpose(0, 1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("same", [False, True])
def test_drawn_varlen_calls_match_float64(causal, same):
    for seed in range(4):
        arguments, expected = varlen_call(seed, causal, same)
        leaves = dict(zip("qkv", arguments, strict=False))
        assert_close(
            *(results(out, None, leaves).values() for out in (sageattn_varlen(*arguments), expected)), 1e-5
        )


def test_in_sdpas_place_it_drops_no_argument():
    torch.manual_seed(0)
    qkv, keep = inputs(1, 2, 9, 9, 8, torch.float32, "cpu"), torch.rand(9, 9) > 0.3
    out = sageattn(*qkv, attn_mask=keep, dropout_p=0.0, is_causal=False, scale=0.7, enable_gqa=False)
    assert reference.relative_error(out, in_float64(qkv, keep=keep, scale=0.7)[0]) < 1e-5
    assert not sageattn(*qkv, dropout_p=1.0).any()


@pytest.fixture
def served_by(monkeypatch):
    """Who serves both functions at a length, where `fp8` runs on the CPU by its emulation."""
    monkeypatch.setattr(fp8, "decline", fp8_emulated.decline)
    monkeypatch.setattr(fp8, "run", fp8_emulated.run)
    monkeypatch.setattr(fp8, "plan", lambda request, options: None)

    def providers(length):
        x, offsets = torch.randn(length, 1, 16).bfloat16(), torch.tensor([0, length])
        with record() as calls, warnings.catch_warnings():
            warnings.simplefilter("error")
            sageattn(x[None], x[None, :8], x[None, :8], "NHD")
            sageattn_varlen(x, x[:8], x[:8], offsets, offsets.clamp(max=8), length, 8)
        return {call.provider for call in calls}

    yield providers
    signature._plans.clear()


def test_it_runs_on_fp8_unless_a_provider_was_chosen(served_by):
    assert served_by(2048) == {"fp8"}
    assert served_by(2047) == {"native"}
    for chosen, ran in (("auto", "native"), ("native_math", "native_math")):
        with attention_provider(chosen):
            assert served_by(2048) == {ran}
    set_default_provider("auto")
    assert served_by(2048) == {"native"}


@pytest.mark.parametrize(("variable", "ran"), [("auto", "native"), (" ", "fp8")])
def test_the_environment_can_choose(served_by, monkeypatch, variable, ran):
    monkeypatch.setenv("ATTN_PROVIDER", variable)
    monkeypatch.setitem(vars(state), "settings", settings.environment.__wrapped__())
    monkeypatch.setitem(vars(state), "environment_names_provider", None)
    del state.environment_names_provider
    assert served_by(2048) == {ran}


@pytest.mark.filterwarnings("error")
def test_where_fp8_cannot_run_nothing_warns():
    x = torch.randn(1, 1, 2048, 8)
    with record() as calls:
        sageattn(x, x[:, :, :4], x[:, :, :4])
    assert [call.provider for call in calls] == ["native"]


X, OFFSETS = torch.zeros(1, 2, 6, 8), torch.tensor([0, 2])


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (UnsupportedCall, "'window_size'", lambda: sageattn(X, X, X, window_size=(3, 0))),
        (
            UnsupportedCall,
            "attn_mask",
            lambda: sageattn_varlen(*[X[0]] * 3, OFFSETS, OFFSETS, 2, 2, attn_mask=X),
        ),
        (
            UnsupportedCall,
            "return_lse",
            lambda: sageattn_varlen(*[X[0]] * 3, OFFSETS, OFFSETS, 2, 2, return_lse=True),
        ),
        (InvalidArguments, "'HND' or 'NHD'", lambda: sageattn(X, X, X, "BHLD")),
        (InvalidArguments, "'HND' or 'NHD'", lambda: sageattn(X, X, X, None)),
        (InvalidArguments, "four dimensions", lambda: sageattn(X[0], X[0], X[0])),
        (InvalidArguments, "disagree", lambda: sageattn(X, X, X, sm_scale=1.0, scale=0.5)),
    ],
)
def test_bad_calls_name_the_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
def test_it_compiles_whole_and_follows_the_choice(probes):
    torch.compiler.reset()
    arguments, expected = varlen_call(0, True, False)
    qkv = [x[None] for x in arguments[:3]]
    batched = in_float64([x.transpose(1, 2) for x in qkv])[0].transpose(1, 2)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def both():
        return sageattn_varlen(*arguments), sageattn(*qkv, tensor_layout="NHD", smooth_k=False)

    assert_close(both(), [expected, batched], 1e-5)
    with attention_provider("times_2"):
        assert_close(both(), [2 * expected, 2 * batched], 1e-5)
    set_default_provider("times_2")
    assert_close(both(), [2 * expected, 2 * batched], 1e-5)
