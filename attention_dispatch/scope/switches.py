"""The process-wide settings that decide a call's kernel, kept from a forward pass for its recompute."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from attention_dispatch.scope.state import state

_C: Any = torch._C
_UNREAD = object()  # Nothing has asked for the tuning table yet, and its file may not exist.


def _set_tuning(table: Any) -> None:
    if table is _UNREAD:
        vars(state).pop("tuning", None)
    else:
        state.tuning = table


# How each is read and set.
_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    **{
        kernel: (getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{kernel}"))
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    },
    "priority": (_C._get_sdp_priority_order, _C._set_sdp_priority_order),
    "half_math": (_C._get_math_sdp_allow_fp16_bf16_reduction, _C._set_math_sdp_allow_fp16_bf16_reduction),
    # SDPA passes over cuDNN under this flag.
    "deterministic": (
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda flags: _C._set_deterministic_algorithms(flags[0], warn_only=flags[1]),
    ),
    "tuning": (lambda: vars(state).get("tuning", _UNREAD), _set_tuning),
}
# A process's first call sets these itself: on some GPUs torch then moves cuDNN to the front.
_SET_BY_FIRST_CALL = ("priority", "tuning")

_changing = threading.RLock()


class Switches:
    """Their values in one forward pass."""

    def __init__(self) -> None:
        self.before_forward()

    def before_forward(self) -> None:
        self._values = {name: read() for name, (read, _) in _SWITCHES.items()}

    def after_forward(self) -> None:
        self._values = self._values | {name: _SWITCHES[name][0]() for name in _SET_BY_FIRST_CALL}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Only those that differ are set, so most recomputes change nothing and hold no lock.

        Each GPU has its own autograd thread. Those that must change a switch take turns, or the first to end
        would put it back under the others.
        """
        with ExitStack() as undo:
            with _changing:
                for name, wanted in self._values.items():
                    read, write = _SWITCHES[name]
                    if wanted is not _UNREAD and (present := read()) != wanted:
                        undo.enter_context(_changing)
                        undo.callback(write, present)
                        write(wanted)
            yield
