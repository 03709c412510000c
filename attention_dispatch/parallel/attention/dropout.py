"""Dropout that differs between ranks and blocks, and that the ring's backward can repeat."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_UNSEEDED = nullcontext()


def draw_seed(device: torch.device | str = "cpu") -> torch.Tensor:
    """Each rank draws once a call, so ranks that were seeded alike stay in step."""
    return torch.randint(2**62, (), device=device)


def own_seed(drawn: torch.Tensor | None, rank: int) -> int:
    return int(draw_seed() if drawn is None else drawn) + (rank << 16)


def seeded(device: torch.device, seed: int | None, block: int = 0) -> AbstractContextManager[None]:
    return _UNSEEDED if seed is None else _seeded(device, seed + block)


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    if device.type == "cpu":
        generator = torch.default_generator
    else:
        generator = torch.get_device_module(device).default_generators[device.index]
    before = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(before)
