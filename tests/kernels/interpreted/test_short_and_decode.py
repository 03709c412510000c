"""The kernels for short sequences and for few queries, which read masks as they are, against float64."""

import itertools
import math
import random
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attention_dispatch import attention_dispatch, attention_provider, explain
from attention_dispatch.kernels import ops, regimes
from attention_dispatch.kernels.ops import programs
from attention_dispatch.kernels.portable import backward, decode, forward, short_backward
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from tests import provider_checks, reference
from tests.kernels.interpreted.test_portable import TOLERANCE, check, inputs, problem_of, visible
from tests.provider_checks import run
from tests.reference import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on infinities that are meant.


@pytest.fixture
def launched(monkeypatch):
    """The names of the attention kernels launched."""
    torch.manual_seed(0)
    names, launch = [], decode.launch

    def noting(kernel, *args, **options):
        names.append(kernel.fn.__name__)
        launch(kernel, *args, **options)

    for module in (forward, backward, decode, short_backward):
        monkeypatch.setattr(module, "launch", noting)
    return names


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """For batches of two heads or more, where the interpreter would be slow over a thousand."""
    monkeypatch.setattr(regimes, "MANY_HEADS", 2)
    monkeypatch.setattr(programs, "_formulas", {})


def check_forward(q, k, v, keep=None, **features):
    problem = problem_of(q, k, v, keep=keep, raw=True, **features)
    meaning = {name: getattr(problem, name) for name in ("scale", "softcap", "sinks", "bias")}
    expected, expected_lse = reference.attention(q, k, v, keep=visible(problem, keep), **meaning)
    out, lse = forward.forward(problem, True)
    seen = expected_lse > -math.inf
    assert relative_error(out, expected) < TOLERANCE[q.dtype]
    assert torch.equal(lse > -math.inf, seen) and not out[~seen].any()
    assert relative_error(lse[seen], expected_lse[seen]) < TOLERANCE[torch.float32]


def drawn_features(draw, device, batch, heads, q_len, k_len):
    def maybe(make):
        return make() if draw.random() < 0.5 else None

    def mask(make):
        own = make([draw.choice([1, size]) for size in (batch, heads, q_len)] + [k_len]).to(device)
        return own.expand(batch, heads, q_len, k_len) if draw.random() < 0.3 else own

    return {
        "band": draw.choice(
            [OPEN, OPEN, Band(upper=k_len - q_len + 1), Band(k_len // 3 - q_len, k_len // 2)]
        ),
        "keep": maybe(lambda: mask(lambda shape: torch.rand(shape) < 0.7)),
        "bias": maybe(lambda: mask(lambda shape: torch.randn(shape).half())),
        "softcap": maybe(lambda: 3.0),
        "sinks": maybe(lambda: torch.randn(heads).to(device)),
    }


@pytest.mark.parametrize(
    ("length", "dtype"),
    [*itertools.product([5, 16, 30], TOLERANCE), (49, torch.half), (49, torch.bfloat16)],
    ids=str,
)
def test_a_short_call_takes_one_launch_each_way(device, launched, length, dtype):
    q, k, v = inputs(device, length, length, batch=2, kv_heads=1, dims=(40, 24), dtype=dtype)
    keep = torch.rand(2, 1, length, length, device=device) < 0.7
    keep[0, :, 1] = False
    check(q, k, v, keep=keep, bias=torch.randn(2, 2, length, length).to(q), raw=True)
    assert launched == ["_forward", "_short_backward"]


@pytest.mark.parametrize("seed", range(16))
def test_random_short_calls(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = draw.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 3)])
    q_len, k_len = draw.choice([2, 17, 64, 77, 130]), draw.choice([9, 32, 48, 77, 128, 197])
    dims = draw.choice([8, 40, 64]), draw.choice([16, 80])
    qkv = inputs(device, q_len, k_len, batch=batch, heads=kv_heads * group, kv_heads=kv_heads, dims=dims)
    features = drawn_features(draw, device, batch, kv_heads * group, q_len, k_len)
    if draw.random() < 0.4:
        features |= {"dropout_p": 0.1, "seed": torch.tensor([seed], device=device)}
    check(*qkv, raw=True, with_grad_lse=draw.random() < 0.5, **features)


@pytest.mark.parametrize("seed", range(16))
def test_random_calls_with_few_queries(device, launched, seed):
    draw = random.Random(seed)
    batch, kv_heads, group = draw.choice([(1, 1, 1), (2, 1, 5), (1, 2, 4), (1, 1, 20)])
    q_len, k_len = draw.choice([1, 1, 3, 9]), draw.choice([257, 700, 1025])
    dims, dtype = draw.choice([(64, 64), (80, 40), (192, 128)]), draw.choice(list(TOLERANCE))
    heads = kv_heads * group
    qkv = inputs(device, q_len, k_len, batch=batch, heads=heads, kv_heads=kv_heads, dims=dims, dtype=dtype)
    qkv = [x.transpose(1, 2).contiguous().transpose(1, 2) if draw.random() < 0.5 else x for x in qkv]
    check_forward(*qkv, **drawn_features(draw, device, batch, heads, q_len, k_len))
    assert launched[0] == "_decode"


@pytest.mark.parametrize("dim", [32, 512])
@pytest.mark.parametrize(("k_len", "kernels"), [(1, ["_decode"]), (700, ["_decode", "_combine_splits"])])
def test_keys_are_split_only_when_there_are_many(device, launched, k_len, kernels, dim):
    check_forward(*inputs(device, 1, k_len, heads=4, kv_heads=1, dims=(dim, dim)))
    assert launched == kernels


def test_more_splits_than_are_combined_at_once(device, launched, monkeypatch):
    monkeypatch.setattr(decode, "PROGRAMS_PER_MULTIPROCESSOR", 20)
    check_forward(*inputs(device, 1, 1500, heads=1, dims=(16, 256)))


@pytest.mark.parametrize("q_len", [1, 3])
@pytest.mark.parametrize("as_bias", [False, True])
def test_the_hidden_ends_of_a_static_cache_are_never_read(device, launched, q_len, as_bias):
    q, k, v = inputs(device, q_len, 1400, batch=2, kv_heads=1, dtype=torch.bfloat16)
    keys = torch.arange(1400, device=device)
    keep = ((keys >= 256) & (keys < 511 + torch.arange(q_len, device=device)[:, None])).repeat(2, 1, 1, 1)
    keep[1] = False
    expected = reference.attention(q, k, v, keep=keep)[0]
    v[:, :, :256] = v[:, :, 640:] = math.nan
    bias = torch.zeros_like(keep, dtype=q.dtype).masked_fill(~keep, torch.finfo(q.dtype).min)
    out = run("triton", q, k, v, bias if as_bias else keep)
    assert relative_error(out, expected) < TOLERANCE[q.dtype]


def test_huge_scores_keep_each_splits_weight(device, launched):
    q, k, v = inputs(device, 1, 700, dtype=torch.bfloat16)
    out = forward.forward(problem_of(q, k, v, bias=torch.full((1, 1, 1, 700), -1e30).to(q), raw=True), False)[
        0
    ]
    assert relative_error(out, v.double().mean(2, keepdim=True)) < TOLERANCE[q.dtype]


def test_a_bias_as_large_as_the_scores_is_read_as_it_is(device, launched):
    q, k, v = inputs(device, 70, 300)
    check(q, k, v, bias=torch.randn(1, 2, 70, 300).to(q), band=CAUSAL, raw=True)


class Attention(torch.nn.Module):
    def forward(self, q, k, v, keep):
        return attention_dispatch(q, k, v, keep.expand(2, 1, 20, 30), provider="triton")


@pytest.mark.parametrize("route", ["eager", "op", "inductor", "export"])
def test_the_mask_may_change_before_the_backward(device, route):
    torch.manual_seed(0)
    qkv = [x.requires_grad_() for x in inputs(device, 20, 30, batch=2, dtype=torch.float32)]
    keep, leaves = (
        torch.rand(2, 1, 1, 30, device=device) < 0.7,
        [x.detach().double().requires_grad_() for x in qkv],
    )
    expected = torch.autograd.grad(reference.attention(*leaves, keep=keep.clone())[0].sum(), leaves)
    attend = torch.compile(Attention(), fullgraph=True) if route == "inductor" else Attention()
    if route == "export":
        attend = torch.export.export(attend, (*[x.detach() for x in qkv], keep)).module()
    mode = FlopCounterMode(display=False) if route == "op" else torch.enable_grad()
    with mode, attention_provider("triton", fallback="error"):
        out = attend(*qkv, keep)
    keep.fill_(True)
    for found, wanted in zip(torch.autograd.grad(out.sum(), qkv), expected, strict=True):
        assert relative_error(found, wanted) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("q_len", "k_len", "kernels"), [(40, 40, ("_forward",)), (1, 4000, ("_decode", "_combine_splits"))]
)
def test_no_mask_is_analysed(device, q_len, k_len, kernels):
    if device == "cpu":
        pytest.skip("the interpreter's plans name no kernels")
    keep = torch.rand(1, 1, q_len, k_len, device=device) < 0.7
    assert explain(*inputs(device, q_len, k_len), keep, provider="triton").kernels == kernels


def test_training_one_query_on_many_keys_makes_a_groups_heads_the_rows_of_a_tile(device, monkeypatch):
    monkeypatch.setattr(ops, "_STACKED_KEY_ELEMENTS", 0)
    stacked = mock.Mock(wraps=ops._stacked)
    monkeypatch.setattr(ops, "_stacked", stacked)
    qkv = provider_checks.inputs(2, 4, 1, 291, 16, torch.float32, device, kv_heads=2)
    keep = torch.rand(2, 1, 1, 291, device=device) < 0.7
    provider_checks.check("triton", *qkv, keep, keep=keep, lse=True)
    assert stacked.called
