"""The portable exact kernels against float64: output, log-sum-exp and every gradient."""

import math
import random

import pytest
import torch

from attention_dispatch.kernels.ops import families, passes
from attention_dispatch.kernels.portable import backward, forward, tiling
from attention_dispatch.kernels.portable.tiling import Tiling, Tilings
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from tests import reference
from tests.reference import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on infinities that are meant.

# Half types lose one rounding of the weights and one of the result. float32 adds its exponentials' error.
TOLERANCE = {torch.float16: 2**-10, torch.bfloat16: 2**-7, torch.float32: 2**-18}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs(device, q_len=70, k_len=150, *, batch=1, heads=2, kv_heads=None, dims=(32, 32), dtype=torch.half):
    kv_heads = kv_heads or heads
    shapes = (heads, q_len, dims[0]), (kv_heads, k_len, dims[0]), (kv_heads, k_len, dims[1])
    return [torch.randn(batch, *shape).to(device, dtype) for shape in shapes]


def problem_of(q, k, v, *, keep=None, bias=None, scale=None, raw=False, **features):
    tiles = None if raw or (keep is None and bias is None) else from_dense(keep, bias, q.shape[2], k.shape[2])
    features["keep"] = keep if raw else None
    return Problem(
        q, k, v, q.shape[3] ** -0.5 if scale is None else scale, tiles=tiles, bias=bias, **features
    )


def visible(problem, keep):
    rows, keys = (torch.arange(x.shape[2], device=x.device) for x in (problem.query, problem.key))
    in_band = problem.band.keeps(rows[:, None], keys)
    return in_band if keep is None else in_band & keep


def dropout_factors(problem):
    """What dropout multiplies each weight by, read off forwards whose values are identity matrices."""
    q, k = torch.zeros_like(problem.query), problem.key
    k_len, width = k.shape[2], problem.value.shape[3]
    identity = torch.eye(k_len, math.ceil(k_len / width) * width).to(k)
    parts = []
    for columns in identity.split(width, 1):
        v = columns.expand(*k.shape[:2], -1, -1).contiguous()
        probe = Problem(q, k, v, 1.0, dropout_p=problem.dropout_p, seed=problem.seed)
        parts.append(forward.forward(probe, False)[0])
    return (torch.cat(parts, 3)[..., :k_len] != 0).double() / (1 - problem.dropout_p)


def expected_of(problem, keep, leaves):
    q, k, v, *bias = leaves
    features = {name: getattr(problem, name) for name in ("scale", "softcap", "sinks")}
    features.update(keep=visible(problem, keep), bias=bias[0] if bias else None)
    if not problem.dropout_p:
        return reference.attention(q, k, v, **features)
    weights, lse = reference.attention(q, k, torch.eye(k.shape[2]).to(k)[None, None], **features)
    return weights * dropout_factors(problem) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1), lse


def check(q, k, v, *, keep=None, with_grad_lse=False, slack=1, **features):
    problem = problem_of(q, k, v, keep=keep, **features)
    given = [x for x in (q, k, v, problem.bias) if x is not None]
    leaves = [x.double().requires_grad_() for x in given]
    expected_out, expected_lse = expected_of(problem, keep, leaves)
    grad_out = torch.randn(expected_out.shape).to(q)
    grad_lse = torch.randn(expected_lse.shape).to(q.device) if with_grad_lse else None
    seen = expected_lse > -math.inf
    loss = (expected_out * grad_out).sum() + ((expected_lse * grad_lse)[seen].sum() if with_grad_lse else 0)
    expected_grads = torch.autograd.grad(loss, leaves)

    assert not (forward.decline(problem) or backward.decline(problem, bias_grad=True, deterministic=True))
    out, lse = forward.forward(problem, True)
    by_key = problem.bias is not None and problem.bias.shape[3] > 1
    grads = backward.backward(problem, out, lse, grad_out, grad_lse, bias_grad=by_key)
    if problem.bias is not None and not by_key:
        settings = passes.Settings(
            (), problem.band, problem.scale, problem.softcap, problem.dropout_p, None, -1
        )
        tensors = q, k, v, problem.bias, problem.sinks, problem.seed, None, None, out, lse, grad_out, grad_lse
        whole = passes.Backward(settings, True, False, True).on(
            families.named("portable"), problem.tiles, *tensors
        )
        grads = grads._replace(bias=whole[3])

    tolerance = TOLERANCE[q.dtype] * slack
    assert relative_error(out, expected_out) < tolerance
    assert torch.equal(lse > -math.inf, seen)
    assert relative_error(lse[seen], expected_lse[seen]) < TOLERANCE[torch.float32]
    assert not out[~seen].any() and not grads.query[~seen].any()
    delta = (expected_out * grad_out).sum(-1) - (grad_lse if with_grad_lse else 0)
    assert relative_error(grads.delta, delta) < 2 * tolerance
    actual_grads = (grads.query, grads.key, grads.value, grads.bias)
    for name, x, actual, expected in zip("qkvb", given, actual_grads, expected_grads, strict=False):
        assert (actual.shape, actual.dtype) == (x.shape, x.dtype), name
        assert relative_error(actual, expected) < tolerance, name
    for x, leaf in zip(given, leaves, strict=True):
        assert torch.equal(x.double(), leaf)


def patchy(q_len, k_len, device, batch=1, heads=1):
    """A mask with empty, full and partial tiles side by side, and an empty row."""
    kinds = (torch.arange(q_len)[:, None] // 64 + torch.arange(k_len) // 128) + torch.zeros(
        batch, heads, 1, 1
    )
    kinds = (kinds + torch.arange(batch * heads).view(batch, heads, 1, 1)) % 3
    keep = (kinds == 1) | (kinds == 0) & (torch.rand(kinds.shape) < 0.5)
    keep[:, :, q_len - 1] = False
    return keep.to(device)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("dims", [(8, 8), (40, 72), (128, 128), (256, 160)], ids=str)
def test_dtypes_and_head_sizes(device, dtype, dims):
    check(*inputs(device, 40, 70, heads=1, dims=dims, dtype=dtype))


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("dims", [(512, 512), (320, 64), (72, 400)], ids=str)
def test_heads_over_256_with_every_feature(device, monkeypatch, dims, hopper):
    if device == "cpu" or not hopper:
        monkeypatch.setattr(tiling, "on_hopper", lambda index: hopper)
    q, k, v = inputs(device, 70, 140, kv_heads=1, dims=dims)
    features = {"dropout_p": 0.2, "seed": torch.tensor([7], device=device), "softcap": 5.0}
    features |= {"bias": torch.randn(1, 1, 70, 140).to(q), "sinks": torch.randn(2, device=device)}
    check(q, k, v, keep=patchy(70, 140, device), band=Band(upper=90), with_grad_lse=True, **features)


@pytest.mark.parametrize("size", [1, 1e-12, 1e12])
def test_float32_in_three_parts_keeps_its_accuracy_and_range(device, monkeypatch, size):
    if device == "cpu":
        monkeypatch.setattr(tiling, "on_hopper", lambda index: True)
    q, k, v = inputs(device, 40, 70, kv_heads=1, dims=(40, 24), dtype=torch.float32)
    check(q * size, k / size, v * size, bias=torch.randn(1, 1, 40, 70, device=device), band=Band(upper=20))


@pytest.mark.parametrize(
    "band", [CAUSAL, Band(upper=60), Band(-3, 0), Band(-70, 40), Band(100), Band(None, -9)]
)
@pytest.mark.parametrize("lengths", [(140, 200), (200, 130)], ids=str)
def test_bands(device, band, lengths):
    check(*inputs(device, *lengths, heads=1), band=band)


@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_any_sign_of_scale(device, scale):
    check(*inputs(device), scale=scale, band=CAUSAL)


@pytest.mark.parametrize(
    "tiles",
    [Tiling(128, 128, 8, 2), Tiling(128, 32, 4, 2), Tiling(64, 64, 4, 2), Tiling(32, 32, 4, 1)],
    ids=str,
)
def test_every_shape_of_block_reads_tiles_bias_and_dropout_alike(device, monkeypatch, tiles):
    narrow = tiles._replace(rows=min(tiles.rows, 64))
    other = Tiling(16, 128, 4, 2) if tiles.rows == 32 else narrow
    monkeypatch.setattr(tiling, "choose", lambda problem: Tilings(tiles, tiles, other, narrow))
    bias = torch.randn(1, 1, 130, 260).to(device, torch.half)
    bias[..., 64:128, :128] = 0  # A tile that is not BIASED still has a gradient.
    features = {"dropout_p": 0.2, "seed": torch.tensor([7], device=device)}
    q, k, v = inputs(device, 130, 260, heads=1, dims=(16, 128))
    check(q, k, v, keep=patchy(130, 260, device), bias=bias, band=Band(-100, 200), **features)


@pytest.mark.parametrize("bias_rows", [1, 70])
def test_the_small_blocks_of_wide_float32_heads(device, monkeypatch, bias_rows):
    monkeypatch.setattr(tiling, "on_hopper", lambda index: False)
    bias = torch.randn(1, 1, bias_rows, 140, device=device)
    features = {"dropout_p": 0.2, "seed": torch.tensor([7], device=device), "softcap": 5.0}
    q, k, v = inputs(device, 70, 140, kv_heads=1, dims=(136, 160), dtype=torch.float32)
    check(q, k, v, keep=patchy(70, 140, device), bias=bias, band=Band(-50, 90), **features)


@pytest.mark.parametrize("bias_rows", [1, 70])
def test_wide_heads_on_hopper_sum_key_and_value_gradients_apart(device, monkeypatch, bias_rows):
    if device == "cpu":
        monkeypatch.setattr(tiling, "on_hopper", lambda index: True)
    bias = torch.randn(1, 1, bias_rows, 140).to(device, torch.half)
    features = {"dropout_p": 0.2, "seed": torch.tensor([7], device=device), "softcap": 5.0}
    q, k, v = inputs(device, 70, 140, kv_heads=1, dims=(256, 160))
    check(q, k, v, keep=patchy(70, 140, device), bias=bias, band=Band(upper=90), **features)


@pytest.mark.parametrize("shape", [(2, 4, 70), (2, 1, 70), (1, 4, 70), (2, 1, 1)], ids=str)
def test_masks_broadcast_under_grouped_heads(device, shape):
    keep = patchy(70, 150, device, *shape[:2])[:, :, : shape[2]]
    check(*inputs(device, batch=2, heads=4, kv_heads=2), keep=keep)


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("keys", [1, 70])
@pytest.mark.parametrize("planes", [(1, 1), (2, 1), (1, 2), (2, 2)], ids=str)
def test_bias_gradient_in_every_broadcast_shape(device, planes, rows, keys):
    q, k, v = inputs(device, 40, 70, batch=2, kv_heads=1)
    bias = torch.randn(*planes, rows, keys, device=device)
    check(q, k, v, bias=bias, sinks=torch.randn(2, device=device), with_grad_lse=True)


def test_small_bias_under_a_large_batch(device):
    check(*inputs(device, 9, 9, batch=19, heads=1), bias=torch.randn(1, 1, 9, 9, device=device))


@pytest.mark.parametrize(
    "arrange",
    [lambda x: x[..., :72], lambda x: x[..., 1:73], lambda x: x[..., ::2], lambda x: x[..., :72].mT],
    ids=["slice", "unaligned", "every other", "transposed"],
)
def test_strided_bias(device, arrange):
    bias = arrange(torch.randn(1, 1, 72, 144, device=device)).expand(1, 2, 72, 72)
    check(*inputs(device, 72, 72), bias=bias)


@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(torch.float32).min, -1e9])
def test_first_tile_hidden_by_bias(device, lowest):
    bias = torch.zeros(1, 1, 70, 150, device=device)
    bias[..., :128] = lowest
    check(*inputs(device), bias=bias)


def test_rows_wholly_at_a_huge_bias_stay_finite(device):
    q, k, v = inputs(device)
    bias = -torch.logspace(4, 38, 70, device=device)[:, None].expand(1, 1, 70, 150).contiguous()
    problem = problem_of(q, k, v, bias=bias)
    out, lse = forward.forward(problem, True)
    grads = backward.backward(problem, out, lse, torch.randn_like(out), None, bias_grad=True)
    assert all(x.isfinite().all() for x in (out, *grads))


def test_hidden_keys_do_not_leak(device):
    q, k, v = inputs(device)
    k[:, :, 100:], v[:, :, 100:] = 3e4, 3e4
    check(q, k, v, keep=torch.arange(150, device=device).view(1, 1, 1, -1) < 100)


def test_nothing_visible(device):
    check(
        *inputs(device), keep=torch.zeros(1, 1, 1, 150, dtype=torch.bool, device=device), with_grad_lse=True
    )


@pytest.mark.parametrize("softcap", [0.5, 20.0, 1e4])
def test_softcap(device, softcap):
    check(*inputs(device, 40, 70, heads=1, dtype=torch.float32), softcap=softcap, band=CAUSAL)


def test_sinks_of_any_size_and_on_empty_rows(device):
    sinks = torch.tensor([0.5, 40.0, -40.0, -math.inf], device=device)
    q, k, v = inputs(device, heads=4, kv_heads=1)
    check(q, k, v, sinks=sinks, band=Band(upper=-5), with_grad_lse=True)


def test_models_layout_and_fused_projection(device):
    fused = torch.randn(2, 70, 3, 2, 40).to(device, torch.half)
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    check(q, k, v, band=CAUSAL)
    assert forward.forward(problem_of(q, k, v), False)[0].transpose(1, 2).is_contiguous()


def test_dropout_keeps_the_right_share_independently(device):
    q, k, v = inputs(device, 128, 128, batch=2, dims=(16, 128))

    def draw(seed):
        problem = problem_of(q, k, v, dropout_p=0.3, seed=torch.tensor([seed], device=device))
        return (dropout_factors(problem) != 0).double() - 0.7

    first = draw(1)
    noise = 4.5 / first.numel() ** 0.5
    assert first.mean().abs() < noise * 0.21**0.5
    others = [draw(2), draw(1 + 2**32), first.mT]
    others += [first.roll(shift, dim) for dim in (2, 3) for shift in (1, 2, 8, 16, 32, 64)]
    for other in [*others, first.flip(0), first.flip(1)]:
        assert (first * other).mean().abs() / 0.21 < noise * 2**0.5 + 1 / 128
    assert torch.equal(first, draw(1))


def test_dropping_everything_gives_zeros(device):
    problem = problem_of(*inputs(device), dropout_p=1.0, seed=torch.tensor([1], device=device))
    out, lse = forward.forward(problem, True)
    grads = backward.backward(problem, out, lse, torch.randn_like(out), None)
    assert not any(x.any() for x in (out, *grads[:3])) and lse.isfinite().all()


@pytest.mark.parametrize("seed", range(10))
def test_random_calls(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    batch, kv_heads, group = draw.choice([(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 3)])
    heads, q_len, k_len = kv_heads * group, draw.choice([1, 63, 65, 129]), draw.choice([31, 127, 129, 257])
    dims = draw.choice([8, 24, 64]), draw.choice([16, 72])
    qkv = inputs(device, q_len, k_len, batch=batch, heads=heads, kv_heads=kv_heads, dims=dims)

    def maybe(make):
        return make() if draw.random() < 0.5 else None

    def shape():
        return [draw.choice([1, size]) for size in (batch, heads, q_len)] + [k_len]

    check(
        *(x.transpose(1, 2).contiguous().transpose(1, 2) if draw.random() < 0.5 else x for x in qkv),
        band=draw.choice([OPEN, Band(upper=k_len - q_len + 9), Band(-20, 30)]),
        keep=maybe(lambda: (torch.rand(shape()) < 0.7).to(device)),
        bias=maybe(lambda: torch.randn(shape()).to(device, torch.half)),
        softcap=maybe(lambda: 3.0),
        sinks=maybe(lambda: torch.randn(heads).to(device)),
        with_grad_lse=draw.random() < 0.5,
        **(maybe(lambda: {"dropout_p": 0.1, "seed": torch.tensor([seed], device=device)}) or {}),
    )


@pytest.fixture
def cuda(device):
    if device == "cpu":
        pytest.skip("too large for the interpreter")
    return device


@pytest.mark.gpu
@pytest.mark.parametrize("planes", [(66_000, 1), (1, 66_000)], ids=str)
def test_more_planes_than_a_grid_axis_holds(cuda, planes):
    check(*inputs(cuda, 16, 16, batch=planes[0], heads=planes[1], dims=(8, 8)))


@pytest.mark.gpu
def test_offsets_beyond_32_bits(cuda):
    storage = torch.empty(130, 2**24 + 2**20, dtype=torch.half, device=cuda)
    storage[:, :96].normal_()
    check(*(x[None, None] for x in storage[:, :96].split(32, 1)), band=CAUSAL)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_long_masked_and_biased(cuda, dtype, dim):
    q, k, v = inputs(cuda, 1100, 1300, batch=2, heads=4, kv_heads=2, dims=(dim, dim), dtype=dtype)
    check(q, k, v + 1, keep=patchy(1100, 1300, cuda, 2), bias=torch.randn(1, 4, 1100, 1300).to(q))


@pytest.mark.gpu
def test_results_repeat_bit_for_bit(cuda):
    q, k, v = inputs(cuda, 700, 900, batch=4, heads=4, kv_heads=2)
    problem = problem_of(q, k, v, bias=torch.randn(1, 1, 700, 900, device=cuda))
    grad_out = torch.randn_like(q)

    def run():
        out, lse = forward.forward(problem, True)
        return out, *backward.backward(problem, out, lse, grad_out, None, bias_grad=True, deterministic=True)

    assert all(map(torch.equal, run(), run()))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 256])
def test_float32_ignores_the_matmul_setting(cuda, monkeypatch, dim):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    check(*inputs(cuda, dims=(dim, dim), dtype=torch.float32))
