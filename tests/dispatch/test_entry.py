"""Names, chains, options, fallback, checks, `explain` and `record`."""

import warnings

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_dispatch import (
    AttentionError,
    AttentionProvider,
    FallbackWarning,
    InvalidArguments,
    ProviderUnavailable,
    UnknownProvider,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    explain,
    masks,
    record,
)
from attention_dispatch.dispatch import normalise
from attention_dispatch.scope import recording
from tests import reference
from tests.probes import providers, qkv, stack
from tests.reference import relative_error

pytestmark = [pytest.mark.usefixtures("probes"), pytest.mark.filterwarnings("error")]
Q, K, V = qkv()
EXACT = reference.attention(Q, K, V)[0]


def factor(**arguments):
    """What the probe that served a call multiplied it by."""
    return round((attention_dispatch(Q, K, V, **arguments).sum() / EXACT.sum()).item(), 3)


@pytest.mark.parametrize(
    "name", [AttentionProvider.NATIVE_MATH, " Native-Math ", "_native_math", "native_math,"]
)
def test_names_as_people_type_them(name):
    with record() as calls:
        attention_dispatch(Q, K, V, provider=name)
    assert providers(calls) == ["native_math"] and type(calls[0].provider) is str


@pytest.mark.parametrize(
    "alias, name",
    [
        ("_flash_3", "flash_3"),
        ("_flash_varlen_3", "flash_3"),
        ("flash_varlen_hub", "flash_hub"),
        ("FP8", "fp8"),
    ],
)
def test_aliases(alias, name):
    assert AttentionProvider(alias) == name == f"{AttentionProvider(alias)}"


@pytest.mark.parametrize(
    "name, hint", [("nativ", "did you mean 'native'"), ("", "choose from"), (3, "not a name")]
)
def test_unknown_name_fails_on_entry(name, hint):
    with pytest.raises(UnknownProvider, match=hint), attention_provider(name):
        pytest.fail("the block was entered")


def test_chain_moves_on_silently():
    with record() as calls:
        assert factor(provider="broken, picky, times_2, times_3") == 2
        attention_dispatch(Q, K, V, provider="broken,native")
    assert [(list(call.declined), call.fallback) for call in calls] == [
        (["broken", "picky"], None),
        (["broken"], None),
    ]


def test_missing_packages_give_cause_and_command():
    with pytest.raises(ProviderUnavailable, match="undefined symbol.*pip install broken"):
        attention_provider("broken", fallback="quiet").__enter__()


def test_own_kernels_decline_without_a_gpu():
    assert set(explain(*qkv(1, 1, 8192, 8), provider="fp8,triton").declined) == {"fp8", "triton"}


def test_fallback_warns_once_per_provider_and_reason():
    with warnings.catch_warnings(record=True) as caught, record() as calls, attention_provider("picky"):
        warnings.simplefilter("always")
        for head_dim in (8, 8, 16, 8):
            attention_dispatch(*qkv(1, 1, 3, head_dim))
    assert [(each.category, each.filename) for each in caught] == [(FallbackWarning, __file__)] * 2
    assert providers(calls) == ["native"] * 4 and "picky: head size 8" in calls[0].fallback


def test_fallback_error_and_quiet():
    with attention_provider("times_2,picky", fallback="error"):
        with pytest.raises(UnsupportedCall, match="(?s)times_2: can't honour softcap.*picky: head size"):
            factor(softcap=5.0)
        with attention_provider("picky", fallback=" Quiet"):
            assert factor() == 1


def test_short_calls_move_on_without_a_word():
    with attention_provider("picky,times_2", min_seq=6, fallback="error"):
        assert factor() == 1
        assert factor(attention_kwargs={"min_seq": 5}) == 2


def test_options_reach_each_provider_that_declares_them():
    with attention_provider("picky,times_2,native", gain="1.5", mode="Two-Pass"):
        assert factor() == 3
        assert factor(attention_kwargs={"min_seq": 1}) == 3
        assert factor(attention_kwargs={"gain": 4}) == 8
        assert factor(provider="times_2") == 2


@pytest.mark.parametrize(
    "provider, settings, message",
    [
        ("times_2", {"gian": 1}, "did you mean 'gain'"),
        ("native", {"gain": 1}, "takes none"),
        ("times_2", {"gain": "much"}, "gain='much'"),
        ("times_2", {"gain": [1]}, r"gain=\[1\]"),
        ("times_2", {"mode": "Other"}, "'plain' or 'two_pass'"),
        ("native", {"fallback": "loud"}, "fallback='loud'"),
        ("native", {"checks": "maybe"}, "checks='maybe'"),
    ],
)
def test_bad_settings_fail_on_entry(provider, settings, message):
    with pytest.raises(InvalidArguments, match=message), attention_provider(provider, **settings):
        pytest.fail("the block was entered")


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"dropout_p": 1.5}, "dropout_p=1.5"),
        ({"softcap": 0}, "softcap=0"),
        ({"sinks": torch.zeros(3)}, "one logit per query head"),
        ({"score_mod": 3}, "score_mod=3"),
        ({"attention_kwargs": True}, "attention_kwargs=True"),
        ({"key": K.double()}, "one floating dtype"),
        ({"key": K.to("meta")}, "one device"),
        ({"key": K[..., :4]}, "same head size"),
        ({"value": V[:, :, :4]}, "same length"),
        ({"query": Q[0, 0, 0]}, "layout"),
        ({"query": Q.repeat(1, 2, 1, 1)}, "enable_gqa=True"),
        ({"query": Q.repeat(2, 1, 1, 1)}, "batch dimensions"),
        ({"attn_mask": torch.ones(2, 5, dtype=torch.bool)}, "does not broadcast"),
        ({"attn_mask": torch.ones(3, 2, 2, 5, 5)}, "does not broadcast"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.long)}, "bool mask"),
        ({"attn_mask": masks.documents(torch.zeros(3, 5, dtype=torch.long))}, "batch size"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(InvalidArguments, match=message):
        attention_dispatch(**{"query": Q, "key": K, "value": V, **arguments}, provider="native_math")


def test_key_and_value_may_have_different_head_counts():
    q, k, v = qkv(1, 6, 5, 8)
    out = attention_dispatch(q, k[:, :2], v[:, :3], enable_gqa=True, provider="native_math")
    expected, _ = reference.attention(q, k[:, :2].repeat_interleave(3, 1), v[:, :3].repeat_interleave(2, 1))
    assert relative_error(out, expected) < 1e-5


@pytest.mark.parametrize("provider", ["native", "auto", "native_math"])
def test_checks_find_what_is_not_finite(provider):
    spoiled = K.clone()
    spoiled[1, 0, 2, 3] = torch.nan
    attention_dispatch(Q, spoiled, V, provider=provider)
    with attention_provider(provider, checks=True):
        assert factor(attn_mask=torch.zeros(5, 5)) == 1
        with pytest.raises(InvalidArguments, match=r"key holds NaN.*\(1, 0, 2, 3\)"):
            attention_dispatch(Q, spoiled, V)
        with pytest.raises(InvalidArguments, match="attn_mask holds"):
            factor(attn_mask=torch.full((5, 5), torch.inf))
        with pytest.raises(InvalidArguments, match="one floating dtype"):
            attention_dispatch(Q, K.double(), V)
        with pytest.raises(InvalidArguments, match="'times_2' turned finite inputs"):
            factor(provider="times_2", attention_kwargs={"gain": torch.inf})


@pytest.mark.parametrize("provider", ["native", "auto"])
def test_plain_calls_build_no_request(monkeypatch, provider):
    monkeypatch.setattr(normalise, "make_request", lambda fields: pytest.fail("a request was built"))
    keep = torch.rand(5, 5) < 0.8
    with attention_provider(provider):
        out = attention_dispatch(Q, K, V, keep)
    assert torch.equal(out, torch._C._nn.scaled_dot_product_attention(Q, K, V, keep))


def test_auto_is_native_while_sdpa_kernel_restricts_it():
    mask = masks.sliding_window(3)
    long = qkv(1, 1, 9000, 2)
    assert explain(*long, mask).provider == "native_math"
    with sdpa_kernel(SDPBackend.MATH):
        assert explain(*long, mask).provider == "native"


def test_explain_runs_nothing_and_agrees_with_the_call():
    with attention_provider("picky,times_2", fallback="error"), record() as calls:
        served, refused = explain(Q, K, V), explain(Q, K, V, softcap=3.0)
    assert calls == []
    assert (served.provider, list(served.declined)) == ("times_2", ["picky"])
    assert (refused.provider, list(refused.declined)) == ("native_math", ["picky", "times_2"])
    assert str(served).splitlines()[1:] == [
        "picky     declines: head size 8 is not to its taste",
        "times_2   runs",
    ]


def test_record_nests_and_prints_a_table():
    with record() as outer, attention_provider("picky", fallback="quiet"):
        attention_dispatch(Q[:, :, :1], K, V, provider="times_2")
        with record() as inner:
            factor(), factor()
    factor()
    assert (len(outer), len(inner)) == (3, 2)
    assert [" ".join(line.split()) for line in str(outer).splitlines()] == [
        "calls query key dtype provider fallback",
        "2 (2, 2, 5, 8) (2, 2, 5, 8) float32 native picky: head size 8 is not to its taste",
        "1 (2, 2, 1, 8) (2, 2, 5, 8) float32 times_2",
    ]


def test_a_long_table_folds_its_rare_shapes():
    with record() as calls:
        for length in range(1, 41):
            attention_dispatch(*qkv(1, 1, length, 2))
    lines = str(calls).splitlines()
    assert len(lines) == 32 and lines[-1].split() == ["10", "other", "shapes", "float32", "native"]


def test_an_observer_sees_arguments_and_modules_but_not_its_own_calls(installed):
    seen = []

    def observer(call, arguments):
        seen.append((call.module, arguments.is_causal, attention_dispatch(*arguments[:3]).shape))

    model = stack(1, 1)
    with recording.observing(observer), recording.naming_modules(model):
        model(torch.randn(1, 3, 16))
    assert seen == [("0", True, (1, 2, 3, 8)), ("1", True, (1, 2, 3, 8))]
    assert not model[0]._forward_hooks and not model[0]._forward_pre_hooks


def test_errors_share_a_base():
    assert issubclass(UnknownProvider, ValueError)
    for error in (UnknownProvider, ProviderUnavailable, UnsupportedCall, InvalidArguments):
        assert issubclass(error, AttentionError)
