"""Calls on a CUDA stream that is not the default one, and in a CUDA graph."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from attention_dispatch.compat.torch_names import end_allocating_to_pool, stall_gpu, tree_map
from attention_dispatch.conformance.calls import CaseCall
from attention_dispatch.conformance.comparison import Comparison, Errors

# About 50 ms, which is far more than the host needs to queue a call whose kernels are compiled.
_STALL_CYCLES = 10**8

# torch's allocators may still point to these. A worker that has one is replaced.
broken_graphs: list[torch.cuda.CUDAGraph] = []


def side_stream(comparison: Comparison) -> Iterator[Errors]:
    """One stream is stalled, so that a launch on the default one loses its race every time.

    While the side stream stalls, such a launch runs before its inputs are written. While the default one
    does, it runs after its results have been copied.
    """
    with torch.cuda.device(comparison.device):
        side, default = torch.cuda.Stream(), torch.cuda.default_stream()
        # The first round compiles, and would outlast any stall.
        for seed, stalled in enumerate((None, side, default, side, default)):
            call, given = (comparison.case.build(comparison.device, seed) for _ in range(2))
            for tensor in (*given.qkv, *given.upstream):
                tensor.zero_()
            torch.cuda.synchronize()
            try:
                if stalled is not None:
                    with torch.cuda.stream(stalled):
                        stall_gpu(_STALL_CYCLES)
                with torch.cuda.stream(side):
                    _fill(given, call)
                    results = comparison.run(given)
                    copies = tree_map(lambda x: None if x is None else x.clone(), results)
            finally:
                torch.cuda.synchronize()
            yield comparison.judge(call, copies)


def cuda_graph(comparison: Comparison) -> Iterator[Errors]:
    """Captured once, then replayed on new inputs, a tensor mask among them."""
    with torch.cuda.device(comparison.device):
        static, *calls = comparison.calls(3)
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                for _ in range(comparison.case.rounds):  # As torch advises: a capture can't compile or tune.
                    comparison.run(static)
                with _capture() as graph:
                    results = comparison.run(static)
        finally:
            torch.cuda.synchronize()
        for call in calls:
            _fill(static, call)
            graph.replay()
            yield comparison.judge(call, results)


@torch.no_grad()
def _fill(target: CaseCall, source: CaseCall) -> None:
    for into, new in zip(_tensors(target), _tensors(source), strict=True):
        into.copy_(new)


def _tensors(call: CaseCall) -> list[torch.Tensor]:
    return [*call.qkv, *call.upstream, *(x for x in call.arguments.values() if type(x) is torch.Tensor)]


@contextmanager
def _capture() -> Iterator[torch.cuda.CUDAGraph]:
    """On the current stream. `torch.cuda.graph` does not restore the stream after a broken capture."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize()
    gc.collect()  # Freeing an earlier graph would break this capture.
    graph.capture_begin(pool)
    try:
        torch.zeros(1, device="cuda")  # torch warns of an empty graph, which a decline would leave.
        yield graph
    except BaseException:
        with suppress(RuntimeError):  # The first error names the cause.
            _end_capture(graph, pool)
        raise
    _end_capture(graph, pool)


def _end_capture(graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        broken_graphs.append(graph)
        # torch raises before it tells its allocator and its generator that the capture is over.
        with suppress(RuntimeError):
            end_allocating_to_pool(torch.cuda.current_device(), pool)
        with suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
            sound = torch.cuda.CUDAGraph()
            sound.capture_begin()
            try:
                torch.zeros(1, device="cuda")
            finally:
                sound.capture_end()
        raise
