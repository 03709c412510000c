"""Switches the meter on, and prints its report however the process ends."""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from attention_dispatch.compat.torch_names import is_capturing
from attention_dispatch.reporting import compiled, first_call
from attention_dispatch.reporting.meter import Meter
from attention_dispatch.reporting.replays import count_replays
from attention_dispatch.reporting.summary import summary
from attention_dispatch.reporting.termination import Termination
from attention_dispatch.scope import recording
from attention_dispatch.utils.import_hooks import when_imported

# For the GPU to reach the timed calls, once the script has ended.
_WAIT_S = 5.0
_for_good = ExitStack()


@contextmanager
def metering(meter: Meter) -> Iterator[Meter]:
    """Inside, `meter` sees the calls of every thread."""
    _meter_operators()
    with ExitStack() as undo:
        count_replays(undo, torch.cuda.CUDAGraph, meter)
        undo.callback(setattr, recording, "meter", recording.meter)
        recording.meter = meter
        yield meter


@functools.cache  # An operator takes no second kernel.
def _meter_operators() -> None:
    when_imported(_for_good, "attention_dispatch.kernels.ops.library", compiled.meter_operators)


def report_at_exit(inbox: str) -> None:
    """A process that has a call says so to the socket `inbox`, which tells `run` that there is a report."""
    reporter = _Reporter(inbox)
    _for_good.enter_context(metering(reporter.meter))
    reporter.termination.watch()
    os.register_at_fork(after_in_child=reporter.after_fork)
    atexit.register(reporter.print, _WAIT_S)


class _Reporter:
    def __init__(self, inbox: str) -> None:
        self.inbox, self.meter = inbox, Meter(self.on_first_call)
        self.termination = Termination(self.print)
        self.rank: object = None
        self.printed_calls, self.parents_compile_s = 0, 0.0
        self.parents_kinds: list[object] = []

    def on_first_call(self) -> None:
        first_call.announce(self.inbox)
        self.rank = _rank()  # At exit, the process group has gone.
        self.termination.watch()
        if multiprocessing.parent_process() is not None:  # A forked worker runs no exit handlers but these.
            multiprocessing.util.Finalize(None, self.print, (_WAIT_S,), exitpriority=0)

    def after_fork(self) -> None:
        self.termination.leave_to_parent()
        self.parents_kinds.append(self.meter.forget())
        self.printed_calls, self.parents_compile_s = 0, _compile_seconds()

    def print(self, wait_s: float = 0.0) -> None:
        """Nothing, if no call has come since the last time."""
        kinds = list(self.meter.kinds.values())
        calls = sum(kind.forward.count for kind in kinds)
        if calls == self.printed_calls:
            return
        if any(kind.label.device.type == "cuda" for kind in kinds) and _is_capturing():
            kinds = [kind.untimed() for kind in kinds]  # Reading an event would spoil the capture.
        totals, listing = summary(kinds, time.monotonic() + wait_s)
        rank = _rank() if self.rank is None else self.rank
        who = f"process {os.getpid()}" if rank is None else f"rank {rank}, process {os.getpid()}"
        compiling = f"compiling our kernels took {_compile_seconds() - self.parents_compile_s:.1f} s"
        self.printed_calls = calls
        # In one write, so that ranks don't mix their lines, and unbuffered, for a signal handler's sake.
        with suppress(OSError):
            os.write(2, f"\nattention-dispatch, {who}: {totals}; {compiling}\n{listing}\n".encode())


def _is_capturing() -> bool:
    try:
        return is_capturing()
    except RuntimeError:  # The script has ended on a CUDA error.
        return False


def _rank() -> object:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return os.environ.get("RANK")


def _compile_seconds() -> float:
    compiler: Any = sys.modules.get("attention_dispatch.kernels.runtime.compiler")  # It would load Triton.
    return getattr(compiler, "seconds_spent", 0.0)
