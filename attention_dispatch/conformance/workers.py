"""Runs cases in other processes, so that a crash or a hang costs one case and compilers work side by side."""

import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import torch

from attention_dispatch.conformance import streams, suites
from attention_dispatch.conformance.outcomes import Outcome

# A huge case takes up to about 15 GiB.
_MOST_HUGE_AT_ONCE = 3
# After this many, a provider's other cases are skipped: each could cost the whole timeout.
_MOST_HANGS = 2


@dataclass
class Shard:
    """The cases of one provider that share compiled kernels, and so are best run by one process."""

    provider: str
    cases: list[str]
    huge: bool
    named: bool


def _serve(connection: Connection, device: torch.device, threads: int) -> None:
    # Ctrl-C ends a worker on the spot, even inside a compiler. The parent reports it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.name != "nt":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    torch.set_num_threads(threads)
    # The workers already fill the cores, and a pool of compile processes for each would not fit.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        while True:
            provider, case, named = connection.recv()
            connection.send((suites.run_case(provider, case, device, named), _is_usable(device)))


def _is_usable(device: torch.device) -> bool:
    """After a kernel's fault, every CUDA call of the process fails. After a broken capture, some may."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return not streams.broken_graphs


@contextmanager
def _fork_server() -> Iterator[None]:
    """The server imports torch for seconds. Ctrl-C must neither print its traceback nor leave it behind."""
    if os.name == "nt":
        yield
        return
    from multiprocessing import forkserver, resource_tracker

    resource_tracker.ensure_running()  # First, as it unblocks the signal.
    server: Any = forkserver._forkserver
    earlier = server._forkserver_pid
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield
    except KeyboardInterrupt:
        if server._forkserver_pid != earlier:
            os.kill(server._forkserver_pid, signal.SIGKILL)
        raise


class _Worker:
    def __init__(self, device: torch.device, threads: int) -> None:
        # A fork of a server that has imported torch starts in milliseconds, and holds no CUDA state.
        context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
        context.set_forkserver_preload([__name__])
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, device, threads))  # type: ignore[attr-defined]
        with _fork_server():
            self.process.start()
        theirs.close()
        self.providers: set[str] = set()
        self.started = 0.0

    def begin(self, shard: Shard) -> None:
        self.providers.add(shard.provider)
        self.started = time.monotonic()
        with suppress(BrokenPipeError):  # Its death is reported when its answer is read.
            self.connection.send((shard.provider, shard.cases[0], shard.named))

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def run(
    shards: list[Shard], device: torch.device, jobs: int, timeout_s: float
) -> Generator[Outcome, None, None]:
    """Yields each outcome as it comes."""
    threads = max(torch.get_num_threads() // jobs, 1)
    waiting = list(shards)
    idle: list[_Worker] = []
    busy: dict[_Worker, Shard] = {}
    hangs: Counter[str] = Counter()
    with ExitStack() as at_the_end:
        while waiting or busy:
            while len(busy) < jobs and (shard := _take(waiting, busy, idle[-1] if idle else None)):
                worker = idle.pop() if idle else at_the_end.enter_context(closing(_Worker(device, threads)))
                busy[worker] = shard
                worker.begin(shard)
            deadline = min(worker.started for worker in busy) + timeout_s
            wait([worker.connection for worker in busy], max(deadline - time.monotonic(), 0))

            for worker, shard in list(busy.items()):
                answered = worker.connection.poll()
                if not answered and time.monotonic() < worker.started + timeout_s:
                    continue
                provider, case = shard.provider, shard.cases.pop(0)
                if answered:
                    outcome, is_sound = _receive(worker, provider, case)
                else:
                    outcome = suites.wrong(provider, case, f"gave no answer in {timeout_s:g} s")
                    is_sound = False
                    hangs[provider] += 1
                yield outcome

                del busy[worker]
                if outcome.status == "unavailable" or hangs[provider] >= _MOST_HANGS:
                    dropped = [shard, *(other for other in waiting if other.provider == provider)]
                    waiting = [other for other in waiting if other.provider != provider]
                    if hangs[provider]:
                        reason = "earlier cases hung"
                        for name in (name for each in dropped for name in each.cases):
                            yield Outcome(provider=provider, case=name, status="skipped", reason=reason)
                    shard.cases.clear()
                if not is_sound:
                    worker.close()
                    waiting[:0] = [shard] if shard.cases else []
                elif shard.cases:
                    busy[worker] = shard
                    worker.begin(shard)
                else:
                    idle.append(worker)


def _take(waiting: list[Shard], busy: dict[_Worker, Shard], worker: _Worker | None) -> Shard | None:
    """The next shard; for choice, one whose library this worker has imported already."""
    room_for_huge = sum(shard.huge for shard in busy.values()) < _MOST_HUGE_AT_ONCE
    ready = [shard for shard in waiting if room_for_huge or not shard.huge]
    familiar = [shard for shard in ready if worker and shard.provider in worker.providers]
    shard = next(iter(familiar or ready), None)
    if shard is not None:
        waiting.remove(shard)
    return shard


def _receive(worker: _Worker, provider: str, case: str) -> tuple[Outcome, bool]:
    """The outcome, and whether the worker can take another case."""
    try:
        return worker.connection.recv()
    except (EOFError, OSError):
        worker.process.join(5)
        reason = f"crashed its process, with exit code {worker.process.exitcode}"
        return suites.wrong(provider, case, reason), False
