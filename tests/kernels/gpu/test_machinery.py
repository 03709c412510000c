"""Our providers under CUDA graphs, streams, threads, Inductor and the determinism flag."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from attention_dispatch import masks
from tests.kernels.gpu.graphs import captured
from tests.provider_checks import assert_close, call, check, expected, inputs, results, run

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("own_kernels"),
    pytest.mark.parametrize("provider", ["triton", "fp8"]),
]


def make(length, batch=1, heads=4, **kwargs):
    return inputs(batch, heads, length, length, 128, torch.bfloat16, "cuda", **kwargs)


def ids_of(length, run_length):
    return torch.arange(length, device="cuda") // run_length


def same(ids):
    return ids[:, None] == ids


def flex_form(ids):
    blocks = create_block_mask(lambda b, h, i, j: (i + j) % 2 == 0, None, None, len(ids), len(ids))
    blocks.mask_mod = lambda b, h, i, j: ids[i] == ids[j]
    return blocks


@pytest.mark.parametrize("form", ["dense", "structured", "built before", "flex"])
def test_a_cuda_graph_replays_on_new_contents(provider, form):
    (q, k, v), ids = make(700), ids_of(700, 300)
    grad_out = torch.randn_like(q)
    before = flex_form(ids) if form == "flex" else masks.documents(ids)
    build = {"dense": same, "structured": masks.documents}.get(form, lambda ids: before)

    def step():
        out = run(provider, q, k, v, build(ids))
        return out.detach(), *torch.autograd.grad(out, (q, k, v), grad_out)

    graph, outputs = captured(step, step)
    for run_length in (300, 300 if form == "built before" else 90):
        ids.copy_(ids_of(700, run_length))
        q.data.normal_()
        random = torch.Generator("cuda").manual_seed(0)
        grad_out.copy_(torch.randn(q.shape, generator=random, device="cuda"))
        graph.replay()
        actual = dict(zip(["out", "dq", "dk", "dv"], outputs, strict=True))
        assert_close(provider, actual, expected(q, k, v, keep=same(ids)))


def test_a_cuda_graph_outlives_its_mask(provider):
    qkv, ids = make(700, grad=False), ids_of(700, 300)
    held = [masks.documents(ids)]
    graph, (out,) = captured(*[lambda: (run(provider, *qkv, held[0]),)] * 2)
    held[:] = [torch.zeros_like(ids) for _ in range(64)]  # One of these would take the place of its copy.
    held += [torch.zeros_like(ids, dtype=dtype) for dtype in (torch.int32, torch.int64) * 32]
    graph.replay()
    assert_close(provider, {"out": out}, expected(*qkv, keep=same(ids)))


def test_no_call_waits_for_the_gpu(provider):
    qkv, ids = make(700), ids_of(700, 300)
    offsets = torch.tensor([0, 300, 700], device="cuda")

    def step():
        for mask in (same(ids), masks.documents(ids) & (ids > 0), masks.packed(offsets) & masks.causal()):
            run(provider, *qkv, mask).sum().backward()

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_one_mask_on_several_threads_and_streams(provider):
    ids = ids_of(700, 300)
    mask, qkv = masks.documents(ids), make(700)
    check(provider, *qkv, mask, keep=same(ids))
    torch.cuda.synchronize()

    def work(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            own = [x.detach().requires_grad_() for x in qkv]
            actual = results(call(provider, *own, mask), None, dict(zip("qkv", own, strict=True)))
            assert_close(provider, actual, expected(*own, keep=same(ids)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one(provider):
    ids = ids_of(700, 300)
    check(
        provider, *inputs(1, 4, 700, 700, 128, torch.bfloat16, "cuda:1"), masks.documents(ids), keep=same(ids)
    )


def test_deterministic_mode_repeats_bit_for_bit(provider):
    q, k, v = make(2100, kv_heads=2)
    torch.use_deterministic_algorithms(True)
    try:
        runs = [results(run(provider, q, k, v, is_causal=True), None, dict(q=q, k=k, v=v)) for _ in range(5)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(runs[0][name], other[name]) for other in runs for name in other)
    assert_close(provider, runs[0], expected(q, k, v, causal=True))


def test_a_new_length_compiles_nothing(family, provider):
    from attention_dispatch.kernels.runtime import launch

    def step(length):
        ids = ids_of(length, 100)
        for mask in (None, masks.causal(), same(ids), masks.documents(ids)):
            run(provider, *make(length), mask).sum().backward()

    # Dense masks are read in two ways, by their alignment, and only some sizes split the last wave of work.
    # Short sequences have tiles for up to 64, 128 and 256 keys.
    for length in (40, 48, 100, 112, 150, 160, 500, 512, 4608):
        step(length)
    before = set(launch._binaries)
    for length in (2, 16, 63, 129, 1024, 2049, 4173):
        step(length)
    assert set(launch._binaries) == before


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_with_dynamic_lengths(provider, mode):
    torch.compiler.reset()

    @functools.partial(torch.compile, fullgraph=True, dynamic=True, mode=mode)
    def layer(q, k, v, ids):
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
        return call(provider, q, k, v, masks.documents(ids) & (ids != 1), is_causal=True) * 2

    for length in (700, 700, 700, 333):
        (q, k, v), ids = make(length), ids_of(length, int(torch.randint(50, 300, ())))
        actual = results(layer(q, k, v, ids) / 2, None, dict(q=q, k=k, v=v))
        assert_close(provider, actual, expected(q, k, v, keep=same(ids) & (ids != 1), causal=True))
        del actual


@pytest.mark.parametrize("form", ["documents", "documents and padding", "window", "flex"])
def test_memory_is_linear_in_length(provider, form):
    def peak(length):
        qkv, ids = make(length, heads=8), ids_of(length, 1000)
        mask = masks.sliding_window(1023) if form == "window" else masks.documents(ids) & masks.causal()
        if form == "documents and padding":
            mask &= masks.key_padding(ids > 0)
        elif form == "flex":
            diagonal = torch.arange(-(-length // 128), dtype=torch.int32, device="cuda")
            indices = diagonal[:, None].expand(1, 1, -1, len(diagonal)).contiguous()
            counts, lengths = torch.ones_like(diagonal)[None, None], (length, length)
            mask = BlockMask.from_kv_blocks(
                counts, indices, mask_mod=lambda b, h, i, j: j <= i, seq_lengths=lengths
            )
        gc.collect()  # Or what the longer call left is freed during the shorter one.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(provider, *qkv, mask).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert peak(130_000) < 11 * peak(13_000)
