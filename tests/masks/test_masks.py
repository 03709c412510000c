import copy
import functools
import operator
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from attention_dispatch import InvalidArguments, attention_dispatch, masks
from attention_dispatch.masks.band import CAUSAL, Band
from attention_dispatch.masks.dense import visible
from attention_dispatch.masks.parts import split
from tests import reference
from tests.mask_examples import KINDS, combination, example


def assert_same(actual, expected):
    assert torch.equal(*torch.broadcast_tensors(actual, expected))


@pytest.mark.parametrize("kind", KINDS)
def test_each_constructor_means_what_it_says(kind):
    for seed in range(10):
        torch.manual_seed(seed)
        draw = random.Random(seed)
        q_len, k_len = draw.randint(1, 150), draw.randint(1, 150)
        mask, keep = example(kind, draw, 2, 3, q_len, k_len)
        dense = mask.to_dense(q_len, k_len)
        assert dense.dtype == torch.bool and dense.shape[2:] == (q_len, k_len)
        assert_same(dense, keep)


@pytest.mark.parametrize("seed", range(40))
def test_any_expression_keeps_its_meaning_when_split(seed):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    q_len, k_len, causal = draw.randint(1, 90), draw.randint(1, 90), draw.random() < 0.3
    mask, keep = combination(draw, 2, 3, q_len, k_len, depth=3)
    assert_same(mask.to_dense(q_len, k_len), keep)
    band, structure, dense, _ = split(mask, causal, q_len, k_len)
    whole = visible(band, structure, dense, 2, 3, q_len, k_len, torch.device("cpu"))
    assert_same(torch.tensor(True) if whole is None else whole, keep.tril() if causal else keep)
    assert split(mask, causal, q_len, k_len)[1] is structure


def test_windows_become_one_band():
    assert split(masks.causal(), False, 9, 9) == (CAUSAL, None, None, None)
    assert split(masks.sliding_window(3, 2) & masks.causal("Bottom-Right"), False, 8, 9)[0] == Band(-3, 1)
    assert masks.sliding_window(3).to_dense(16, 16)[0, 0, 9].nonzero().flatten().tolist() == [6, 7, 8, 9]


def test_a_bias_joins_a_mask_and_gets_its_gradient():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 9, 8, dtype=torch.float64)
    bias = torch.randn(2, 9, 9, dtype=torch.float64, requires_grad=True)
    wanted = reference.attention(q, k, v, bias=2 * bias, causal=True)[0]
    mask = bias & masks.causal() & bias
    torch.testing.assert_close(F.scaled_dot_product_attention(q, k, v, mask.to_dense(9, 9)), wanted)
    grads = [torch.autograd.grad(out.sum(), bias) for out in (attention_dispatch(q, k, v, mask), wanted)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    "build",
    [
        masks.key_padding,
        masks.documents,
        masks.prefix_lm,
        lambda x: masks.block_sparse(x[None], 1),
        lambda x: masks.causal() & x.view(torch.bool),
    ],
)
def test_a_mask_copies_its_tensors(build):
    source = torch.tensor([1, 1, 0, 1], dtype=torch.uint8)
    mask = build(source)
    before = mask.to_dense(4, 4)
    source.zero_()
    assert torch.equal(mask.to_dense(4, 4), before)


def test_copies_and_pickles_leave_the_cache_behind():
    mask = masks.documents([0, 0, 1]) & masks.causal()
    mask.cache["tiles"] = lambda: None
    for twin in (copy.deepcopy(mask), pickle.loads(pickle.dumps(mask))):
        assert not twin.cache and torch.equal(twin.to_dense(3, 3), mask.to_dense(3, 3))


@pytest.mark.parametrize("compiled", [False, True])
def test_tensors_combine_on_either_side(compiled):
    def combine(ids, keep, bias):
        mask = keep | (masks.documents(ids) & keep.mT)
        mask &= masks.causal() | keep
        return (bias & (keep.mT & mask) & bias).to_dense(6, 6)

    torch.manual_seed(0)
    ids, keep, bias = torch.arange(6) // 3, torch.rand(6, 6) < 0.6, torch.randn(6)
    shown = (keep | ((ids[:, None] == ids) & keep.mT)) & (torch.ones(6, 6).tril().bool() | keep) & keep.mT
    function = torch.compile(combine, fullgraph=True, backend="eager") if compiled else combine
    assert_same(function(ids, keep, bias), torch.where(shown, 2 * bias, -torch.inf))


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: masks.causal("middle"), "top_left"),
        (lambda: masks.sliding_window(-1), "0 or more"),
        (lambda: masks.sliding_window(2.5), "integer"),
        (lambda: masks.key_padding(torch.ones(2, 3)), "bool"),
        (lambda: masks.key_padding(torch.tensor([0, -10000])), r"not 0 or 1 \(-10000\).*additive"),
        (lambda: masks.key_padding([5, 3]), "not 0 or 1"),
        (lambda: masks.block_sparse(torch.tensor([[0, 1], [1, 2]]), 2), "not their indices"),
        (lambda: masks.packed([0, 3_000_000_000]), "past int32"),
        (lambda: masks.packed([0, 4], [0, 2**32 + 4]), "key_cu_seqlens ends past int32"),
        (lambda: masks.packed([0, 2**70]), "integer tensor"),
        (lambda: masks.causal().to_dense(1, 2**31), "up to 2,147,483,647"),
        (lambda: masks.documents(torch.zeros(1, 2, 3).long()), "shape"),
        (lambda: masks.packed([3, 5]), "start at 0"),
        (lambda: masks.packed([0, 5, 3]), "rise"),
        (lambda: masks.packed([0, 5], [0, 2, 5]), "same number"),
        (lambda: masks.packed([0, 9]).to_dense(4, 4), "end at 9"),
        (lambda: masks.prefix_lm([-1]), "0 or more"),
        (lambda: masks.block_sparse(torch.ones(2, 2).bool(), 2).to_dense(5, 4), "3 blocks"),
        (lambda: masks.documents([0, 1]).to_dense(3, 3), "built for 2"),
        (lambda: masks.documents([0, 1]) & masks.documents([0, 1, 2]), "one length"),
        (lambda: masks.prefix_lm([1, 2]) | masks.prefix_lm([1, 2, 3]), "batch sizes"),
        (lambda: (masks.causal() & torch.ones(3)) | masks.causal(), "add it last"),
        (lambda: masks.causal() & "causal", "got str"),
    ],
)
def test_bad_arguments_name_the_fix(build, message):
    with pytest.raises(InvalidArguments, match=message):
        build()


@pytest.mark.parametrize(
    "build, good, bad, message",
    [
        (masks.key_padding, [1, 0, 1], [0, -10000, 0], "not 0 or 1"),
        (lambda x: masks.block_sparse(x[None], 1), [1, 0, 1], [0, 1, 2], "not their indices"),
        (masks.packed, [0, 1, 3], [1, 1, 1], "rise from 0"),
        (masks.packed, [0, 1, 3], [0, 1, 2**32 + 3], "past int32"),
        (masks.prefix_lm, [1, 0, 2], [1, -1, 2], "0 or more"),
    ],
)
@pytest.mark.parametrize("way", ["compile", "vmap", "make_fx"])
def test_values_that_cannot_be_read_are_checked_where_they_are(build, good, bad, message, way):
    def dense(values):
        return build(values).to_dense(3, 3)

    good, bad = torch.tensor(good), torch.tensor(bad)
    torch.compiler.reset()
    function = {
        "compile": lambda: torch.compile(dense, fullgraph=True, backend="aot_eager"),
        "vmap": lambda: lambda values: torch.vmap(dense)(torch.stack([good, values]))[1],
        "make_fx": lambda: make_fx(dense)(good),
    }[way]()
    assert torch.equal(function(good), dense(good))
    with pytest.raises(RuntimeError, match=message):
        function(bad)


@pytest.mark.parametrize("join", [operator.and_, operator.or_])
def test_terms_are_limited(join):
    longest = functools.reduce(join, [masks.causal()] * 1024)
    assert_same(longest.to_dense(3, 3), torch.ones(3, 3).tril().bool())
    with pytest.raises(InvalidArguments, match="over 1,024 terms"):
        join(longest, masks.causal())


def test_nesting_is_limited():
    deepest = masks.causal()
    for _ in range(16):
        deepest = deepest & masks.causal() | masks.causal()
    for twin in (copy.deepcopy(deepest), pickle.loads(pickle.dumps(deepest))):
        assert_same(twin.to_dense(3, 3), torch.ones(3, 3).tril().bool())
    with pytest.raises(InvalidArguments, match="over 32 deep"):
        deepest & masks.causal()


def test_a_pickle_with_only_the_first_fields_still_combines_and_runs():
    mask = masks.documents([0, 0, 1]) & masks.causal()
    first_fields = {"batch", "heads", "q_len", "k_len", "cache", "parts", "ids", "key_ids"}
    for each in (mask, *mask.parts):
        for name in set(vars(each)) - first_fields - {"left", "right", "bottom_right"}:
            delattr(each, name)
    mask = pickle.loads(pickle.dumps(mask)) | masks.sliding_window(0, 1)
    q, k, v = torch.randn(3, 1, 1, 3, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    keep = torch.tensor([[1, 1, 0], [1, 1, 1], [0, 0, 1]]).bool()
    torch.testing.assert_close(attention_dispatch(q, k, v, mask), reference.attention(q, k, v, keep=keep)[0])


def test_a_trace_leaves_no_symbols_in_the_mask():
    mask = masks.sliding_window(1, align="bottom_right") & masks.causal("bottom_right")
    make_fx(lambda x: x + split(mask, False, *x.shape)[0].upper, tracing_mode="symbolic")(torch.ones(4, 6))
    assert [type(side) for side in split(mask, False, 4, 6)[0]] == [int, int]


def test_misuse_outside_the_dispatcher_says_what_to_do():
    with pytest.raises(TypeError, match="not with 'and'"):
        _ = masks.causal() and masks.causal()
    with pytest.raises(TypeError, match="to_dense"):
        F.scaled_dot_product_attention(*torch.ones(3, 1, 1, 2, 8), masks.causal())
