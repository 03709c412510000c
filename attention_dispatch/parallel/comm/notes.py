"""A few bytes from each rank's host to all the others, over the groups that carry the data."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from attention_dispatch.compat.distributed_names import timeout_of
from attention_dispatch.compat.torch_names import dispatch_mode_count, without_dispatch_modes
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.parallel.comm.group import Group, Transfer, lost_rank

_SPIN_S, _NAP_S = 0.02, 0.001


def post(groups: Sequence[Group], note: bytes, device: torch.device | None) -> Callable[[], bytes]:
    """Starts to send a note, which has one length on all ranks. The result waits for them all, end to end."""
    if dispatch_mode_count():  # Selective checkpointing expects a recompute to repeat every operator.
        with without_dispatch_modes():
            notes = _post(groups, note, device)()
        return lambda: notes
    return _post(groups, note, device)


def _post(groups: Sequence[Group], note: bytes, device: torch.device | None) -> Callable[[], bytes]:
    backends = groups[0].backends
    copies = torch.frombuffer(bytearray(note * groups[-1].size), dtype=torch.uint8)
    if "cpu" in backends:
        transfer = spread(groups, copies)
        return lambda: bytes(transfer.wait().tolist())

    if device is None or device.type not in backends:
        kind = next(iter(backends))
        device = torch.device(kind, torch.get_device_module(kind).current_device())
    module = torch.get_device_module(device)
    if module.is_current_stream_capturing():
        raise UnsupportedCall("a CUDA graph can't capture the context ranks' agreement; leave this call out")
    # On a stream of their own, notes queue behind the group's earlier transfers, but not behind the model.
    with module.stream(stream := _side_stream(device)):
        arrived = spread(groups, copies.to(device, non_blocking=True)).wait().to("cpu", non_blocking=True)
        done = stream.record_event()

    def read() -> bytes:
        if not done.query():
            _wait_for(done, timeout_of(groups[0].process_group).total_seconds())
        return bytes(arrived.tolist())

    return read


def spread(groups: Sequence[Group], copies: torch.Tensor) -> Transfer:
    """An all-gather, from a copy for each rank of the last group. It takes one hop for each group."""
    *outer, group = groups
    sizes = [copies.numel() // group.size] * group.size
    transfer = group.exchange(copies, sizes, sizes)
    return spread(outer, transfer.wait().repeat(outer[-1].size)) if outer else transfer


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device, priority=-1)


def _wait_for(event: Any, timeout_s: float) -> None:
    """`synchronize` has no time limit, and NCCL's own wait looks only once a millisecond."""
    start = time.monotonic()
    while not event.query():
        waited = time.monotonic() - start
        if waited > timeout_s:
            raise lost_rank(f"no answer in {timeout_s:g} s")
        time.sleep(0 if waited < _SPIN_S else _NAP_S)
