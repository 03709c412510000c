"""Masks in CUDA graphs, `BlockMask`s that change, and the checks that run on the GPU."""

import gc
import random
import subprocess
import sys

import pytest
import torch

from attention_dispatch import attention_dispatch, masks, record
from tests import reference
from tests.changing_masks import LENGTH, changing, keep_within
from tests.kernels.gpu.graphs import captured
from tests.mask_examples import example
from tests.provider_checks import assert_close, expected, inputs, results

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("own_kernels")]
EPS = torch.finfo(torch.bfloat16).eps


def attend(provider, *arguments, **named):
    with record() as calls:
        out = attention_dispatch(*arguments, provider=provider, **named)
    assert [call.provider for call in calls] == [provider]
    return out


def make(length, grad=False):
    return inputs(2, 2, length, length, 64, torch.bfloat16, "cuda", grad=grad)


EVERY_KIND = ["key_padding", "documents", "packed", "prefix_lm", "block_sparse", "dense"]


@pytest.mark.parametrize("history", ["ran eagerly", "never ran", "built in the capture"])
@pytest.mark.parametrize(
    "provider, kind",
    [(provider, kind) for provider in ("triton", "native_efficient", "native_math") for kind in EVERY_KIND]
    + [("flex", "key_padding"), ("flex", "packed")],
)
def test_a_graph_captures_a_mask_of_cpu_tensors_and_outlives_it(provider, kind, history):
    def build():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return example(kind, random.Random(1), 2, 2, 300, 300)

    (q, k, v), (mask, keep) = make(300), build()
    held = {"captured": mask, "warm": mask if history == "ran eagerly" else build()[0]}
    graph, out = captured(
        lambda: attend(provider, q, k, v, build()[0] if history.startswith("built") else held["captured"]),
        lambda: attend(provider, q, k, v, held["warm"]),
    )
    del mask
    held.clear()
    gc.collect()
    reused = [torch.full((2**n,), 85, dtype=torch.uint8).pin_memory() for n in range(20) for _ in range(4)]
    for _ in range(2):
        q.normal_()
        graph.replay()
        assert reference.relative_error(out, reference.attention(q, k, v, keep=keep.cuda())[0]) < EPS
    del reused


@pytest.mark.parametrize("provider", ["triton", "native_efficient", "native_math"])
def test_a_graph_outlives_a_mask_that_copied_gpu_tensors(provider):
    qkv, ids = make(300), torch.arange(300, device="cuda") // 100
    keys = torch.rand(2, 300, device="cuda") < 0.7
    held = [masks.documents(ids) & masks.key_padding(keys)]
    graph, out = captured(*[lambda: attend(provider, *qkv, held[0])] * 2)
    held.clear()
    held += [torch.zeros_like(x) for x in (ids, keys) * 64]  # These would take the places of its copies.
    graph.replay()
    keep = (ids[:, None] == ids) & keys[:, None, None]
    assert reference.relative_error(out, reference.attention(*qkv, keep=keep)[0]) < EPS


def test_eager_calls_follow_a_mask_that_a_graph_builds():
    qkv, ids = make(300), torch.zeros(300, dtype=torch.int64, device="cuda")
    graph, mask = captured(lambda: masks.documents(ids), lambda: masks.documents(ids))
    for run_length in (200, 70):
        ids.copy_(torch.arange(300) // run_length)
        graph.replay()
        wanted = reference.attention(*qkv, keep=ids[:, None] == ids)[0]
        assert reference.relative_error(attend("triton", *qkv, mask), wanted) < EPS


@pytest.mark.parametrize("change", ["int", "rebound tensor", "in place", "attribute", "derived"])
def test_an_unchanged_block_mask_does_not_wait_and_a_changed_one_is_followed(change):
    qkv, (block_mask, set_reach) = make(LENGTH), changing(change, "cuda")
    for reach in (3, 20):
        set_reach(reach)
        attend("triton", *qkv, block_mask)
        torch.cuda.set_sync_debug_mode("error")
        try:
            out = attend("triton", *qkv, block_mask)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        wanted = reference.attention(*qkv, keep=keep_within(reach).cuda())[0]
        assert reference.relative_error(out, wanted) < EPS


def test_checking_a_masks_values_does_not_wait():
    flags, offsets = torch.tensor([[1, 0, 1]], device="cuda"), torch.tensor([0, 1, 3], device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = masks.key_padding(flags) & masks.block_sparse(flags, 1) & masks.packed(offsets)
        mask &= masks.prefix_lm(offsets[2:])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert mask.to_dense(3, 3)[0, 0].tolist() == [[1, 0, 0], [0, 0, 1], [0, 0, 1]]


def test_an_additive_key_mask_on_the_gpu_fails_and_says_why():
    # In a process of its own, since a failed assertion ends the use of the GPU.
    script = (
        "import torch; from attention_dispatch import masks; "
        "masks.key_padding(torch.tensor([0, -10000], device='cuda')); torch.cuda.synchronize()"
    )
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode != 0 and "not 0 or 1" in run.stdout + run.stderr


@pytest.mark.parametrize("value", [-1e30, -3e38])
def test_flex_averages_a_row_whose_bias_is_all_hugely_negative(value):
    q, k, v = make(128, grad=True)
    bias = torch.where(torch.arange(128, device="cuda") < 40, value, 0).bfloat16()
    actual = results(attend("flex", q, k, v, bias, is_causal=True), None, dict(q=q, k=k, v=v))
    assert_close("triton", actual, expected(q, k, v, bias=bias, causal=True))
