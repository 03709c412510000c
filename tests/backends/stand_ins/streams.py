"""CUDA's streams and graph capture, as a record of which stream has waited for which."""

from contextlib import contextmanager
from types import SimpleNamespace


class Stream:
    def __init__(self):
        self.races_with = set()  # The streams with work that this one has not waited for.

    def wait_stream(self, other):
        self.races_with.discard(other)


default = Stream()
now = SimpleNamespace(current=default, caller=default, capturing=False, recorded=[])


@contextmanager
def _use(stream):
    before, now.current = now.current, stream
    try:
        yield
    finally:
        now.current = before


@contextmanager
def on_side_stream(capturing=False):
    """The caller makes its inputs on another stream, and reads its results there."""
    side = Stream()
    default.races_with.add(side)
    vars(now).update(caller=side, capturing=capturing, recorded=[])
    try:
        with _use(side):
            yield side
    finally:
        default.races_with.clear()
        vars(now).update(caller=default, capturing=False)
    assert not side.races_with, "the result is read before the kernel has written it"


def launch_on_default_stream():
    assert not now.capturing, "the graph is captured without this kernel"
    assert now.current is default, "the kernel races with the library's own torch ops"
    assert not default.races_with, "the inputs are read before they are written"
    if now.caller is not default:
        now.caller.races_with.add(default)


TORCH_CUDA = {
    "current_stream": lambda device=None: now.current,
    "default_stream": lambda device=None: default,
    "is_current_stream_capturing": lambda: now.capturing,
    "stream": _use,
}


def record_stream(tensor, stream):
    now.recorded.append(stream)
