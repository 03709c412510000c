"""Dropout that differs between ranks and blocks, and that the ring's backward can repeat."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attention_dispatch.request import Request


def draw_seed(request: Request, rank: int) -> int | None:
    """Each rank draws once, so ranks that were seeded alike stay in step."""
    if request.dropout_p == 0:
        return None
    return int(torch.randint(2**62, (), device="cpu")) + (rank << 16)


@contextmanager
def seeded(device: torch.device, seed: int | None, block: int = 0) -> Iterator[None]:
    if seed is None:
        yield
        return
    if device.type == "cpu":
        generator = torch.default_generator
    else:
        generator = torch.get_device_module(device).default_generators[device.index]
    before = generator.get_state()
    generator.manual_seed(seed + block)
    try:
        yield
    finally:
        generator.set_state(before)
