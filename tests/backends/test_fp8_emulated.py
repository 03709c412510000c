"""`fp8_emulated` against float64. test_portable_8bit.py holds a kernel against it."""

import math
import random
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attention_dispatch import attention_dispatch, explain, masks, record
from attention_dispatch.backends import native_math
from attention_dispatch.kernels.fp8 import emulated
from tests import reference
from tests.reference import relative_error


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", 1)


def inputs(q_len=130, k_len=300, *, batch=1, heads=2, kv_heads=None, dims=(64, 64), dtype=torch.bfloat16):
    kv_heads = kv_heads or heads
    shapes = (heads, q_len, dims[0]), (kv_heads, k_len, dims[0]), (kv_heads, k_len, dims[1])
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def attend(*args, qk="int8", repair_tau=-1.0, **kwargs):
    options = {"min_seq": 0, "qk": qk, "repair_tau": repair_tau}
    with record() as calls:
        result = attention_dispatch(*args, attention_kwargs=options, provider="fp8_emulated", **kwargs)
    assert [call.provider for call in calls] == ["fp8_emulated"]
    return result


def error_of(q, k, v, **options):
    return relative_error(attend(q, k, v, **options), reference.attention(q, k, v)[0])


def test_e4m3_in_float32_matches_torchs_own_type():
    values = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    assert torch.equal(emulated.decode_e4m3(torch.arange(127.0)), values)
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, -ties, (torch.rand(9999) * 2 - 1) ** 9 * 448])
    assert torch.equal(emulated.round_to_e4m3(x), x.to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("dim", [64, 128])
def test_errors_are_those_of_8_bits(dim):
    q, k, v = inputs(128, 4096, heads=1, dims=(dim, dim))
    assert 0.02 < error_of(q, k, v) < 0.05
    assert error_of(q * 3, k, v) < 0.05
    assert error_of(q, k, v + 1) < 0.01
    assert error_of(q, k + 5 * torch.randn(dim).to(k), v) < 0.05
    assert error_of(q, k, v) < error_of(q, k, v, qk="fp8") < 0.07


@pytest.mark.parametrize("lead", [4, 8, 12])
def test_one_dominant_key(lead):
    q, k, v = inputs(128, 4096, heads=1)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 5, 0] = lead
    assert error_of(q, k, v) < 0.08


def test_long_sums_do_not_drift():
    def error(k_len):
        q, k, v = inputs(16, k_len, heads=1, dims=(32, 32))
        return error_of(q, k, v + 1)

    assert error(131_072) < 2 * error(4096) < 0.01


@pytest.mark.parametrize("spread", [0.2, 1, 4])
def test_lse_is_unbiased_for_flat_and_peaked_rows(spread):
    q, k, v = inputs(256, 1024)
    lse = attend(q * spread, k, v, return_lse=True)[1]
    assert lse.dtype == torch.float32
    assert (lse - reference.attention(q * spread, k, v)[1]).mean().abs() < 0.005


def test_repair_buys_accuracy():
    q, k, v = inputs(256, 2048, dtype=torch.float32)
    q[:, :, ::64] *= 4
    off, never, partly, always = (error_of(q, k + 1, v, repair_tau=tau) for tau in (-1, 2, 0.1, 0))
    assert always < 1e-5 < partly < 0.8 * off
    assert never == pytest.approx(off, rel=1e-3)


def test_repair_misses_no_probability_at_tau():
    scores = 3 * torch.randn(1, 1, 200, 3000)
    scores[:, :, 1:] /= 9
    repaired = emulated.round_scores(scores, 0.02)[1]
    large = scores.softmax(3) >= 0.02
    assert large.sum() > 3 and repaired[large].all() and repaired.float().mean() < 0.5


HIDING = {
    "bool": lambda keep: keep[None],
    "matrix": lambda keep: keep.repeat(130, 1),
    "infinite bias": lambda keep: torch.where(keep, 0, -math.inf)[None].bfloat16(),
    "lowest bias": lambda keep: torch.where(keep, 0, torch.finfo(torch.bfloat16).min)[None].bfloat16(),
    "documents": lambda keep: masks.documents(torch.ones(1, 130, dtype=torch.long), keep[None].long()),
    "causal": lambda keep: masks.causal(),
}


@pytest.mark.parametrize("form", HIDING)
@pytest.mark.parametrize("junk", [3e4, math.nan])
def test_hidden_keys_set_neither_scale_nor_mean(form, junk):
    q, k, v = inputs()
    mask = HIDING[form](torch.arange(300) < 200)
    before = attend(q, k, v, mask)
    k[:, :, 200:], v[:, :, 200:] = junk, junk
    assert torch.equal(attend(q, k, v, mask), before)


def test_zeros_and_extremes_stay_finite():
    q, k, v = inputs()
    q[:, :, :64], v[..., 3], v[:, :, 128:256] = 0, 0, 0
    assert error_of(q, k, v) < 0.05
    for tau in (-1, 0.1):
        assert attend(q * 1e4, k * 1e4, v, repair_tau=tau).isfinite().all()
    bias = -torch.logspace(4, 38, 130)[:, None].requires_grad_()
    out = attend(q.requires_grad_(), k, v, bias)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, bias))))


@pytest.mark.parametrize("which", range(3))
def test_a_nan_reaches_the_output(which):
    qkv = inputs()
    qkv[which][0, 0, 7, 0] = math.nan
    out = attend(*qkv)
    assert out[0, 0, 7].isnan().any() and out[0, 1].isfinite().all()


@pytest.mark.parametrize("seed", range(16))
def test_random_calls_with_gradients(seed, small_chunks):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kv_heads, group = draw.choice([(1, 1), (2, 1), (2, 2)])
    sizes = 2, kv_heads * group, draw.choice([63, 130, 257]), draw.choice([127, 129, 300])
    dims, dtype = draw.choice([(40, 72), (64, 64)]), draw.choice([torch.half, torch.bfloat16, torch.float32])
    qkv = inputs(*sizes[2:], batch=2, heads=sizes[1], kv_heads=kv_heads, dims=dims, dtype=dtype)
    shapes = [[draw.choice([1, size]) for size in sizes[:3]] + [sizes[3]] for _ in range(2)]
    structure = draw.choice(
        [masks.causal("bottom_right"), masks.sliding_window(90, 40), masks.prefix_lm([9, 99])]
    )
    structure &= torch.rand(shapes[0]) < 0.8
    given = [*qkv, torch.randn(shapes[1]).to(dtype), torch.randn(sizes[1]) + 3][: draw.choice([3, 4, 5])]
    features = {"softcap": draw.choice([None, 4.0]), "scale": draw.choice([None, -0.1])}
    tau = draw.choice([-1, -1, 0.2])

    q, k, v, bias, sinks = (*(leaves := [x.double().requires_grad_() for x in given]), None, None)[:5]
    keep = structure.to_dense(*sizes[2:])
    expected, expected_lse = reference.attention(q, k, v, keep=keep, bias=bias, sinks=sinks, **features)
    q, k, v, bias, sinks = (*[x.requires_grad_() for x in given], None, None)[:5]
    mask = structure if bias is None else structure & bias
    out, lse = attend(
        q, k, v, mask, enable_gqa=True, sinks=sinks, return_lse=True, repair_tau=tau, **features
    )

    seen = expected_lse > -math.inf
    assert out.dtype == dtype and relative_error(out, expected) < 0.05
    assert torch.equal(lse > -math.inf, seen) and not out[~seen].any()
    assert (lse - expected_lse)[seen].abs().max() < 0.1
    grad_out, grad_lse = torch.randn_like(out), torch.randn_like(lse) + 1
    grads = torch.autograd.grad((out, lse), given, (grad_out, grad_lse))
    expected_grads = torch.autograd.grad(
        (expected, expected_lse), leaves, (grad_out.double(), grad_lse.double())
    )
    for grad, expected_grad in zip(grads, expected_grads, strict=True):
        assert relative_error(grad, expected_grad) < 0.08
    assert not grads[0][~seen].any()
    assert all(torch.equal(x.double(), leaf) for x, leaf in zip(given, leaves, strict=True))


@pytest.mark.parametrize("tau", [-1, 0.1])
def test_chunks_change_nothing(monkeypatch, tau):
    qkv = inputs(300, dtype=torch.float32)
    whole = attend(*qkv, is_causal=True, repair_tau=tau)
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", 1)
    assert relative_error(attend(*qkv, is_causal=True, repair_tau=tau), whole) < 1e-3


def test_backward_replays_the_dropout(small_chunks):
    q, k, _ = inputs(200, 64, heads=1)
    v = torch.eye(64).to(q)[None, None].requires_grad_()
    weights = attend(q, k, v, dropout_p=0.25)
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    expected = reference.attention(q, k, v)[0] * (weights != 0) / 0.75
    assert relative_error(weights, expected) < 0.05
    grad_out = torch.randn_like(weights)
    assert (
        relative_error(torch.autograd.grad(weights, v, grad_out)[0], expected.mT @ grad_out.double()) < 0.05
    )


def test_no_tensor_grows_with_the_square_of_the_length(small_chunks):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    length, saved = 1024, []
    qkv = [x.requires_grad_() for x in inputs(length, length, heads=1, dims=(8, 8))]
    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            out = attend(*qkv, masks.prefix_lm([100]))
        out.sum().backward()
    assert largest.size <= 64 * length and sum(saved) <= 64 * length


def test_second_backward_names_native_math():
    q, k, v = inputs()
    (grad,) = torch.autograd.grad(attend(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="native_math"):
        grad.sum().backward()


def test_what_it_passes_on():
    q, k, v = inputs()

    def choice(*args, min_seq=0, **kwargs):
        return explain(*args, attention_kwargs={"min_seq": min_seq}, provider="fp8_emulated", **kwargs)

    assert choice(q, k, v, min_seq=130).provider == "fp8_emulated" != choice(q, k, v, min_seq=131).provider
    assert "float64" in choice(q.double(), k.double(), v.double()).declined["fp8_emulated"]
    assert "score_mod" in choice(q, k, v, score_mod=lambda score, *_: score).declined["fp8_emulated"]


def test_compiles_whole(small_chunks):
    def layer(q, k, v):
        options = {"min_seq": 0}
        return attention_dispatch(q, k, v, is_causal=True, attention_kwargs=options, provider="fp8_emulated")

    qkv = [x.requires_grad_() for x in inputs(128, dtype=torch.float32)]
    out, expected = torch.compile(layer, fullgraph=True, backend="aot_eager")(*qkv), layer(*qkv)
    assert relative_error(out, expected) < 1e-5
    for pair in zip(*(torch.autograd.grad(x.square().sum(), qkv) for x in (out, expected)), strict=True):
        assert relative_error(*pair) < 1e-5


def test_runs_without_triton():
    script = """
import sys; sys.modules["triton"] = None
import torch, attention_dispatch as ad
q = torch.randn(1, 1, 8, 8)
with ad.attention_provider("fp8_emulated", min_seq=0, fallback="error"), ad.record() as calls:
    ad.attention_dispatch(q, q, q)
print(calls[0].provider)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "fp8_emulated"
