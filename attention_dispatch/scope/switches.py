"""The process-wide settings that decide a call's kernel, kept from a forward pass for its recompute."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.backends import cuda

from attention_dispatch.compat import torch_names
from attention_dispatch.scope.state import state

_UNREAD = object()  # Nothing has asked for the tuning table yet, and its file may not exist.


def _set_tuning(table: Any) -> None:
    if table is _UNREAD:
        vars(state).pop("tuning", None)
    else:
        state.tuning = table


# How each is read and set.
_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], None]]] = {
    "flash": (torch_names.flash_enabled, cuda.enable_flash_sdp),
    "efficient": (torch_names.efficient_enabled, cuda.enable_mem_efficient_sdp),
    "math": (torch_names.math_enabled, cuda.enable_math_sdp),
    "cudnn": (torch_names.cudnn_enabled, cuda.enable_cudnn_sdp),
    "overrideable": torch_names.overrideable_switch,
    "priority": torch_names.priority_switch,
    "half_math": (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp),
    # SDPA passes over cuDNN under this flag.
    "deterministic": (
        lambda: (torch_names.is_deterministic(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda flags: torch_names.set_deterministic(flags[0], warn_only=flags[1]),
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
