"""`sparse` and block masks at a video's length, in CUDA graphs and compiled."""

import contextlib

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from attention_dispatch import explain, masks
from attention_dispatch.kernels.sparse import plain
from attention_dispatch.kernels.sparse.sparsity import Sparsity
from attention_dispatch.masks.band import OPEN
from tests import provider_checks, reference, sparse_checks
from tests.kernels.gpu.graphs import captured
from tests.sparse_checks import clustered, run, sparse

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_kernels")]
EPS = torch.finfo(torch.bfloat16).eps


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def inputs(length, seed=0, heads=2):
    return clustered(1, heads, heads, length, length, 128, torch.bfloat16, "cuda", seed=seed)


@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_a_long_call_matches_float64(precision):
    sparse_checks.check(
        ((1, 2, 1, 1100, 9000, 128), "keys", {"top_p": 0.9}), precision, torch.bfloat16, "cuda"
    )


@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_a_videos_length_matches_the_twin(precision):
    q, k, v = inputs(32760, heads=1)
    out, _ = run(q, k, v, density=0.15, precision=precision)
    twin, _ = plain.attend(plain.Call(q, k, v, None, 128**-0.5, OPEN), Sparsity(None, 0.15), None)
    assert reference.relative_error(out, twin) < (
        2 * EPS if precision == "exact" else provider_checks.FP8_ERROR
    )
    assert reference.relative_error(twin[:, :, :999], reference.attention(q[:, :, :999], k, v)[0]) > 4 * EPS


@pytest.mark.parametrize("name", sparse_checks.CASES)
def test_8bit_blocks_match_float64(name):
    sparse_checks.check(sparse_checks.CASES[name], "fp8", torch.bfloat16, "cuda")


@pytest.mark.parametrize("dim", [64, 128])
def test_stand_ins_carry_most_of_a_flat_row(family, dim):
    q, k, v = clustered(2, 2, 1, 300, 20_000, dim, torch.bfloat16, "cuda")
    q, everything = q / 2, torch.ones(300, 20_000, dtype=torch.bool)
    wanted = sparse_checks.expected(q, k, v, everything, everything[0], density=0.05)
    out, lse = run(q, k, v, density=0.05)
    sparse_checks.assert_close((out, lse), wanted, "fp8")
    assert (lse.cpu() - wanted[1]).abs().max() < 0.05


@pytest.mark.parametrize("spoilt", ["key", "value"])
def test_a_block_that_is_not_finite_is_never_skipped(family, spoilt):
    q, k, v = inputs(2000)
    (k if spoilt == "key" else v)[0, 0, 700, 3] = torch.nan
    out = run(q, k, v, density=0.2)[0]
    assert out[0, 0, :, 3].isnan().all() and out[0, 1].isfinite().all()


def test_fp8_chooses_anew_in_each_replay_and_never_waits():
    qkv, keep = inputs(2000), torch.arange(2000, device="cuda") < 1900
    kernels = explain(*qkv, keep, provider="sparse", attention_kwargs={"min_seq": 0}).kernels
    assert {"_pool", "_select"} < set(kernels)
    with never_waiting():
        run(*qkv, keep, top_p=0.8)
    graph, found = captured(*[lambda: run(*qkv, keep, top_p=0.8)] * 2)
    for seed in (1, 2):
        for old, new in zip(qkv, inputs(2000, seed), strict=True):
            old.copy_(new)
        keep[seed * 300 : seed * 400] = False
        graph.replay()
        assert all(map(torch.equal, found, run(*qkv, keep, top_p=0.8)))


def test_fp8_compiles_to_the_same_result():
    qkv, compiled = inputs(2000), torch.compile(sparse, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*qkv, top_p=0.8), run(*qkv, top_p=0.8)))


def flex_mask(blocks, size):
    indices = blocks.int().argsort(dim=3, descending=True, stable=True).int()
    return BlockMask.from_kv_blocks(blocks.sum(3, dtype=torch.int32), indices, BLOCK_SIZE=size)


@pytest.mark.parametrize(
    "provider, make, size",
    [("triton", masks.block_sparse, 128), ("triton", masks.block_sparse, 64), ("triton", flex_mask, 128)]
    + [("fp8", masks.block_sparse, 64)],
)
def test_a_new_block_mask_never_waits(provider, make, size):
    """At this size the general analysis counts its slots first, and so waits."""
    q, k, v = provider_checks.inputs(1, 2, 8192, 8192, 128, torch.bfloat16, "cuda", grad=provider == "triton")
    blocks = torch.rand(1, 2, 8192 // size, 8192 // size, device="cuda") < 0.3
    keep = blocks.repeat_interleave(size, 2).repeat_interleave(size, 3)
    wanted, mask = provider_checks.expected(q, k, v, keep=keep), make(blocks, size)
    for _ in range(3):  # New, kept, and found again.
        with never_waiting():
            out = provider_checks.run(provider, q, k, v, mask)
            found = provider_checks.results(out, None, {"q": q, "k": k, "v": v})
        provider_checks.assert_close(provider, found, wanted)
