"""Gets binaries ready, side by side: Triton's passes release the GIL, and ptxas is a process."""

import functools
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import triton

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.runtime.binary import Binary
from attention_dispatch.request import capability_of
from attention_dispatch.utils.log import logger

_QUIET_SECONDS = 1.0
_lock = threading.Lock()
# By this process, on compiling and loading, for `run --report`.
seconds_spent = 0.0


def prepare(binaries: list[Binary]) -> None:
    """Each becomes ready, or gets a `failure`. They are of one device."""
    if all([binary.is_ready for binary in binaries]):  # Without waiting for another thread's compile.
        return
    with _lock, _counting_seconds():
        waiting = [binary for binary in dict.fromkeys(binaries) if not (binary.is_ready or binary.failure)]
        if not waiting:
            return
        start, device = time.perf_counter(), waiting[0].device
        try:
            with _best_assembler(device):
                results = _compile(waiting)
                if unwritten := [one for one in waiting if isinstance(results[one].exception(), OSError)]:
                    with _spare_cache():
                        results |= _compile(unwritten)
        except Exception as error:  # Triton raises every kind.
            for binary in waiting:
                binary.fail("compiled", error)
            return
        for binary, result in results.items():
            try:
                with torch.cuda.device(device):
                    binary.load(result.result())
            except Exception as error:
                binary.fail("compiled" if result.exception() else "loaded", error)
        names = ", ".join(binary.name for binary in waiting)
        logger.debug("compiling and loading %s took %.1f s", names, time.perf_counter() - start)


def require(binaries: list[Binary]) -> None:
    """Makes them all ready, or raises `KernelFailure`."""
    for binary in binaries:
        if not binary.is_ready:
            prepare(binaries)
            if binary.failure:
                raise KernelFailure(binary.failure)


@contextmanager
def _counting_seconds() -> Iterator[None]:
    global seconds_spent
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds_spent += time.perf_counter() - start


def _compile(binaries: list[Binary]) -> dict[Binary, Future[Any]]:
    """Parsing holds the GIL, so they take turns at that. Gluon's go first, as their later stages are long."""
    results, turn, notice = {}, threading.Semaphore(0), threading.Timer(_QUIET_SECONDS, _tell_once)

    def compile_one(binary: Binary) -> Any:
        with ExitStack() as parsed:
            parsed.callback(turn.release)

            @contextmanager
            def parsing() -> Iterator[None]:
                if notice.ident is None:
                    notice.start()
                with parsed:
                    yield

            return binary.compile(parsing())

    with ExitStack() as stack:
        stack.callback(notice.cancel)
        pool = stack.enter_context(ThreadPoolExecutor(len(binaries), "attention_dispatch"))
        for binary in sorted(binaries, key=lambda binary: not binary.kernel.is_gluon()):
            results[binary] = pool.submit(compile_one, binary)
            turn.acquire()
    return results


@functools.cache
def _tell_once() -> None:
    kept = f"Triton keeps them in {triton.knobs.cache.dir}"
    if _spare_folder.cache_info().currsize:
        kept = "to keep them, set TRITON_CACHE_DIR to a folder that can be written"
    print(f"attention-dispatch: compiling GPU kernels, for a few seconds; {kept}", file=sys.stderr)


@functools.cache
def _spare_folder() -> tempfile.TemporaryDirectory[str]:
    """This process's own: with a name that could be guessed, another user could leave a kernel there."""
    return tempfile.TemporaryDirectory(prefix="attention-dispatch-")


@contextmanager
def _spare_cache() -> Iterator[None]:
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = _spare_folder().name
        yield


@contextmanager
def _best_assembler(device: int) -> Iterator[None]:
    """For sm_90, Triton 3.9 takes its ptxas 13.4, which spills in our main loops. Its 12.9 does not."""
    with triton.knobs.nvidia.scope():
        if triton.__version__.startswith("3.9.") and capability_of(device) == (9, 0):
            triton.knobs.nvidia.ptxas_blackwell = triton.knobs.nvidia.ptxas.path
        yield
