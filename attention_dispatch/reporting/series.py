"""A count of calls, and the times of a few of them, spread evenly over the run."""

import random
import time
from contextlib import suppress

import torch

# Few at first, since each costs the host tens of microseconds. More once they are far apart.
_FEW, _MANY, _FAR_APART = 16, 64, 64
# A sample this many times the median met something else: a first call's set-up, or the garbage collector.
_OUTLIER = 10
_random = random.Random(0)  # The script's own random numbers must not move.


class Span:
    """From when it is made until the last `stop`. On a GPU it has two events, which only `ms` reads."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        if self._stream is None:
            self._start = self._end = time.perf_counter()
        else:
            self._events = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._events[0].record(self._stream)

    def stop(self) -> None:
        if self._stream is None:
            self._end = time.perf_counter()
        else:
            self._events[1].record(self._stream)

    def ms(self, deadline: float) -> float | None:
        """None if the GPU has not got there by `deadline`, on the monotonic clock: it may hang for good."""
        if self._stream is None:
            return 1e3 * (self._end - self._start)
        start, end = self._events
        with suppress(RuntimeError):  # The script has ended on a CUDA error.
            while not end.query() and time.monotonic() < deadline:
                time.sleep(1e-3)
            if end.query():
                return start.elapsed_time(end)
        return None


class Series:
    """The call that brings `count` to `due` is timed."""

    def __init__(self) -> None:
        self.count, self.due = 0, 1
        self._gap = 1
        self._spans: list[Span] = []

    def schedule(self) -> None:
        # A fixed gap could fall on the same layer every time.
        self.due = self.count + _random.randint(self._gap - self._gap // 2, self._gap + self._gap // 2)

    def add(self, span: Span) -> None:
        self._spans.append(span)
        if len(self._spans) >= (_FEW if self._gap < _FAR_APART else _MANY):
            self._spans = [_random.choice(self._spans[at : at + 2]) for at in range(0, len(self._spans), 2)]
            self._gap *= 2

    def mean_ms(self, deadline: float) -> float | None:
        times = [ms for span in list(self._spans) if (ms := span.ms(deadline)) is not None]
        if not times:
            return None
        # Not by `statistics`: under `run`, that would import the script's own file of that name.
        most = _OUTLIER * sorted(times)[(len(times) - 1) // 2]
        usual = [ms for ms in times if ms <= most]
        return sum(usual) / len(usual)
