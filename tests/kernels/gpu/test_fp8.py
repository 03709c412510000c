"""The accuracy and memory of `fp8`."""

import pytest
import torch

from attention_dispatch import attention_dispatch, masks, record
from tests import reference
from tests.provider_checks import check, inputs, run
from tests.reference import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_kernels")]
BF16 = torch.bfloat16


def plain(q_len, k_len, heads=4, dim=128, dtype=BF16):
    return inputs(1, heads, q_len, k_len, dim, dtype, "cuda", grad=False)


def error_of(q, k, v, **options):
    return relative_error(run("fp8", q, k, v, options=options), reference.attention(q, k, v)[0])


def with_a_dominant_key(q, k, v):
    """Every query gives the first key about half of its weight, as a language model's sink takes."""
    direction = torch.nn.functional.normalize(torch.randn(q.shape[3], device="cuda"), dim=0)
    q = q - (q.float() @ direction)[..., None] * direction + 4 * direction
    k = k.clone()
    k[:, :, 0] = direction * torch.tensor(k.shape[2] * 1.65).log() * q.shape[3] ** 0.5 / 4
    return q.to(k.dtype), k, v


@pytest.mark.parametrize("dtype, dim", [(BF16, 128), (torch.float16, 64)])
@pytest.mark.parametrize("gain", [1, 3])
def test_error_on_normal_inputs(family, dtype, dim, gain):
    q, k, v = plain(1024, 4608, dim=dim, dtype=dtype)
    assert error_of(q * gain, k, v) <= 0.05


def test_long_sums_lose_nothing(family):
    found = {}
    for k_len in (4096, 32768, 131072):
        q, k, v = plain(256, k_len, heads=2)
        found[k_len] = error_of(q, k, v + 1)
    assert max(found.values()) <= min(0.01, 2 * found[4096]), found


def test_error_with_a_dominant_key(family):
    assert error_of(*with_a_dominant_key(*plain(1024, 4608))) <= 0.08


@pytest.mark.parametrize("qk", ["int8", "fp8"])
@pytest.mark.parametrize("masked", [False, True])
def test_the_kernel_computes_what_the_emulation_does(family, qk, masked):
    q, k, v = plain(700, 1100)
    keep = torch.rand(1, 1, 1, 1100, device="cuda") < 0.8 if masked else None
    out, lse = run("fp8", q, k, v, keep, return_lse=True, options={"qk": qk})
    options = {"qk": qk, "min_seq": 0}
    twin = attention_dispatch(
        q, k, v, keep, provider="fp8_emulated", attention_kwargs=options, return_lse=True
    )
    assert relative_error(out, twin[0]) < relative_error(out, reference.attention(q, k, v, keep=keep)[0]) / 3
    assert (lse - twin[1]).abs().max() < 0.01


@pytest.mark.parametrize(
    "dim, options", [(128, {}), (64, {}), (128, {"qk": "fp8", "repair_tau": 0.05})], ids=str
)
def test_each_tile_gets_its_own_mean_back(family, dim, options):
    """Means come in runs of tiles. Some rows here skip whole runs, and neighbouring rows differ."""
    q, k, v = plain(640, 30_000, heads=2, dim=dim)
    k, v = (x + 2 * torch.randn_like(x[:, :, ::128]).repeat_interleave(128, 2)[:, :, :30_000] for x in (k, v))
    blocks = torch.rand(1, 2, 10, 235, device="cuda") < 0.2
    blocks[:, :, :2, :130], blocks[:, :, 2:4, 40:200], blocks[:, :, 4:7, 20:] = False, False, False
    keep = blocks.repeat_interleave(64, 2).repeat_interleave(128, 3)[..., :30_000]
    out = run("fp8", q, k, v, masks.block_sparse(blocks, (64, 128)), options=options)
    assert relative_error(out, reference.attention(q, k, v, keep=keep)[0]) <= 0.05


def test_repair_buys_accuracy(family):
    q, k, v = plain(512, 2048)
    off, some, every = (error_of(q * 3, k, v, repair_tau=tau) for tau in (-1, 0.1, 0))
    assert some < off / 2 and every < torch.finfo(BF16).eps, (off, some, every)


@pytest.mark.parametrize("options", [{}, {"repair_tau": 0.05}])
@pytest.mark.parametrize("causal", [False, True])
def test_gradients(family, causal, options):
    check("fp8", *inputs(1, 4, 2048, 2048, 128, BF16, "cuda", kv_heads=2), causal=causal, options=options)


def test_a_bias_for_each_key(family):
    bias = torch.randn(2, 1, 1, 900, device="cuda").to(BF16)
    bias[1, ..., 500:] = -torch.inf
    check("fp8", *inputs(2, 2, 300, 900, 128, BF16, "cuda", grad=False), bias, bias=bias, lse=True)


@pytest.mark.parametrize("dim", [40, 160])
def test_odd_head_sizes(dim):
    assert error_of(*plain(300, 500, dim=dim)) <= 0.05


def test_zeros_set_no_zero_scale(family):
    q, k, v = plain(300, 500)
    q[:, :, :128], k[:, :, 128:256], v[..., 5], v[:, :, 256:384] = 0, 0, 0, 0
    assert error_of(q, k, v) <= 0.05


@pytest.mark.parametrize("gain", [1e-12, 1e-3])
def test_tiny_scores_keep_hidden_keys_hidden(family, gain):
    q, k, v = plain(300, 500)
    keep = torch.rand(300, 500, device="cuda") < 0.3
    keep[:100, :256] = keep[7] = False
    check("fp8", q * gain, k * gain, v, keep, keep=keep, lse=True)


@pytest.mark.parametrize("length", [1024, 4173, 4608])
@pytest.mark.parametrize("transposed", [False, True])
def test_extra_memory_is_at_most_keys_plus_values(length, transposed):
    q, k, v = plain(length, length, heads=24)
    if transposed:
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = run("fp8", q, k, v)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= k.nbytes + v.nbytes


def test_short_queries_run_exactly_with_no_warning(recwarn):
    with record() as calls:
        for q_len in (299, 300):
            attention_dispatch(*plain(q_len, 500), provider="fp8", attention_kwargs={"min_seq": 300})
    assert [call.provider == "fp8" for call in calls] == [False, True] and not recwarn.list
