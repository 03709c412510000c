"""Doing one thing on SIGTERM, before whatever the script has asked for.

The script must not find our handler: some call the one that they replace, and some set theirs only where
there is none. So `signal.signal` and `signal.getsignal` show it only its own.
"""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import wraps
from signal import SIG_DFL, SIGTERM, getsignal
from signal import signal as set_handler
from typing import Any

# Python runs a handler between two steps of the main thread. After this long, that is stuck in a collective.
_PATIENCE_S = 1.0


class Termination:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._theirs: Any = SIG_DFL
        self._pipe: tuple[int, ...] = ()
        self._handled = 0

    def watch(self) -> None:
        """Safe to repeat. Only the main thread can."""
        if self._pipe or threading.current_thread() is not threading.main_thread():
            return
        if getsignal(SIGTERM) is None:  # A program that embeds Python has a handler of its own.
            return
        self._set(getsignal(SIGTERM))

        @wraps(set_handler)
        def set_theirs(signalnum: int, handler: Any) -> Any:
            return self._set(handler) if signalnum == SIGTERM else set_handler(signalnum, handler)

        @wraps(getsignal)
        def get_theirs(signalnum: int) -> Any:
            found = getsignal(signalnum)
            return self._theirs if found == self._handle else found

        signal.signal, signal.getsignal = set_theirs, get_theirs  # type: ignore[assignment]
        self._pipe = reading, writing = os.pipe()
        os.set_blocking(writing, False)
        earlier = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
        if earlier != -1:  # An event loop's.
            signal.set_wakeup_fd(earlier)
        threading.Thread(target=self._stand_by, args=(reading,), name=__name__, daemon=True).start()

    def leave_to_parent(self) -> None:
        """In a forked child, whose signals would otherwise wake its parent's thread."""
        if self._pipe:
            earlier = signal.set_wakeup_fd(-1)
            if earlier != self._pipe[1]:
                signal.set_wakeup_fd(earlier)
            if getsignal(SIGTERM) == self._handle:
                set_handler(SIGTERM, self._theirs)
            signal.signal, signal.getsignal = set_handler, getsignal
            for end in self._pipe:
                os.close(end)
            self._pipe = ()

    def _set(self, handler: Any) -> Any:
        if handler == self._handle:  # From code that took `signal.signal` before we did.
            handler = self._theirs
        found = set_handler(SIGTERM, self._handle if callable(handler) or handler == SIG_DFL else handler)
        earlier, self._theirs = self._theirs if found == self._handle else found, handler
        return earlier

    def _handle(self, signalnum: int, frame: Any) -> None:
        self._handled += 1
        try:
            self._action()
        finally:
            if callable(self._theirs):
                self._theirs(signalnum, frame)
            elif getsignal(SIGTERM) == self._handle:  # Or else a later handler has called this one.
                _die()

    def _stand_by(self, reading: int) -> None:
        while True:
            handled = self._handled
            if SIGTERM in os.read(reading, 64):
                time.sleep(_PATIENCE_S)
                if self._handled == handled:
                    try:
                        self._action()
                    finally:
                        if self._theirs == SIG_DFL and getsignal(SIGTERM) == self._handle:
                            _die()


def _die() -> None:
    ctypes.CDLL(None).signal(int(SIGTERM), None)  # The default. Python's own function is for the main thread.
    os.kill(os.getpid(), SIGTERM)
