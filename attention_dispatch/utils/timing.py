"""Times several callables against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from attention_dispatch.compat.torch_names import stall_gpu

ROUNDS = 5
# What triton's `do_bench` clears: several times the L2 cache of any present GPU.
_FLUSH_BYTES = 256 * 2**20
# More calls could fill the launch queue, and the wait for it would count as host time.
_MOST_CALLS = 40
_CYCLES_PER_MS = 2e6  # About, on present GPUs.


class Timing(NamedTuple):
    """`ms` is the median of `rounds_ms`. `host_us` is how long a GPU call keeps Python busy."""

    ms: float
    rounds_ms: list[float]
    host_us: float | None


def time_alternately(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    budget_s: float = 0.1,
    rounds: int = ROUNDS,
    calls: int | None = None,
    head_start_ms: float = 0.0,
    back_to_back: bool = False,
) -> dict[str, Timing]:
    """Times callables that have each run once already, so that nothing is left to compile.

    They take turns, since a GPU's clock drifts with its temperature. Each gets about `budget_s` in all, but
    at least one call a round. `calls` fixes the calls a round instead, as collectives need on every rank.
    With `head_start_ms` the GPU idles that long before each call, so that Python's time does not show.
    `back_to_back` takes the wall clock over a round's calls instead, with warm caches, so that it all shows.
    """
    on_gpu = device.type == "cuda"
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device) if on_gpu else None

    def turn(call: Callable[[], object], count: int) -> tuple[float, float]:
        if back_to_back and on_gpu:
            return _by_wall_clock(call, count, device)
        return _turn(call, count, flush, head_start_ms)

    counts = {}
    for name, call in contenders.items():
        ms, host_ms = turn(call, 1)
        fitting = int(1e3 * budget_s / rounds / (max(ms, host_ms) + head_start_ms))
        counts[name] = calls or min(max(fitting, 1), _MOST_CALLS)

    order, shuffler = list(contenders), random.Random(0)
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in order}
    for _ in range(rounds):
        for name in order:
            turns[name].append(turn(contenders[name], counts[name]))
        shuffler.shuffle(order)  # Whoever follows a power-hungry kernel finds the clock lowered.

    timings = {}
    for name, results in turns.items():
        rounds_ms = [ms for ms, _ in results]
        host_us = None if flush is None else 1e3 * statistics.median(host_ms for _, host_ms in results)
        timings[name] = Timing(statistics.median(rounds_ms), rounds_ms, host_us)
    return timings


def _turn(
    call: Callable[[], object], count: int, flush: torch.Tensor | None, head_start_ms: float
) -> tuple[float, float]:
    """The median milliseconds of `count` calls: on the device, and on the host."""
    if flush is None:
        ms = statistics.median(_host_ms(call) for _ in range(count))
        return ms, ms
    stream = torch.cuda.current_stream(flush.device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    host_ms = []
    # A training step hands its backward to autograd's thread once. Here that would count for every call.
    with torch.autograd.set_multithreading_enabled(False):
        call()  # Untimed: it fills the GPU's queue, and cuDNN plans anew for each thread.
        for start, end in events:
            if head_start_ms:
                stall_gpu(int(head_start_ms * _CYCLES_PER_MS))
            flush.zero_()
            start.record(stream)
            host_ms.append(_host_ms(call))
            end.record(stream)
    stream.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events), statistics.median(host_ms)


def _by_wall_clock(call: Callable[[], object], count: int, device: torch.device) -> tuple[float, float]:
    """The mean milliseconds of `count` calls: until the GPU is done, and until they are queued."""
    with torch.autograd.set_multithreading_enabled(False):
        call()
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(count):
            call()
        queued = time.perf_counter()
        torch.cuda.synchronize(device)
    return 1e3 * (time.perf_counter() - start) / count, 1e3 * (queued - start) / count


def as_graph(call: Callable[[], object], device: torch.device) -> Callable[[], None]:
    """What replays it. `torch.cuda.graph` would first collect garbage, which takes longer than the timing."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    torch.cuda.synchronize(device)
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
        call()
        stream.synchronize()
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    return graph.replay


def _host_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)
