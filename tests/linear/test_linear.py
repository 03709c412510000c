"""`linear_attention`'s arguments, its choice of provider, and the native form's own properties."""

import math
import os
import subprocess
import sys
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from attention_dispatch import (
    FallbackWarning,
    InvalidArguments,
    UnknownProvider,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    linear_attention,
    record,
)
from attention_dispatch.linear import chunked
from tests.linear.linear_reference import (
    COMBINATIONS,
    errors,
    make_inputs,
    paired,
    recurrence,
    tokens_between,
)
from tests.reference import relative_error

native = partial(linear_attention, return_state=True, provider="native")


@pytest.fixture
def inputs():
    return make_inputs("gated_delta", (1, 2, 40, 8), 4)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    variant=st.sampled_from(COMBINATIONS),
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=4).filter(sum),
    dims=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
    rate=st.sampled_from([0.0, 0.05, 0.9, 4.0]),
)
def test_any_packing_matches_the_recurrence_in_float64(variant, lengths, dims, rate):
    heads, key_dim, value_dim = dims
    inputs = make_inputs(
        variant, (1, heads, sum(lengths), key_dim), value_dim, sequences=len(lengths), rate=rate
    )
    inputs = {name: x.double() for name, x in inputs.items()}
    measured = errors(native, inputs, cu_seqlens=torch.tensor([0, *lengths]).cumsum(0))
    assert all(error < 1e-9 for error in measured.values()), measured


@pytest.mark.parametrize("combination", COMBINATIONS, ids=lambda x: "-".join([str(x[0]), *x[1]]))
def test_every_combination_trains_and_then_decodes(combination):
    inputs = {name: x.double() for name, x in make_inputs(combination, (2, 2, 37, 5), 3).items()}
    assert all(error < 1e-9 for error in errors(native, inputs).values())

    def decode(initial_state, **arguments):
        outputs, state = [], initial_state
        for start, end in [(0, 35), (35, 36), (36, 37)]:
            out, state = native(**tokens_between(arguments, start, end), initial_state=state)
            outputs.append(out)
        return torch.cat(outputs, 2), state

    assert all(error < 1e-9 for error in errors(decode, inputs, grad=False).values())


def test_the_delta_rule_is_a_low_rank_step(inputs):
    beta, key = inputs.pop("beta"), inputs["key"]
    written_key = beta[..., None] * key
    low_rank = (-inputs["log_decay"].exp()[..., None] * key, written_key)
    out = linear_attention(**inputs | {"key": written_key}, low_rank=low_rank)
    assert relative_error(out, recurrence(**inputs, beta=beta)[0]) < 1e-5


@pytest.mark.parametrize("variant", ["rwkv6", "everything"])
def test_16_bit_inputs_are_rounded_only_once(variant):
    inputs = paired(make_inputs(variant, (1, 2, 40, 8), 4, torch.bfloat16))
    (out, state), (exact_out, exact_state) = native(**inputs), recurrence(**inputs)
    assert out.dtype == torch.bfloat16 and relative_error(state, exact_state) < 1e-5
    assert relative_error(out, exact_out) < 1.01 * relative_error(exact_out.bfloat16(), exact_out)


@pytest.mark.parametrize("variant", ["gla", "gated_delta", "rwkv7"])
def test_the_state_passes_from_span_to_span(variant, monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_SPAN_ELEMENTS", 1)
    assert all(error < 1e-4 for error in errors(native, make_inputs(variant, (2, 2, 100, 8), 4)).values())


class CountElements(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.total += sum(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize("variant", ["plain", "simple_gla", "channel_gated_delta", "everything"])
def test_work_and_memory_are_linear_in_length_backward_too(variant):
    totals = []
    for length in (256, 2560):
        inputs = {
            name: x.requires_grad_() for name, x in make_inputs(variant, (1, 1, length, 8), 8, rate=3).items()
        }
        with CountElements() as counter:
            native(**paired(inputs))[0].sum().backward()
        totals.append(counter.total)
    assert 9 < totals[1] / totals[0] < 10.5


def test_autocast_casts_the_inputs_but_not_the_state(inputs):
    with torch.autocast("cpu", torch.bfloat16):
        out, state = native(**inputs)
    rounded = inputs | {name: inputs[name].bfloat16() for name in ("query", "key", "value")}
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(state, recurrence(**rounded)[1]) < 1e-5


def test_gates_and_state_broadcast(inputs):
    shared = {name: inputs[name][:, :1] for name in ("log_decay", "beta", "initial_state")}
    repeated = {name: x.repeat_interleave(2, 1) for name, x in shared.items()}
    assert relative_error(linear_attention(**inputs | shared), recurrence(**inputs | repeated)[0]) < 1e-5


def test_low_rank_and_bonus_broadcast():
    inputs = make_inputs("everything", (2, 2, 9, 8), 4)
    shared = {"a": inputs["a"][:1, :, :1], "b": inputs["b"][:, :1] / 4, "bonus": inputs["bonus"][:1, :1]}
    repeated = {name: x.expand_as(inputs[name]) for name, x in shared.items()}
    expected = recurrence(**paired(inputs | repeated))[0]
    assert relative_error(linear_attention(**paired(inputs | shared)), expected) < 1e-5


@pytest.mark.parametrize("variant", ["gated_delta", "everything"])
def test_no_tokens_leave_the_state_alone(variant):
    inputs = paired(make_inputs(variant, (2, 2, 0, 8), 4))
    inputs["query"].requires_grad_()
    out, state = native(**inputs)
    out.sum().backward()
    assert out.shape == (2, 2, 0, 4) and inputs["query"].grad.shape == (2, 2, 0, 8)
    assert torch.equal(state, inputs["initial_state"])


def test_a_nan_stays_in_its_document():
    inputs = make_inputs("gla", (1, 2, 12, 8), 4, sequences=3)
    inputs["value"][:, :, 0] = math.nan
    out, state = native(**inputs, cu_seqlens=torch.tensor([0, 4, 7, 12]))
    assert out[:, :, 4:].isfinite().all() and state[1:].isfinite().all() and out[:, :, :4].isnan().all()


def test_with_a_bonus_a_nan_query_stays_out_of_the_previous_document():
    inputs = make_inputs("rwkv6", (1, 2, 12, 8), 4, sequences=2)
    inputs["query"][:, :, 4] = math.nan
    key = inputs["key"].requires_grad_()
    out, _ = native(**inputs, cu_seqlens=torch.tensor([0, 4, 12]))
    out[:, :, :4].sum().backward()
    assert (
        out[:, :, :4].isfinite().all() and key.grad[:, :, :4].isfinite().all() and out[:, :, 4].isnan().all()
    )


@pytest.mark.parametrize("variant", ["simple_gla", "channel_gated_delta", "everything"])
def test_native_compiles_whole_and_runs_under_vmap(variant):
    inputs = paired(make_inputs(variant, (1, 2, 40, 8), 4))
    expected = recurrence(**inputs)[0]
    compiled = torch.compile(lambda x: linear_attention(**x), fullgraph=True, backend="eager")
    mapped = torch.vmap(lambda x: linear_attention(**x))(tree_map(lambda x: x[None], inputs))
    assert relative_error(compiled(inputs), expected) < 1e-5
    assert relative_error(mapped[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": [1.0]}, "query is a list"),
        ({"key": torch.zeros(1, 1, 40, 8)}, "repeat_interleave"),
        ({"value": torch.zeros(1, 2, 41, 4)}, "differ only in value's dim"),
        ({"value": torch.zeros(1, 2, 40, 4).half()}, "one dtype"),
        ({"beta": torch.zeros(1, 2, 40, device="meta")}, "beta is on meta"),
        ({"beta": torch.zeros(1, 40, 2)}, r"beta is \(1, 40, 2\); pass \(batch, heads, length\)"),
        ({"log_decay": torch.zeros(2, 40)}, r"log_decay is \(2, 40\)"),
        ({"log_decay": torch.zeros(2).long()}, "floating-point"),
        ({"initial_state": torch.zeros(1, 2, 4, 8)}, r"here \(1, 2, 8, 4\)"),
        ({"low_rank": torch.zeros(2, 1, 2, 40, 8)}, r"low_rank is a Tensor; pass a pair \(a, b\)"),
        ({"low_rank": [torch.zeros(1, 2, 40, 8)] * 3}, "low_rank is a list of 3"),
        ({"low_rank": (torch.zeros(1, 2, 40, 8), None)}, r"low_rank\[1\] is a NoneType"),
        ({"low_rank": [torch.zeros(1, 2, 40, 4)] * 2}, r"low_rank\[0\] is .* here \(1, 2, 40, 8\)"),
        ({"bonus": torch.zeros(8, 2)}, r"bonus is \(8, 2\); pass \(heads, key dim\), here \(2, 8\)"),
        ({"bonus": 1.0}, "bonus is a float"),
        ({"scale": math.nan}, "scale=nan"),
        ({"cu_seqlens": [0, 40]}, "1-D int32 or int64"),
        ({"cu_seqlens": torch.tensor([0, 41])}, "end at the length, 40"),
        ({"cu_seqlens": torch.tensor([1, 40])}, "start at 0"),
        ({"cu_seqlens": torch.tensor([0, 30, 20, 40])}, "never fall"),
    ],
)
def test_bad_arguments_name_the_fix(inputs, change, message):
    with pytest.raises(InvalidArguments, match=message):
        linear_attention(**inputs | change)


def test_packing_needs_a_batch_of_one():
    with pytest.raises(InvalidArguments, match="batch of 1"):
        linear_attention(**make_inputs("plain", (2, 2, 4, 8), 4), cu_seqlens=torch.tensor([0, 4]))


@pytest.mark.parametrize(
    ("name", "factor", "message"),
    [("log_decay", -1, "logarithm"), ("value", math.inf, "value holds"), ("key", 1e3, "normalise the keys")],
)
def test_checks_find_bad_values(inputs, name, factor, message):
    with pytest.raises(InvalidArguments, match=message), attention_provider("native", checks=True):
        attention_dispatch(inputs["query"], inputs["key"], inputs["value"])
        linear_attention(**inputs | {name: inputs[name] * factor})


@pytest.mark.parametrize(("name", "message"), [("b", r"low_rank\[1\] holds"), ("bonus", "bonus holds")])
def test_checks_cover_low_rank_and_bonus(name, message):
    inputs = make_inputs("everything", (1, 2, 4, 8), 4)
    with pytest.raises(InvalidArguments, match=message), attention_provider("native", checks=True):
        attention_dispatch(inputs["query"], inputs["key"], inputs["value"])
        linear_attention(**paired(inputs | {name: inputs[name] * math.nan}))


def test_a_mistyped_provider_suggests_the_nearest(inputs):
    with pytest.raises(UnknownProvider, match="native"):
        linear_attention(**inputs, provider="nativ")


def test_a_chain_moves_on_silently(inputs):
    with warnings.catch_warnings(), record() as calls:
        warnings.simplefilter("error", FallbackWarning)
        linear_attention(**inputs, provider="FLA, native")
    assert [(call.provider, list(call.declined), call.fallback) for call in calls] == [
        ("native", ["fla"], None)
    ]


def test_a_used_up_chain_warns_once(inputs, monkeypatch):
    with pytest.warns(FallbackWarning, match="no linear attention") as caught, record() as calls:
        for _ in range(2):
            out = linear_attention(**inputs, provider="native_math")
    assert len(caught) == 1
    assert calls[1].provider == "native" and "no linear attention" in calls[1].fallback
    assert relative_error(out, recurrence(**inputs)[0]) < 1e-5


def test_a_block_sets_the_fallback_but_not_the_provider(inputs):
    with attention_provider("native_math", fallback="error"), record() as calls:
        attention_dispatch(inputs["query"], inputs["key"], inputs["value"])
        linear_attention(**inputs)
        with pytest.raises(UnsupportedCall, match="no linear attention"):
            linear_attention(**inputs, provider="native_math")
    assert [(call.provider, call.fallback) for call in calls] == [("native_math", None), ("native", None)]


def test_only_its_own_variable_chooses_the_provider():
    script = (
        "import torch, attention_dispatch as ad\n"
        "with ad.record() as calls: ad.linear_attention(*torch.ones(3, 1, 1, 2, 2))\n"
        "print(calls[0].provider, *calls[0].declined)"
    )
    variables = os.environ | {"ATTN_PROVIDER": "no_such", "ATTN_LINEAR_PROVIDER": " Native-Math,native "}
    result = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert result.stdout.split() == ["native", "native_math"], result.stderr
