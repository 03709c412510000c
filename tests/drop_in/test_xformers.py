import copy
import math
import pickle

import pytest
import torch

from attention_dispatch import InvalidArguments, UnsupportedCall, attention_provider, record
from attention_dispatch.drop_in.xformers import ops
from attention_dispatch.drop_in.xformers.ops import fmha, memory_efficient_attention
from attention_dispatch.drop_in.xformers.ops.fmha import attn_bias as biases
from tests import reference
from tests.drop_in.xformers_calls import KINDS, Call, assert_close

EVERY_KIND = pytest.mark.parametrize("kind", KINDS, ids=", ".join)
BLOCKS = biases.BlockDiagonalMask


@EVERY_KIND
@pytest.mark.parametrize("provider", ["native", "native_math"])
def test_drawn_calls_match_float64(kind, provider):
    for seed, heads in enumerate([(), (3,), (2, 3)] * 2):
        call = Call(*kind, seed, heads=heads)
        with attention_provider(provider, fallback="error"), record() as calls:
            actual = call.results(fmha)
        assert [each.provider for each in calls] == [provider]
        assert actual[0].is_contiguous()
        assert_close(actual, call.expected(), 1e-5)


@EVERY_KIND
def test_a_bias_materialises_moves_and_pickles(kind):
    call = Call(*kind, 7)
    tensor = call.tensors[3:]
    bias = call.bias(biases, *tensor)
    if isinstance(bias, biases.AttentionBias):
        expected = torch.where(call.keep, tensor[0] if tensor else 0.0, -math.inf).expand(2, 2, -1, -1)
        for same in (bias, bias.to("cpu"), copy.deepcopy(bias), pickle.loads(pickle.dumps(bias))):
            assert type(same) is type(bias)
            assert torch.equal(same.materialize(expected.shape), expected)
    else:
        assert kind[1] == "none"


@pytest.mark.parametrize("trains", [False, True])
def test_expanded_heads_are_copied_only_for_their_gradients(trains):
    call = Call("whole", "causal", 0, heads=(2, 3))
    q, k, v = call.tensors
    k, v = (x[:, :, :, :1].expand_as(x) for x in (k, v))
    call.tensors = q, k, v
    leaves = [x.detach().requires_grad_(trains) for x in call.tensors]
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == "scaled_dot_product_attention":
                seen.append(args[1].shape[1])
            return func(*args, **(kwargs or {}))

    with attention_provider("native"), Spy():
        out = memory_efficient_attention(*leaves, ops.LowerTriangularMask(), scale=call.scale)
    grads = torch.autograd.grad(out, leaves, call.grad_out) if trains else ()
    assert_close([out, *grads], call.expected()[: 1 + len(grads)], 1e-5)
    assert seen == [6 if trains else 2]


def test_grouped_heads_take_a_bias_with_flat_heads():
    call = Call("tensor", "none", 0, heads=(2, 3))
    out = memory_efficient_attention(*call.tensors[:3], call.tensors[3].flatten(1, 2), scale=call.scale)
    assert_close([out], call.expected()[:1], 1e-5)


def test_a_caches_unused_keys_may_hold_anything():
    call = Call("padded", "bottom right", 3)
    expected = call.expected()
    for tensor in call.tensors[1:]:
        tensor.unflatten(1, (-1, call.padding))[:, :, -1] = math.nan
    assert_close(call.results(fmha), expected, 1e-5)


def test_tensor_lists_are_joined_and_split():
    torch.manual_seed(0)
    queries = [torch.randn(2, 3, 2, 8), torch.randn(1, 5, 2, 8)]
    keys, values = ([torch.randn(2, 4, 2, 8), torch.randn(1, 2, 2, 8)] for _ in range(2))
    bias, q, k, v = BLOCKS.from_tensor_lists_qkv(queries, keys, values)
    outs = bias.split_queries(memory_efficient_attention(q, k, v, bias))
    for out, *qkv in zip(outs, queries, keys, values, strict=True):
        expected = reference.attention(*(x.transpose(1, 2) for x in qkv))[0].transpose(1, 2)
        assert_close([out], [expected], 1e-5)
    assert all(map(torch.equal, bias.split_kv(k), keys))

    bias, joined = BLOCKS.from_tensor_list(queries)
    assert all(map(torch.equal, bias.make_causal().to("cpu").split(joined), queries))
    assert bias.q_seqinfo.seqstart.tolist() == bias.q_seqinfo.seqstart_py == [0, 3, 6, 11]
    assert (bias.k_seqinfo.max_seqlen, list(bias.k_seqinfo.intervals())) == (5, [(0, 3), (3, 6), (6, 11)])


def test_dropout_keeps_the_mean():
    torch.manual_seed(0)
    zeros, ones = torch.zeros(1, 256, 2, 8), torch.ones(1, 256, 2, 8)
    out = memory_efficient_attention(zeros, zeros, ones, p=0.5)
    assert abs(out.mean() - 1) < 0.02 and 0.05 < out.std() < 0.08  # A mean of 256 draws of 0 or 2.


def test_the_forward_alone_builds_no_graph():
    call = Call("whole", "causal", 0)
    leaves = [x.requires_grad_() for x in call.tensors]
    op = ops.MemoryEfficientAttentionFlashAttentionOp[0]
    out = ops.memory_efficient_attention_forward(*leaves, ops.LowerTriangularMask(), scale=call.scale, op=op)
    assert not out.requires_grad
    assert_close([out], call.expected()[:1], 1e-5)


def test_the_operators_that_dinov2_imports_with_it():
    torch.manual_seed(0)
    x, source, gain = (torch.randn(*shape, requires_grad=True) for shape in ((4, 3, 5), (2, 3, 5), (5,)))
    rows = torch.tensor([3, 0])
    target = x.clone()
    actual = ops.scaled_index_add(target, rows, source, scaling=gain, alpha=0.5)
    expected = x + torch.einsum("rb,rmd->bmd", torch.eye(4)[rows], 0.5 * gain * source)
    assert actual is target
    results = [(y, *torch.autograd.grad(y.square().sum(), (x, source, gain))) for y in (actual, expected)]
    assert_close(*results, 1e-6)
    joined = ops.index_select_cat([x.flatten(1), source[0]], [rows, rows[1:]])
    assert torch.equal(joined, torch.cat([x[3].flatten(), x[0].flatten(), source[0, 0]]))
    assert torch.equal(ops.unbind(x, 1)[2], x[:, 2])


X = torch.zeros(1, 6, 2, 8)
GROUPED = torch.zeros(1, 6, 2, 3, 8)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (UnsupportedCall, "op=", lambda: memory_efficient_attention(X, X, X, op=(int, None))),
        (
            UnsupportedCall,
            "output_dtype",
            lambda: memory_efficient_attention(X, X, X, output_dtype=torch.half),
        ),
        (UnsupportedCall, "materialize", lambda: memory_efficient_attention(X, X, X, ops.AttentionBias())),
        (InvalidArguments, "layout", lambda: memory_efficient_attention(X, X[0], X[0])),
        (
            InvalidArguments,
            "expand",
            lambda: memory_efficient_attention(GROUPED, *[GROUPED.transpose(2, 3)] * 2),
        ),
        (InvalidArguments, "torch.bool", lambda: memory_efficient_attention(X, X, X, torch.ones(6, 6) > 0)),
        (InvalidArguments, "builtins.str", lambda: memory_efficient_attention(X, X, X, "causal")),
        (InvalidArguments, "layout", lambda: memory_efficient_attention(X, X, X, torch.zeros(2, 6, 6))),
        (
            InvalidArguments,
            "7 queries",
            lambda: memory_efficient_attention(X, X, X, BLOCKS.from_seqlens([3, 4])),
        ),
        (
            InvalidArguments,
            "9 keys",
            lambda: memory_efficient_attention(X, X, X, BLOCKS.from_seqlens([6], [9])),
        ),
        (
            InvalidArguments,
            "one batch row",
            lambda: memory_efficient_attention(*[X[0]] * 3, BLOCKS.from_seqlens([2])),
        ),
        (InvalidArguments, "one for each", lambda: BLOCKS.from_seqlens([3, 4], [7])),
        (InvalidArguments, "below 0", lambda: BLOCKS.from_seqlens([3, -1])),
        (InvalidArguments, "integers", lambda: BLOCKS.from_seqlens([1.5])),
        (InvalidArguments, "window_size=0", lambda: BLOCKS.from_seqlens([3]).make_local_attention(0)),
        (InvalidArguments, "split_kv", lambda: BLOCKS.from_seqlens([6], [2]).split(X)),
        (
            InvalidArguments,
            "kv_padding",
            lambda: biases.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5]),
        ),
    ],
)
def test_bad_calls_name_the_cause(error, message, call):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.slow
@pytest.mark.parametrize("built_inside", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        ("whole", "two-sided"),
        ("tensor", "causal"),
        ("blocks", "causal"),
        ("cross blocks", "local"),
        ("padded", "none"),
    ],
    ids=", ".join,
)
def test_it_compiles_whole(kind, built_inside):
    torch.compiler.reset()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(q, k, v, bias, scale):
        if built_inside and kind[0] != "tensor":
            bias = call.bias(biases)
        return memory_efficient_attention(q, k, v, bias, scale=scale)

    for seed, heads in enumerate([(2,), (2,), (2, 2)]):
        call = Call(*kind, seed, heads=heads)
        assert_close(call.results(fmha, attend), call.expected(), 1e-5)


@pytest.mark.parametrize("edit", ["in place", "tensor", "info"])
def test_a_decoding_loop_may_edit_its_bias(edit):
    padded = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 2, 1, 8), torch.randn(2, 1, 16, 1, 8)
    bias, later = (padded([1, 1], 8, used, device="cpu") for used in ([3, 4], [4, 5]))
    memory_efficient_attention(q, k, v, bias)
    if edit == "in place":
        bias.k_seqinfo.seqlen.add_(1)
    elif edit == "tensor":
        bias.k_seqinfo.seqlen = later.k_seqinfo.seqlen
    else:
        bias.k_seqinfo = later.k_seqinfo
    rows = []
    for row, used in enumerate([slice(0, 4), slice(8, 13)]):
        rows.append(
            (k[0, used, 0].double() @ q[0, row, 0].double() / 8**0.5).softmax(0) @ v[0, used, 0].double()
        )
    for same in (bias, bias.to("cpu")):
        out = memory_efficient_attention(q, k, v, same)
        assert reference.relative_error(out[0, :, 0], torch.stack(rows)) < 1e-5


def test_a_bias_follows_its_window():
    local, blocks = (
        biases.LocalAttentionFromBottomRightMask(1, 1),
        BLOCKS.from_seqlens([4]).make_local_attention(3),
    )
    local.window_left, local.window_right, blocks._window_size = 0, 0, 1
    q, k, v = torch.randn(3, 1, 4, 1, 8)
    for bias in (local, blocks):
        assert reference.relative_error(memory_efficient_attention(q, k, v, bias), v.double()) < 1e-6
