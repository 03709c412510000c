"""The package's logger, and warnings that are given once."""

import logging
import os
import sys
import threading
import warnings
from pathlib import Path

import torch

logger = logging.getLogger("attention_dispatch")

# A message may quote a length, so there can be any number of them: the oldest are forgotten.
_REMEMBERED = 1024
_said: dict[str, None] = {}
_lock = threading.Lock()
_OWN_FILES = (f"{Path(__file__).parents[1]}{os.sep}", torch.__path__[0])


def set_level(name: str) -> None:
    """Where the program has not set up logging, records go to stderr."""
    logger.setLevel(name.upper())
    if not logger.hasHandlers():
        logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("attention-dispatch: %(message)s"))
        handler.addFilter(lambda _: not logging.root.handlers)  # It may yet do so.


def is_new(message: str) -> bool:
    with _lock:
        if message in _said:
            return False
        if len(_said) >= _REMEMBERED:
            del _said[next(iter(_said))]
        _said[message] = None
    return True


def warn_once(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """It points at the nearest frame outside this package and torch: the user's line."""
    if is_new(message):
        frame, level = sys._getframe(), 1
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FILES):
            frame, level = frame.f_back, level + 1
        warnings.warn(message, category, stacklevel=level)
