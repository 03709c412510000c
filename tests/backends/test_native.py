"""torch's providers and `auto` give SDPA's meaning, judged against float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._python_dispatch import TorchDispatchMode

from attention_dispatch import attention_dispatch, explain, masks, record
from attention_dispatch.backends import native_math
from tests import reference
from tests.probes import providers, qkv
from tests.reference import relative_error

CPU = [("auto", "cpu"), ("native", "cpu"), ("native_flash", "cpu"), ("native_math", "cpu")]
CUDA = [
    (name, "cuda") for name in ("auto", "native_cudnn", "native_efficient", "native_flash", "native_math")
]


def targets(*left_out):
    return pytest.mark.parametrize(
        "target",
        [
            pytest.param(target, id="-".join(target), marks=[pytest.mark.gpu] * (target in CUDA))
            for target in CPU + CUDA
            if target not in left_out and target[0] not in left_out
        ],
    )


every_target = targets()
masking_targets = targets(("native_flash", "cuda"))


def place(target, *tensors):
    dtype = torch.bfloat16 if target[1] == "cuda" else torch.float32
    return [x.to(target[1], dtype) if x.is_floating_point() else x.to(target[1]) for x in tensors]


def tensors(target, q_shape=(2, 4, 37, 32), k_shape=None, v_shape=None):
    torch.manual_seed(0)
    k_shape = k_shape or q_shape
    return place(target, torch.randn(q_shape), torch.randn(k_shape), torch.randn(v_shape or k_shape))


def check(target, q, k, v, *, means=None, slack=1, **arguments):
    """Compares output, LSE and gradients with the reference, which gets `means` or the same arguments."""
    mask = arguments.get("attn_mask")
    if means is None:
        means = {} if mask is None else {"keep" if mask.dtype == torch.bool else "bias": mask}
    means = {"causal": arguments.get("is_causal", False), **means}
    means |= {name: arguments[name] for name in ("scale", "softcap", "sinks") if name in arguments}
    inputs = [x.requires_grad_() for x in (q, k, v)]
    inputs += [x for x in (mask, arguments.get("sinks")) if getattr(x, "requires_grad", False)]
    before = [x.detach().clone() for x in inputs]
    with record() as calls:
        result = attention_dispatch(q, k, v, provider=target[0], **arguments)
    assert len(calls) == 1 and calls[0].fallback is None and target[0] in ("auto", calls[0].provider)

    expected, expected_lse = reference.attention(q, k, v, **means)
    out, lse = result if arguments.get("return_lse") else (result, None)
    tolerance = slack * (2e-5 if q.dtype == torch.float32 else 2 * torch.finfo(q.dtype).eps)
    assert out.dtype == q.dtype and out.shape == expected.shape
    assert relative_error(out, expected) < tolerance
    weights = torch.randn_like(out)
    loss, expected_loss = (out * weights).sum(), (expected * weights).sum()
    if lse is not None:
        alive = expected_lse.isfinite().expand(lse.shape)
        assert lse.dtype == torch.float32 and torch.equal(lse == -math.inf, ~alive)
        assert relative_error(lse[alive], expected_lse.expand(lse.shape)[alive]) < tolerance
        weights = torch.randn_like(lse)
        loss = loss + (lse * weights)[alive].sum()
        expected_loss = expected_loss + (expected_lse * weights)[alive].sum()
    found, wanted = torch.autograd.grad(loss, inputs), torch.autograd.grad(expected_loss, inputs)
    for grad, expected_grad in zip(found, wanted, strict=True):
        # Some gradients are exactly zero, such as the query's over a single key.
        assert (
            relative_error(grad, expected_grad) < tolerance or (grad - expected_grad).abs().max() < tolerance
        )
    assert all(torch.equal(x, copy) for x, copy in zip(inputs, before, strict=True))
    return out


@every_target
@pytest.mark.parametrize("lengths", [(2, 5), (5, 2), (63, 63), (130, 257), (1, 9)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_lengths_and_top_left_alignment(target, lengths, is_causal):
    q, k, v = tensors(target, (2, 4, lengths[0], 32), (2, 4, lengths[1], 32))
    if target[0] == "native_cudnn" and lengths[0] == 1:
        declined = explain(q.requires_grad_(), k, v, is_causal=is_causal, provider=target[0]).declined
        assert "single query" in declined["native_cudnn"]
    else:
        check(target, q, k, v, is_causal=is_causal)


@every_target
@pytest.mark.parametrize("scale", [0.3, 0.0, -0.2])
def test_scale(target, scale):
    if scale > 0 or target[0] != "native":
        check(target, *tensors(target), scale=scale, is_causal=True)
    else:
        check(target, *tensors(target), scale=scale)  # SDPA's causal kernels need a positive scale.


@every_target
@pytest.mark.parametrize("head_dim, value_dim", [(40, 40), (72, 72), (20, 20), (64, 24), (12, 96)])
def test_head_sizes(target, head_dim, value_dim):
    check(target, *tensors(target, (1, 2, 33, head_dim), None, (1, 2, 33, value_dim)))


@every_target
@pytest.mark.parametrize(
    "q_shape, k_shape, v_shape",
    [
        ((9, 16), (11, 16), None),
        ((3, 9, 16), (3, 11, 16), None),
        ((2, 3, 2, 9, 16), (2, 3, 2, 11, 16), None),
        ((2, 4, 9, 16), (1, 4, 11, 16), None),
        ((2, 4, 9, 16), (2, 1, 11, 16), None),
        ((1, 1, 9, 16), (2, 4, 11, 16), None),
        ((2, 4, 9, 16), (11, 16), (4, 11, 16)),
    ],
)
def test_ranks_and_broadcasting(target, q_shape, k_shape, v_shape):
    check(target, *tensors(target, q_shape, k_shape, v_shape))


@every_target
def test_grouped_query_heads(target):
    check(target, *tensors(target, (2, 6, 33, 32), (2, 2, 33, 32)), enable_gqa=True, is_causal=True)


@every_target
@pytest.mark.parametrize("layout", ["transposed", "stride_2", "offset", "fused"])
def test_strided_and_unaligned_inputs(target, layout):
    torch.manual_seed(0)
    (flat,) = place(target, torch.randn(3, 2 * 4 * 40 * 64))
    views = {
        "transposed": lambda x: x.view(2, 40, 4, 64).transpose(1, 2),
        "stride_2": lambda x: x.view(2, 4, 40, 64)[..., ::2],
        "offset": lambda x: x[1 : 1 + 4 * 40 * 64].view(1, 4, 40, 64),
        "fused": lambda x: x.view(2, 4, 40, 64)[..., 4:36],
    }
    check(target, *(views[layout](x).detach() for x in flat))


@every_target
def test_gradient_of_a_sum(target):
    inputs = [x.requires_grad_() for x in tensors(target)]
    found = torch.autograd.grad(attention_dispatch(*inputs, provider=target[0]).sum(), inputs)
    wanted = torch.autograd.grad(reference.attention(*inputs)[0].sum(), inputs)
    assert all(relative_error(*pair) < 0.02 for pair in zip(found, wanted, strict=True))


@masking_targets
@pytest.mark.parametrize(
    "shape", [(2, 1, 1, 270), (2, 1, 150, 1), (150, 270), (4, 150, 270), (2, 4, 150, 270)]
)
@pytest.mark.parametrize("kind", ["bool", "float"])
def test_masks_of_every_broadcast(target, shape, kind):
    q, k, v = tensors(target, (2, 4, 150, 64), (2, 4, 270, 64))
    keep = torch.rand(shape) < 0.7
    (mask,) = place(target, keep if kind == "bool" else torch.randn(shape).masked_fill(~keep, -math.inf))
    check(target, q, k, v, attn_mask=mask)


@masking_targets
def test_mask_over_several_batch_dimensions(target):
    (keep,) = place(target, torch.rand(3, 1, 9, 9) < 0.8)
    check(target, *tensors(target, (2, 3, 2, 9, 16)), attn_mask=keep)


@masking_targets
def test_mask_with_is_causal_means_both(target):
    (keep,) = place(target, torch.arange(37).expand(2, 1, 1, 37) >= torch.tensor([0, 20]).view(2, 1, 1, 1))
    out = check(target, *tensors(target), attn_mask=keep, is_causal=True)
    assert not out[1, :, :20].any()


@masking_targets
def test_first_tile_at_the_dtype_minimum(target):
    q, k, v = tensors(target, (2, 3, 441, 64))
    bias = q.new_zeros(2, 1, 1, 441)
    bias[..., :128] = torch.finfo(q.dtype).min
    check(target, q, k, v, attn_mask=bias)


@masking_targets
def test_row_wholly_at_the_dtype_minimum_is_finite(target):
    q, k, v = tensors(target)
    bias = q.new_zeros(37, 37)
    bias[3] = torch.finfo(q.dtype).min
    assert attention_dispatch(q, k, v, bias, provider=target[0]).isfinite().all()


@masking_targets
def test_hidden_keys_do_not_leak(target):
    q, k, v = tensors(target, (2, 4, 150, 64), (2, 4, 270, 64))
    k[:, :, 200:] = v[:, :, 200:] = 3e4
    check(target, q, k, v, attn_mask=place(target, torch.arange(270).view(1, 270) < 200)[0])


@every_target
@pytest.mark.parametrize("mask", ["none", "causal", "all true"])
def test_gradient_is_finite_when_all_scores_are_low(target, mask):
    q, k, v = (x.requires_grad_() for x in tensors(target, (1, 1, 704, 64)))
    keep = torch.ones(704, 704, dtype=torch.bool, device=q.device) if mask == "all true" else None
    out = attention_dispatch(q / 10 + 4, k / 10 - 4, v, keep, is_causal=mask == "causal", provider=target[0])
    out.sum().backward()
    assert all(x.grad.isfinite().all() for x in (q, k, v))


@masking_targets
def test_window(target):
    q, k, v = tensors(target, (1, 2, 16, 16))
    offsets = torch.arange(16, device=q.device)[:, None] - torch.arange(16, device=q.device)
    check(target, q, k, v, attn_mask=masks.sliding_window(3), means={"keep": (offsets >= 0) & (offsets <= 3)})


@every_target
@pytest.mark.parametrize("make, diagonal", [(causal_lower_right, 6), (causal_upper_left, 0)])
def test_causal_bias(target, make, diagonal):
    q, k, v = tensors(target, (1, 2, 5, 16), (1, 2, 11, 16))
    keep = torch.ones(5, 11, dtype=torch.bool, device=q.device).tril(diagonal)
    check(target, q, k, v, attn_mask=make(5, 11), means={"keep": keep})


@targets("native_flash", "native_cudnn")
def test_bias_gets_a_gradient(target):
    (bias,) = place(target, torch.randn(1, 4, 37, 37))
    check(target, *tensors(target), attn_mask=bias.requires_grad_())


@targets("native")
@pytest.mark.parametrize("lengths", [(37, 37), (45, 20), (20, 45)])
def test_differentiable_lse(target, lengths):
    q, k, v = tensors(target, (2, 4, lengths[0], 32), (2, 2, lengths[1], 32))
    check(target, q, k, v, is_causal=True, enable_gqa=True, return_lse=True)


@targets("native", ("native_flash", "cuda"))
@pytest.mark.parametrize("with_sinks", [False, True])
def test_empty_rows_with_lse(target, with_sinks):
    q, k, v = tensors(target)
    keep = torch.rand(2, 1, 37, 37, device=q.device) < 0.6
    keep[1, :, 5] = False
    extra = {"sinks": torch.randn(4, device=q.device, requires_grad=True)} if with_sinks else {}
    out = check(target, q, k, v, attn_mask=keep, return_lse=True, slack=1 + with_sinks, **extra)
    assert not out[1, :, 5].any()


@targets(("native_flash", "cpu"), "native_cudnn")
def test_dropout_keeps_half_and_rescales(target):
    q, k, _ = tensors(target, (2, 4, 64, 64))
    identity = torch.eye(64).to(q).expand_as(q).contiguous()
    with record() as calls:
        dropped = attention_dispatch(q, k, identity, dropout_p=0.5, provider=target[0])
    assert calls[0].fallback is None
    kept = dropped != 0
    assert 0.48 < kept.float().mean() < 0.52
    assert relative_error(dropped, 2 * reference.attention(q, k, identity)[0] * kept) < 0.01


@every_target
def test_autocast_casts_as_sdpa_does(target):
    q, k, v = qkv(2, 2, 20, 16, device=target[1])
    with torch.autocast(target[1], torch.bfloat16), record() as calls:
        out = attention_dispatch(q, k, v.bfloat16(), provider=target[0])
    assert out.dtype == torch.bfloat16 and calls[0].fallback is None
    assert relative_error(out, reference.attention(q.bfloat16(), k.bfloat16(), v.bfloat16())[0]) < 2**-7


@every_target
@pytest.mark.parametrize(
    "q_shape, k_shape", [((0, 2, 3, 8), None), ((1, 2, 0, 8), (1, 2, 3, 8)), ((1, 2, 3, 8), (1, 2, 0, 8))]
)
def test_empty_dimensions(target, q_shape, k_shape):
    q, k, v = (x.requires_grad_() for x in tensors(target, q_shape, k_shape))
    out, lse = attention_dispatch(q, k, v, is_causal=True, provider=target[0], return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == -math.inf).all()
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (q, k, v)))


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["native_cudnn", "native_efficient", "native_flash"])
def test_batch_past_the_grid_limit(provider):
    check((provider, "cuda"), *tensors((provider, "cuda"), (65540, 1, 16, 16)))


@pytest.mark.parametrize(
    "provider, arguments, word",
    [
        ("native", {"softcap": 20.0}, "softcap"),
        ("native", {"return_lse": True}, "lse"),
        ("native_flash", {"dropout_p": 0.5}, "dropout"),
        ("native_flash", {"score_mod": lambda score, *_: score}, "score_mod"),
        ("native_cudnn", {}, "cpu"),
        ("native_efficient", {}, "cpu"),
    ],
)
def test_what_is_not_honoured_is_declined(provider, arguments, word):
    assert word in explain(*qkv(), provider=provider, **arguments).declined[provider]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.data())
def test_any_mix_of_features_in_any_chunking(data):
    q_len, k_len, kv_heads = (data.draw(st.integers(1, top)) for top in (19, 19, 2))
    target = ("native_math", "cpu")
    q, k, v = tensors(target, (2, 4, q_len, 6), (2, kv_heads, k_len, 6), (2, kv_heads, k_len, 3))
    shape = [data.draw(st.sampled_from([1, size])) for size in (2, 4, q_len, k_len)]
    optional = {
        "attn_mask": data.draw(
            st.sampled_from([torch.rand(shape) < 0.6, torch.randn(shape).requires_grad_()])
        ),
        "is_causal": True,
        "softcap": 1.5,
        "sinks": torch.randn(4, requires_grad=True),
        "return_lse": True,
    }
    arguments = {name: value for name, value in optional.items() if data.draw(st.booleans())}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_math, "CPU_CHUNK_SCORES", data.draw(st.sampled_from([1, 300, 2**22])))
        check(target, q, k, v, enable_gqa=True, **arguments)


@pytest.mark.parametrize("chunk_scores", [50, 2**22])
def test_score_mod_comes_after_softcap_and_trains(monkeypatch, chunk_scores):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", chunk_scores)
    q, k, v = qkv(2, 3, 9, 8)
    slopes = torch.randn(3, requires_grad=True)
    out = attention_dispatch(
        q, k, v, softcap=2.0, score_mod=lambda s, b, h, i, j: s + slopes[h] * (i * j % 3) * b
    )
    index = torch.arange(9)
    bias = slopes[:, None, None] * (index[:, None] * index % 3) * torch.arange(2).view(2, 1, 1, 1)
    expected, _ = reference.attention(q, k, v, softcap=2.0, bias=bias)
    assert relative_error(out, expected) < 1e-5
    assert relative_error(*(torch.autograd.grad(x.square().sum(), slopes)[0] for x in (out, expected))) < 1e-4


@pytest.mark.parametrize("chunk_scores", [8, 2**22])
def test_native_math_is_twice_differentiable(monkeypatch, chunk_scores):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", chunk_scores)
    keep = torch.tensor([[0, 0, 0, 0], [1, 0, 1, 1], [1, 1, 0, 1], [1, 1, 1, 1]]).bool()
    inputs = qkv(1, 1, 4, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda *x: attention_dispatch(*x, keep, provider="native_math"), inputs
    )


def test_native_math_replays_its_dropout_in_the_backward_pass(monkeypatch):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", 64)
    q, k, _ = qkv(1, 1, 16, 16)
    identity = torch.eye(16)[None, None].requires_grad_()
    weights = attention_dispatch(q, k, identity, dropout_p=0.5, provider="native_math")
    weights.sum().backward()
    assert relative_error(identity.grad[..., 0], weights.sum(2)) < 1e-5


class PeakBytes(TorchDispatchMode):
    """The most bytes that the results of operators held at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self.alive[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
            self.alive = {ref: size for ref, size in self.alive.items() if not ref.expired()}
            self.peak = max(self.peak, sum(self.alive.values()))
        return result


def test_native_math_trains_in_memory_linear_in_length(monkeypatch):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", 2**16)

    def peak(length):
        q, k, v = qkv(1, 2, length, 8, requires_grad=True)
        mask = masks.key_padding(torch.arange(length)[None] > 3)
        with PeakBytes() as mode, record() as calls:
            attention_dispatch(
                q, k[:, :1], v[:, :1], mask, 0.0, True, provider="native_math"
            ).sum().backward()
        assert providers(calls) == ["native_math"]
        return mode.peak

    assert peak(1024) < 4 * peak(256)  # The scores alone grow sixteenfold.
