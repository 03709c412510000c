"""The report's counts and times, on a clock that only the provider moves."""

import gc
import random
import time
import types
import weakref
from contextlib import ExitStack

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from attention_dispatch import attention_dispatch, attention_provider, linear_attention, register_provider
from attention_dispatch.reporting import meter as meter_module
from attention_dispatch.reporting import metering, series
from attention_dispatch.reporting.meter import Meter
from attention_dispatch.reporting.replays import count_replays
from attention_dispatch.reporting.summary import summary
from attention_dispatch.request import Result
from tests.cli.commands import command, reports, rows_of
from tests.probes import gradients, qkv, stack
from tests.provider_checks import never_waiting

X = torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def meter(installed):
    with metering(Meter()) as meter:
        yield meter


def rows(meter):
    return rows_of(summary(meter.kinds.values(), time.monotonic() + 60)[1])


def counts(meter):
    return {(row["provider"], row["kind"]): int(row["calls"]) for row in rows(meter)}


@pytest.fixture
def spend(monkeypatch):
    """Provider "clocked" takes a millisecond for each key, and its backward three, in two nodes."""
    now = [0.0]
    monkeypatch.setattr(series, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(series, "_random", random.Random(0))

    class Spend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, forward_ms, backward_ms):
            now[0], ctx.ms = now[0] + forward_ms / 1e3, backward_ms
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            now[0] += ctx.ms / 1e3
            return grad, None, None

    class Clocked:
        def decline(self, request, options):
            return None

        def run(self, request, options):
            keys = request.k_len
            return Result(Spend.apply(Spend.apply(request.query, keys, keys), 0, 2 * keys))

    register_provider("clocked", Clocked())
    with attention_provider("clocked"):
        yield Spend.apply


def test_times_are_the_calls_own_forward_and_backward(meter, spend):
    q, k, v = qkv(requires_grad=True)
    for _ in range(100):
        spend(attention_dispatch(spend(q, 70, 70), k, v), 90, 90).sum().backward()
    (row,) = rows(meter)
    assert [row[x] for x in ("calls", "ms a call", "forward s", "backward s")] == ["100", "5", "0.5", "1.5"]


@pytest.mark.parametrize("order", ["growing", "drawn"])
def test_changing_lengths_give_one_row_a_fair_time_and_bounded_memory(meter, spend, order, monkeypatch):
    monkeypatch.setattr(meter_module, "_MOST_SHAPES", 50)
    q, keys = torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 1000, 1)
    lengths = list(range(1, 1001))
    if order == "drawn":
        random.Random(0).shuffle(lengths)
    for length in lengths:
        attention_dispatch(q, keys[:, :, :length], keys[:, :, :length])
    (row,) = rows(meter)
    assert (row["calls"], row["key"], row["backward s"]) == ("1000", "(1, 1, 1-1000, 1)", "-")
    assert float(row["forward s"]) == pytest.approx(sum(lengths) / 1e3, rel=0.1)
    assert len(meter._by_shape) <= 50 and len(meter.kinds) == 11


def test_few_calls_are_timed_and_a_stall_is_not_multiplied():
    calls, timed = series.Series(), 0
    while calls.count < 10**6:
        calls.count, timed = calls.due, timed + 1
        calls.schedule()
        calls.add(types.SimpleNamespace(ms=lambda _, ms=1e4 if calls.count > 9e5 else 2: ms))
    assert timed < 500 and len(calls._spans) <= 64 and calls.mean_ms(0) == 2


def test_too_many_kinds_share_a_row_and_lose_no_call(meter, monkeypatch):
    monkeypatch.setattr(meter_module, "_MOST_KINDS", 3)
    for power in range(8):
        attention_dispatch(*qkv(1, 1, 2**power, 4))
    assert len(meter.kinds) == 4
    assert {row["query"]: row["calls"] for row in rows(meter)}["others"] == "5"
    assert summary(meter.kinds.values(), 0)[0].startswith("8 attention call(s)")


def test_kinds_and_fallbacks_are_told_apart(meter, probes):
    q, k, v = qkv()
    attention_dispatch(q, k, v), attention_dispatch(q, k, v, is_causal=True)
    attention_dispatch(q, k, v, torch.ones(5, 5, dtype=torch.bool), provider="native_math")
    with attention_provider("picky", fallback="quiet"):
        attention_dispatch(q, k, v)
    nested = torch.nested.nested_tensor([torch.randn(3, 2, 8), torch.randn(4, 2, 8)], layout=torch.jagged)
    attention_dispatch(*[nested.transpose(1, 2)] * 3, is_causal=False)
    assert sorted((row["kind"], row["provider"], row["query"]) for row in rows(meter)) == [
        ("causal", "native", "(2, 2, 5, 8)"),
        ("fallback", "native", "(2, 2, 5, 8)"),
        ("mask", "native_math", "(2, 2, 5, 8)"),
        ("plain", "native", "(*, *, *, *)"),
        ("plain", "native", "(2, 2, 5, 8)"),
    ]
    assert "picky: head size 8 is not to its taste" in summary(meter.kinds.values(), 0)[1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_has_two_forwards_and_one_backward(meter, reentrant):
    checkpoint(stack(1, 1), X.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()
    found = {row["kind"]: (row["calls"], row["backward s"] != "-") for row in rows(meter)}
    assert found == {"causal": ("2", not reentrant), "causal,recomputed": ("2", reentrant)}


def test_it_changes_no_result_or_random_number_and_holds_no_tensor(installed):
    def step():
        model = stack(1, 1)
        random.seed(0)
        x = X.clone()
        with attention_provider("native_math"):
            model(x).sum().backward()
            model(x)
        return weakref.ref(x), gradients(model), random.random(), torch.rand(1).item()

    _, expected, *numbers = step()
    gc.disable()
    try:
        with metering(Meter()) as meter:
            x, found, *others = step()
        assert x() is None
    finally:
        gc.enable()
    assert torch.equal(found, expected) and others == numbers
    assert counts(meter) == {("native_math", "causal"): 4}


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiled_calls_count_once_a_run_in_an_unchanged_graph(installed, checkpointed):
    graphs = []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op == "call_method"])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def run():
        torch.compiler.reset()
        model = stack(1, 1, 1)
        forward = (lambda x: checkpoint(model, x, use_reentrant=False)) if checkpointed else model
        compiled = torch.compile(forward, backend=backend, fullgraph=True)
        for length in (5, 5, 4, 3):
            compiled(X[:, :length].contiguous()).sum().backward()
        return gradients(model)

    expected = run()
    with metering(Meter()) as meter:
        assert torch.equal(run(), expected)
    assert len(graphs) == 4 and graphs[:2] == graphs[2:]
    found = {row["query"]: (row["calls"], row["kind"]) for row in rows(meter)}
    assert found == {"(2, 2, 5, 8)": ("6", "causal,compiled"), "(2, 2, *, 8)": ("6", "causal,compiled")}


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_counts_nothing(meter, strict):
    torch.export.export(stack(1), (X,), strict=strict)
    assert not rows(meter)


def test_linear_attention_is_counted_and_timed(meter):
    linear_attention(*qkv(requires_grad=True)).sum().backward()
    (row,) = rows(meter)
    assert (row["calls"], row["kind"], row["provider"]) == ("1", "linear", "native")
    assert "-" not in (row["forward s"], row["backward s"])


def test_a_bad_call_still_gets_sdpas_error(meter):
    with pytest.raises(TypeError, match="'key' .*must be Tensor"):
        attention_dispatch(X, None, X)


def test_a_graphs_calls_count_at_each_replay():
    class Graph:
        capture_end = replay = lambda self: None

    meter, graph = Meter(), Graph()
    with metering(meter), ExitStack() as undo:
        count_replays(undo, Graph, meter)
        attention_dispatch(*qkv())
        meter.captured.update(dict.fromkeys(meter.kinds.values(), 3))
        graph.capture_end(), Graph().capture_end()
        graph.replay(), graph.replay()
    assert counts(meter) == {("native", "plain"): 1 + 2 * 3}


def on_gpu(**options):
    return qkv(2, 4, 512, 64, device="cuda", dtype=torch.bfloat16, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("provider", ["triton", "native"])
def test_on_a_gpu_it_times_both_passes_without_waiting(meter, own_kernels, provider):
    q, k, v = on_gpu(requires_grad=True)
    attention_dispatch(q, k, v, provider=provider).sum().backward()
    with never_waiting():
        for _ in range(39):
            attention_dispatch(q, k, v, provider=provider).sum().backward()
    (row,) = rows(meter)
    assert (row["calls"], row["provider"]) == ("40", provider) and "-" not in (
        row["forward s"],
        row["backward s"],
    )


@pytest.mark.gpu
def test_a_cuda_graph_is_captured_whole_and_counted_by_its_replays(meter, own_kernels):
    q, k, v = on_gpu()
    attention_dispatch(q, k, v, provider="triton")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention_dispatch(q, k, v, provider="triton")
    for _ in range(5):
        graph.replay()
    assert torch.equal(out, attention_dispatch(q, k, v, provider="triton"))
    assert counts(meter) == {("triton", "plain"): 2, ("triton", "replayed"): 5}


@pytest.mark.gpu
def test_on_a_gpu_the_command_reports_compiled_calls_and_compile_time(own_kernels, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch\n"
        "x = torch.randn(2, 4, 512, 64, device='cuda').bfloat16().requires_grad_()\n"
        "attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x)\n"
        "attend = torch.compile(attend, backend='aot_eager', fullgraph=True)\n"
        "for _ in range(5):\n"
        "    attend(x).sum().backward()\n"
    )
    done = command("run", "--provider", "triton", "--report", script, TRITON_CACHE_DIR=str(tmp_path))
    ((heading, (row,)),) = reports(done.stderr)
    assert (row["calls"], row["kind"], row["provider"]) == ("5", "compiled", "triton")
    assert "-" not in (row["forward s"], row["backward s"]) and "took 0.0 s" not in heading.split(";")[1]
