"""`flex`. Small CPU calls ask only its `mask_mod`, so the block lists have tests of their own."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask

from attention_dispatch import attention_dispatch, masks
from attention_dispatch.backends import flex
from attention_dispatch.backends.lowering import flex_blocks, flex_mods
from attention_dispatch.masks.parts import split
from attention_dispatch.request import Request
from tests.backends.checks import check, inputs, reason

pytestmark = pytest.mark.slow


LENGTH = 420
ROWS, KEYS = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
IDS = torch.stack([KEYS // 260, KEYS // 100])
KEPT = torch.stack([KEYS >= 130, KEYS % 7 > 0])
BLOCKS = torch.tensor([[True, False], [False, True]])
# Each mask, with what it keeps.
MASKS = {
    "window": (masks.sliding_window(300, 5), (KEYS >= ROWS - 300) & (KEYS <= ROWS + 5)),
    "key mask": (masks.causal() & KEPT[:, None, None], (KEYS <= ROWS) & KEPT[:, None, None]),
    "documents": (masks.documents(IDS), IDS[:, None, :, None] == IDS[:, None, None]),
    "union": (
        masks.prefix_lm([3]) | masks.block_sparse(BLOCKS, 256) | masks.packed([0, 200, 300]),
        (KEYS <= ROWS) | (ROWS // 256 == KEYS // 256) | ((ROWS >= 200) & (KEYS < 300)),
    ),
}


def request_for(mask):
    return Request(*inputs(LENGTH), 1.0, *split(mask, False, LENGTH, LENGTH))


@pytest.mark.parametrize("name", MASKS)
def test_masks(name):
    mask, keep = MASKS[name]
    check("flex", inputs(LENGTH, kv_heads=1), mask, keep=keep, return_lse=True)


@pytest.mark.parametrize("name", MASKS)
def test_block_lists_are_those_of_torch(name, monkeypatch):
    monkeypatch.setattr(flex_blocks, "_CHUNK_SCORES", 1)
    mask, keep = MASKS[name]
    keep = keep.expand(2, 1, LENGTH, LENGTH)
    expected = create_block_mask(lambda b, h, i, j: keep[b, 0, i, j], 2, 1, LENGTH, LENGTH, "cpu")
    with torch.inference_mode():  # Other tests' lists are not reused.
        built = flex_blocks.block_mask(request_for(mask), fused=True)
    assert (built.to_dense() == expected.to_dense()).all()
    assert (built.full_kv_num_blocks == expected.full_kv_num_blocks).all()


def test_only_masks_that_cannot_change_are_analysed_once():
    def is_kept(mask):
        first, second = (flex_blocks.block_mask(request_for(mask), fused=True) for _ in range(2))
        return first is second

    given = create_block_mask(lambda b, h, i, j: j <= i, 1, 1, LENGTH, LENGTH, "cpu")
    assert flex_blocks.block_mask(request_for(given), fused=True) is given
    assert is_kept(masks.causal()) and is_kept(masks.documents(IDS))
    assert not is_kept(KEPT[:, None, None])


def test_score_mod_comes_between_softcap_and_the_mask():
    q, k, v = (x.float() for x in inputs())
    bias = torch.randn(2, 1, 24, generator=torch.Generator().manual_seed(0))
    out = attention_dispatch(
        q, k, v, bias, softcap=2.0, score_mod=lambda s, b, h, i, j: s * (h + 2), provider="flex"
    )
    scores = 2 * torch.tanh(q @ k.mT / 4 / 2) * torch.tensor([2, 3])[:, None, None] + bias
    torch.testing.assert_close(out, scores.softmax(-1) @ v)


@pytest.mark.parametrize(
    "value, dtype", [(-65504, torch.float16), (-1e30, torch.bfloat16), (-3e38, torch.float32)]
)
def test_a_row_of_hugely_negative_bias_reaches_the_kernel_near_zero(value, dtype, monkeypatch):
    monkeypatch.setattr(flex_mods, "_CHUNK_SCORES", 500)
    bias = torch.where(torch.arange(24) < 9, value, 0).to(dtype)  # The first rows see nothing else.
    q, k, v = (x.float() * 0.1 for x in inputs())
    request = Request(q, k, v, 1.0, *split(bias, True, 24, 24))
    modify = flex_mods.score_mod(request, flex_mods.row_shift(request))
    rows, zero = torch.arange(24), torch.tensor(0)
    assert not modify(torch.zeros(24), zero, zero, rows, rows).any()
    check("flex", (q, k, v), bias, bias=bias, is_causal=True, return_lse=True)


def test_a_fake_call_leaves_nothing_for_a_real_one():
    request = request_for(masks.sliding_window(77))
    with FakeTensorMode():
        flex_blocks.block_mask(request, fused=True)
    assert type(flex_blocks.block_mask(request, fused=True).kv_indices) is torch.Tensor


def test_more_kinds_of_call_than_dynamo_keeps():
    with torch._dynamo.config.patch(recompile_limit=1):
        for shape in ((24, 24), (2, 1, 1, 24)):
            keep = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 0.5
            check("flex", inputs(), keep, keep=keep)


def test_the_first_long_shapes_keep_static_graphs_and_the_rest_share_a_dynamic_one(monkeypatch):
    built, ran = [], []

    def backend(graph, example_inputs):
        dynamic = any(isinstance(x, torch.SymInt) for x in example_inputs)
        built.append(dynamic)
        return lambda *args: ran.append(dynamic) or graph(*args)

    compile_with = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: compile_with(f, **options | {"backend": backend})
    )
    monkeypatch.setattr(flex, "_slots", functools.cache(flex._slots.__wrapped__))
    monkeypatch.setattr(flex, "LONG_ROWS", 20)
    monkeypatch.setattr(flex, "MOST_SHAPES", 2)

    def is_dynamic_at(length):
        ran.clear()
        check("flex", inputs(length))
        return ran[-1]

    short, long, past_the_limit = (9, 10, 11), (21, 22), (23, 24)
    assert [is_dynamic_at(length) for length in short] == [False, True, True]
    for _ in range(2):
        assert not any(map(is_dynamic_at, long))
        assert all(map(is_dynamic_at, past_the_limit))
    assert built == [False, True, False, False]


def test_declines_what_it_would_drop(monkeypatch):
    slope = torch.ones(2, requires_grad=True)
    assert "dropout" in reason("flex", inputs(), dropout_p=0.1)
    assert "no backward" in reason("flex", inputs(grad=True))
    assert "no backward" in reason("flex", inputs(), score_mod=lambda s, b, h, i, j: s * slope[h])
    monkeypatch.setattr(flex, "UNFUSED_CPU_SCORES", 0)
    assert "log-sum-exp" in reason("flex", inputs(), return_lse=True)


def test_the_fused_cpu_kernel(monkeypatch):
    from torch._inductor.kernel.flex.flex_cpu import check_cpu_supported

    if not check_cpu_supported():
        pytest.skip("flex's CPU kernel needs AVX2")
    monkeypatch.setattr(flex, "UNFUSED_CPU_SCORES", 0)
    mask, keep = MASKS["documents"]
    q = inputs(LENGTH)[0]
    check(
        "flex",
        (q, q, q),
        mask & masks.sliding_window(200),
        keep=keep & (KEYS <= ROWS) & (KEYS >= ROWS - 200),
        scale=0.1,
    )
