"""`triton` against float64, and against the errors of torch's own kernels."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

from attention_dispatch import masks
from tests.mask_examples import KINDS, example
from tests.provider_checks import check, errors, expected, inputs, results, run

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_kernels")]
BF16 = torch.bfloat16


def packed_keep(length):
    ids = torch.arange(length, device="cuda") // 301
    return (ids[:, None] == ids).tril()


@pytest.mark.parametrize("mask", ["none", "causal", "keys", "packed", "bias"])
@pytest.mark.parametrize("dtype, dim", [(BF16, 128), (torch.float16, 64)])
def test_errors_are_within_twice_those_of_torchs_kernels(family, dtype, dim, mask):
    q, k, v = inputs(2, 4, 1096, 1096, dim, dtype, "cuda")
    keep = bias = None
    if mask == "keys":
        keep = torch.rand(2, 1, 1, 1096, device="cuda") < 0.7
    elif mask == "packed":
        keep = packed_keep(1096)
    elif mask == "bias":
        bias = torch.randn(1, 4, 1096, 1096, device="cuda").to(dtype).requires_grad_()
    given, causal, leaves = keep if bias is None else bias, mask == "causal", dict(q=q, k=k, v=v, bias=bias)
    wanted = expected(q, k, v, keep=keep, bias=bias, causal=causal)
    ours = errors(results(run("triton", q, k, v, given, is_causal=causal), None, leaves), wanted)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if given is None else SDPBackend.EFFICIENT_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, given, is_causal=causal)
    torchs = errors(results(out, None, leaves), wanted)
    assert all(ours[name] <= 2 * torchs[name] for name in wanted), (ours, torchs)


def relaid(x, draw):
    layout = draw.choice(["plain", "blhd", "lbhd", "fused", "offset", "every other"])
    x = x.detach()
    if layout == "blhd":
        x = x.transpose(1, 2).contiguous().transpose(1, 2)
    elif layout == "lbhd":
        x = x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3)
    elif layout == "fused":
        x = torch.stack([x.transpose(1, 2)] * 3, 2)[:, :, 1].transpose(1, 2)
    elif layout == "offset":
        x = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    elif layout == "every other":
        x = torch.stack([x, x], -1)[..., 0]
    return x.requires_grad_()


@pytest.mark.parametrize("provider", ["triton", "fp8"])
@pytest.mark.parametrize("seed", range(36))
def test_drawn_shapes_strides_and_masks(family, provider, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = draw.choice([1, 3]), draw.choice([1, 2, 5]), draw.choice([1, 1, 4])
    q_len, k_len = (draw.choice([draw.randint(1, 70), draw.randint(71, 1500), 256]) for _ in range(2))
    qkv = inputs(batch, kv_heads * group, q_len, k_len, 128, BF16, "cuda", kv_heads=kv_heads)
    mask = keep = None
    if seed % 12 < len(KINDS):
        sizes = batch, kv_heads * group, q_len, k_len
        mask, keep = example(KINDS[seed % 12], draw, *sizes, draw.choice(["cpu", "cuda"]))
        mask = draw.choice([mask, keep.cuda()])
    causal, lse = draw.random() < 0.3, draw.random() < 0.3
    check(provider, *[relaid(x, draw) for x in qkv], mask, keep=keep, causal=causal, lse=lse)


@pytest.mark.parametrize("dim, value_dim", [(40, 40), (72, 64), (160, 256), (20, 100)])
def test_odd_head_sizes(dim, value_dim):
    check("triton", *inputs(2, 3, 200, 333, dim, BF16, "cuda", value_dim=value_dim), causal=True)


@pytest.mark.parametrize("form", ["keep", "key bias", "bias"])
def test_head_size_256_with_masks_and_grouped_heads(form):
    keep = packed_keep(700) if form == "keep" else None
    rows = 1 if form == "key bias" else 700
    bias = None if form == "keep" else torch.randn(1, 4, rows, 700, device="cuda").to(BF16).requires_grad_()
    qkv = inputs(2, 4, 700, 700, 256, BF16, "cuda", kv_heads=2)
    check("triton", *qkv, keep if bias is None else bias, keep=keep, bias=bias, softcap=30.0, lse=True)


@pytest.mark.parametrize("form", ["none", "causal", "keep", "bias"])
@pytest.mark.parametrize("dim, value_dim", [(512, 512), (264, 328), (192, 128), (136, 72)])
def test_the_forward_on_keys_in_parts(dim, value_dim, form):
    """There are more blocks than multiprocessors, so that the last wave is split, or drawn from a counter."""
    qkv = inputs(1, 6, 3001, 3001, dim, BF16, "cuda", kv_heads=2, value_dim=value_dim, grad=False)
    keep = packed_keep(3001) if form == "keep" else None
    bias = torch.randn(1, 1, 3001, 3001, device="cuda").to(BF16) if form == "bias" else None
    features = {"causal": form == "causal", "sinks": torch.randn(6, device="cuda"), "lse": True}
    softcap = 30.0 if form == "bias" else None
    check("triton", *qkv, keep if bias is None else bias, keep=keep, bias=bias, softcap=softcap, **features)


@pytest.mark.parametrize("form", ["bands", "keep"])
@pytest.mark.parametrize(
    "dim, value_dim, dtype",
    [
        (256, 256, BF16),
        (192, 128, torch.float16),
        (160, 192, torch.float16),
        (512, 512, BF16),
        (264, 328, BF16),
    ],
)
def test_the_backward_of_wide_heads(dim, value_dim, dtype, form):
    for q_len, k_len in (700, 700), (130, 901), (901, 300), (1, 333):
        qkv = inputs(2, 4, q_len, k_len, dim, dtype, "cuda", kv_heads=2, value_dim=value_dim)
        distance = (torch.arange(k_len) - torch.arange(q_len)[:, None]).cuda()
        if form == "bands":
            check("triton", *qkv, lse=True)
            check("triton", *qkv, causal=True, lse=True)
            check(
                "triton",
                *qkv,
                masks.sliding_window(150, 7),
                keep=(distance >= -150) & (distance <= 7),
                lse=True,
            )
            continue
        by_head = packed_keep(901)[:q_len, :k_len] & (torch.rand(1, 4, 1, k_len, device="cuda") < 0.9)
        for keep in by_head, by_head[:, :1], torch.rand(2, 1, 1, k_len, device="cuda") < 0.7:
            check("triton", *qkv, keep, keep=keep, lse=True)


@pytest.mark.parametrize("batch, length", [(1, 300), (4, 1100), (10, 1300)])
def test_a_wide_group_of_heads_is_cut_into_shares_while_the_gpu_has_room(batch, length):
    qkv = inputs(batch, 6, length, length, 256, BF16, "cuda", kv_heads=1)
    keep = torch.rand(1, 6, 1, length, device="cuda") < 0.7
    check("triton", *qkv, causal=True, lse=True)
    check("triton", *qkv, keep, keep=keep, lse=True)


@pytest.mark.parametrize("dim, k_len", [(64, 520), (64, 517), (80, 520), (256, 520)])
def test_training_under_a_fixed_bias_as_large_as_the_scores(dim, k_len):
    """No tiles are made for it, so the kernels themselves find the keys that it hides."""
    keep = packed_keep(600)[:, :k_len]
    keep[5] = False
    bias = torch.randn(2, 4, 600, k_len, device="cuda").to(BF16)
    given = bias.masked_fill(~keep, torch.finfo(BF16).min)
    qkv = inputs(2, 4, 600, k_len, dim, BF16, "cuda", kv_heads=2)
    check("triton", *qkv, given, keep=keep, bias=bias, lse=True)


@pytest.mark.parametrize("bias_heads", [1, 4])
@pytest.mark.parametrize("length, dim, dtype", [(49, 32, torch.float16), (400, 64, BF16)])
def test_a_fixed_bias_on_small_heads_with_hidden_keys_and_rows(length, dim, dtype, bias_heads):
    keep = packed_keep(length)
    keep[5] = False
    bias = torch.randn(1, bias_heads, length, length, device="cuda").to(dtype)
    given = bias.masked_fill(~keep, torch.finfo(dtype).min)
    # float16's minimum is an ordinary number in a row that has nothing higher.
    means = {"bias": given} if dtype == torch.float16 else {"keep": keep, "bias": bias}
    check("triton", *inputs(2, 4, length, length, dim, dtype, "cuda"), given, **means, lse=True)


def test_float32():
    keep = packed_keep(400)
    check("triton", *inputs(1, 2, 400, 400, 64, torch.float32, "cuda"), keep, keep=keep, lse=True)


@pytest.mark.parametrize("provider", ["triton", "fp8"])
def test_softcap_and_sinks(family, provider):
    sinks = torch.randn(4, device="cuda", requires_grad=True)
    qkv = inputs(2, 4, 300, 500, 128, BF16, "cuda")
    check(provider, *qkv, softcap=2.0, sinks=sinks, scale=0.1, causal=True, lse=True)


@pytest.mark.parametrize("shape", [(1, 4, 300, 304), (2, 1, 1, 304)])
@pytest.mark.parametrize("trained", [False, True])
def test_a_bias_with_a_structured_mask(shape, trained):
    bias = torch.randn(shape, device="cuda").to(BF16).requires_grad_(trained)
    ids = torch.arange(304) // 100
    mask = masks.documents(ids[:300], ids) & bias
    check("triton", *inputs(2, 4, 300, 304, 128, BF16, "cuda"), mask, keep=ids[:300, None] == ids, bias=bias)


@pytest.mark.parametrize("provider", ["triton", "fp8"])
@pytest.mark.parametrize("form", ["odd keys", "odd start", "transposed", "by row", "float32"])
def test_biases_that_are_not_aligned_pairs_of_halves(provider, form):
    k_len = 303 if form == "odd keys" else 304
    bias = torch.randn(2, 4, 300, k_len, device="cuda").to(torch.float32 if form == "float32" else BF16)
    if form == "odd start":
        bias = torch.cat([bias.new_zeros(1), bias.flatten()])[1:].view(bias.shape)
    elif form == "transposed":
        bias = bias.mT.contiguous().mT
    elif form == "by row":
        bias = bias[..., :1]
    check(provider, *inputs(2, 4, 300, k_len, 128, BF16, "cuda", grad=False), bias, bias=bias, lse=True)


def test_a_block_mask():
    ids = torch.arange(1000, device="cuda") // 301
    block_mask = create_block_mask(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), None, None, 1000, 1000)
    check("triton", *inputs(2, 4, 1000, 1000, 128, BF16, "cuda"), block_mask, keep=packed_keep(1000))


def test_dropout_matches_the_reference_under_its_own_draws():
    q, k, v = inputs(2, 3, 300, 128, 128, BF16, "cuda")
    identity = torch.eye(128).to(v).expand_as(v).contiguous()
    torch.manual_seed(1)
    survives = run("triton", q, k, identity, dropout_p=0.3) != 0
    assert abs(survives.float().mean() - 0.7) < 0.01
    torch.manual_seed(1)
    actual = results(run("triton", q, k, v, dropout_p=0.3), None, dict(q=q, k=k, v=v))
    q, k, v = (x.detach().double().requires_grad_() for x in (q, k, v))
    wanted = results(((q @ k.mT / 128**0.5).softmax(-1) * survives / 0.7) @ v, None, dict(q=q, k=k, v=v))
    assert max(errors(actual, wanted).values()) < torch.finfo(BF16).eps
