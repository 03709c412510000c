"""What happens when every named provider has declined a call."""

import os
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch

from attention_dispatch.compat.tracing import constant
from attention_dispatch.errors import FallbackWarning, UnsupportedCall

Declined = Sequence[tuple[str, str]]

# A reason may quote a length, so there can be any number of them: the oldest are forgotten.
_REMEMBERED = 1024
_warned: dict[tuple[str, str], None] = {}
_lock = threading.Lock()
_OWN_FILES = (f"{Path(__file__).parents[1]}{os.sep}", torch.__path__[0])


def fall_back(policy: str, declined: Declined) -> None:
    """Raise, warn once per provider and reason, or stay quiet. `declined` is (name, reason) pairs."""
    if policy == "error":
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in declined)
        raise UnsupportedCall(f"no named provider can serve this call, and fallback is 'error':{reasons}")
    if policy == "warn":
        for name, reason in declined:
            _warn_once(name, reason)


@constant
def _warn_once(name: str, reason: str) -> None:
    with _lock:
        if (name, reason) in _warned:
            return
        if len(_warned) >= _REMEMBERED:
            del _warned[next(iter(_warned))]
        _warned[name, reason] = None
    message = f"provider {name!r} declined a call, so 'auto' serves it: {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=_caller_level())


def _caller_level() -> int:
    """The stack level of the nearest frame outside this package and torch: the user's line."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame, level = frame.f_back, level + 1
    return level
