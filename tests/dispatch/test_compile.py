"""Whole-graph compilation, export and CUDA graphs keep the choice."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from attention_dispatch import (
    FallbackWarning,
    apply_provider,
    attention_dispatch,
    attention_provider,
    bind,
    masks,
    record,
    set_default_provider,
)
from attention_dispatch.backends import native_math
from attention_dispatch.scope.state import state
from tests import reference
from tests.probes import qkv, run_python, stack
from tests.reference import relative_error

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("probes", "installed")]
whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
X = torch.randn(2, 5, 16)
CUDA_PROVIDERS = ["auto", "native_cudnn", "native_efficient", "native_flash", "native_math"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def test_a_block_outside_gives_each_provider_one_graph():
    counter = CompileCounterWithBackend("eager")
    model, expected = whole(stack(1), backend=counter), {n: stack(n)(X) for n in (1, 2, 3, 6)}
    for _ in range(2):
        torch.testing.assert_close(model(X), expected[1])
        for factor, name, options in [(2, "times_2", {}), (3, "times_3", {}), (6, "times_3", {"gain": 2})]:
            with attention_provider(name, **options):
                torch.testing.assert_close(model(X), expected[factor])
    assert counter.frame_count == 4
    set_default_provider("times_2")
    torch.testing.assert_close(model(X), expected[2])


@pytest.mark.parametrize("dynamic", [False, True])
def test_blocks_and_arguments_inside(dynamic):
    @attention_provider("times_5")
    def decorated(q, k, v):
        return attention_dispatch(q, k, v)

    def function(q, k, v, options):
        with attention_provider("times_2", gain=1.5, fallback="error"):
            inner = bind(attention_dispatch)(q, k, v)
            overridden = attention_dispatch(q, k, v, attention_kwargs=options)
        named = attention_dispatch(q, k, v, provider="picky,times_7")
        return inner, overridden, named, decorated(q, k, v), attention_dispatch(q, k, v)

    compiled, exact = whole(function, dynamic=dynamic), reference.attention(*qkv())[0]
    for outer, gain in [(1, 2.0), (8, 2.0), (8, 3.0)]:
        with attention_provider(f"times_{outer}"):
            results = compiled(*qkv(), {"gain": gain, "min_seq": 2})
        for out, factor in zip(results, (3, 2 * gain, 7, 5, outer), strict=True):
            assert relative_error(out, factor * exact) < 1e-5
    assert state.block is None


def test_a_graph_break_inside_a_block():
    def function(q, k, v):
        with attention_provider("times_2"):
            torch._dynamo.graph_break()
            inner = attention_dispatch(q, k, v)
        return inner + attention_dispatch(q, k, v)

    out = torch.compile(function, backend="eager")(*qkv())
    assert relative_error(out, 3 * reference.attention(*qkv())[0]) < 1e-5 and state.block is None


def test_apply_provider_before_and_after_compiling():
    model = stack(1, 1)
    apply_provider(model[0], "times_2")
    compiled = whole(model)
    torch.testing.assert_close(compiled(X), stack(2, 1)(X))
    handle = apply_provider(model[1], "times_3")
    torch.testing.assert_close(compiled(X), stack(2, 3)(X))
    handle.remove()
    apply_provider(compiled, "times_4")
    torch.testing.assert_close(compiled(X), stack(2, 4)(X))


def test_layers_compiled_one_by_one_keep_their_own():
    model = stack(1, 1, 1)
    apply_provider(model[1], "times_2"), apply_provider(model[2], "times_3")
    for layer in model:
        layer.compile(fullgraph=True, backend="eager")
    torch.testing.assert_close(model(X), stack(1, 2, 3)(X))


@pytest.mark.parametrize("provider", ["auto", "native", "native_flash", "native_math"])
def test_one_graph_serves_every_length(provider):
    def function(q, k, v, keep):
        window = masks.sliding_window(4) & masks.key_padding(keep)
        return attention_dispatch(q, k, v, is_causal=True), attention_dispatch(q, k, v, window)

    compiled = whole(function, dynamic=True)
    # Counting the backend's calls won't do: Dynamo starts its first compile again to fix a dynamic float.
    for length, stance in [(9, "default"), (16, "fail_on_recompile"), (33, "fail_on_recompile")]:
        inputs, keep = qkv(2, 3, length, 8, requires_grad=True), torch.rand(2, length) < 0.8
        with attention_provider(provider, fallback="error"), torch.compiler.set_stance(stance):
            found = sum(compiled(*inputs, keep))
        window = torch.ones(length, length).bool().tril().triu(-4) & keep[:, None, None]
        expected = reference.attention(*inputs, causal=True)[0] + reference.attention(*inputs, keep=window)[0]
        assert relative_error(found, expected) < 1e-5
        assert (
            relative_error(*(torch.autograd.grad(x.square().sum(), inputs[1])[0] for x in (found, expected)))
            < 1e-5
        )


def test_every_extra_in_chunks_under_autocast(monkeypatch):
    monkeypatch.setattr(native_math, "CPU_CHUNK_SCORES", 200)
    inputs, sinks = qkv(2, 2, 9, 8, dtype=torch.bfloat16, requires_grad=True), torch.randn(2)

    def function(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return attention_dispatch(
                q.float(),
                k,
                v,
                softcap=2.0,
                sinks=sinks,
                score_mod=lambda s, b, h, i, j: s + j,
                return_lse=True,
            )

    found = whole(function, dynamic=True)(*inputs)
    expected = reference.attention(*inputs, softcap=2.0, sinks=sinks, bias=torch.arange(9))
    assert relative_error(found[0], expected[0]) < 2**-7 and relative_error(found[1], expected[1]) < 1e-5
    assert relative_error(*(torch.autograd.grad(x[0].sum(), inputs[2])[0] for x in (found, expected))) < 2**-7


@pytest.mark.parametrize("dynamic", [False, True])
def test_fallback_warns_while_tracing_and_record_stays_empty(dynamic):
    with (
        attention_provider("picky", checks=True),
        record() as calls,
        pytest.warns(FallbackWarning, match="picky"),
    ):
        out = whole(attention_dispatch, dynamic=dynamic)(*qkv())
    assert calls == [] and relative_error(out, reference.attention(*qkv())[0]) < 1e-5


def test_multihead_attention():
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    compiled = whole(layer)
    with torch.inference_mode():
        expected, _ = layer(X, X, X)
        for factor in (2, 3):
            with attention_provider(f"times_{factor}"):
                torch.testing.assert_close(compiled(X, X, X, need_weights=False)[0], factor * expected)


def test_a_second_process_takes_no_stale_graph_from_the_disk_cache(tmp_path):
    code = """
        import os, torch, attention_dispatch as ad
        from tests.probes import PROBES
        for name, adapter in PROBES.items():
            ad.register_provider(name, adapter)
        ad.install()
        torch.manual_seed(0)
        layer, x = torch.nn.MultiheadAttention(8, 1, bias=False), torch.randn(3, 8)
        with torch.no_grad():
            out = torch.compile(layer, fullgraph=True)(x, x, x, need_weights=False)[0]
            print(round((out.norm() / layer(x, x, x)[0].norm()).item(), 2))
    """
    for factor in (2, 3):  # The compiled call is also the first to read the variable.
        printed = run_python(code, ATTN_PROVIDER=f"times_{factor}", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
        assert float(printed) == factor


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("provider, factor", [("auto", 1), ("native_flash", 1), ("times_2", 2)])
def test_export_with_a_dynamic_length(strict, provider, factor):
    with attention_provider(provider, fallback="error"):
        length = torch.export.Dim("length", min=2, max=100_000)
        program = torch.export.export(stack(1), (X,), dynamic_shapes=({1: length},), strict=strict)
    longer = torch.randn(2, 11, 16)
    torch.testing.assert_close(program.module()(longer), stack(factor)(longer))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_each_modules_provider(strict):
    model = stack(1, 1)
    apply_provider(model, "times_2"), apply_provider(model[1], "times_3")
    program = torch.export.export(model, (X,), strict=strict)
    torch.testing.assert_close(program.module()(X), stack(2, 3)(X))


@pytest.mark.gpu
@pytest.mark.parametrize("provider", CUDA_PROVIDERS)
def test_inductor_on_the_gpu(provider):
    masked = provider != "native_flash"
    compiled = torch.compile(attention_dispatch, fullgraph=True, dynamic=True)
    for length in (70, 128):
        inputs = qkv(2, 4, length, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        keep = torch.rand(2, 1, 1, length, device="cuda") < 0.8 if masked else None
        with attention_provider(provider, fallback="error"):
            found = compiled(*inputs, keep, is_causal=not masked)
        expected, _ = reference.attention(*inputs, keep=keep, causal=not masked)
        assert relative_error(found, expected) < 2**-7
        assert (
            relative_error(*(torch.autograd.grad(x.square().sum(), inputs[1])[0] for x in (found, expected)))
            < 2**-6
        )


@pytest.mark.gpu
@pytest.mark.parametrize("provider", [name for name in CUDA_PROVIDERS if name != "native_flash"])
def test_cuda_graph_replays_with_new_mask_contents(provider):
    inputs = qkv(2, 4, 200, 64, device="cuda", dtype=torch.bfloat16)
    keep, graph = torch.ones(2, 1, 200, 200, dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()
    with attention_provider(provider, fallback="error", checks=True):
        attention_dispatch(*inputs, keep)
        with torch.cuda.graph(graph):
            out = attention_dispatch(*inputs, keep)
    for share in (0.5, 0.01):
        keep.copy_(torch.rand_like(keep, dtype=torch.float32) < share)
        graph.replay()
        assert relative_error(out, reference.attention(*inputs, keep=keep)[0]) < 2**-7
