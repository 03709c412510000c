"""The kernels for each kind of GPU."""

import functools
import importlib
from types import ModuleType
from typing import NamedTuple

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.kernels.portable.tiling import on_hopper

PARTS = "forward", "forward_8bit", "backward"


class Family(NamedTuple):
    forward: ModuleType
    forward_8bit: ModuleType
    backward: ModuleType

    @property
    def otherwise(self) -> "Family":
        """For what these decline, or fail at. The portable kernels serve everything."""
        return named("portable")


@functools.cache
def named(name: str) -> Family:
    """Imported late, so that other GPUs don't depend on Gluon, whose names move between releases."""
    return Family(*[importlib.import_module(f"attention_dispatch.kernels.{name}.{part}") for part in PARTS])


@functools.cache
def best_for(device_index: int) -> Family:
    if on_hopper(device_index):
        with tolerating("Hopper GPUs get the slower portable kernels"):
            return named("hopper")
    return named("portable")
