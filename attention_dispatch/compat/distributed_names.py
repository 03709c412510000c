"""The private names that context parallelism needs."""

import datetime
from typing import Any

import torch.distributed as dist

from attention_dispatch.compat.probing import probe, tolerating

group_named = probe(
    "torch._C._distributed_c10d:_resolve_process_group", None, "context parallelism breaks a compiled graph"
)
_saving_hooks = probe(
    "torch._C._autograd:_top_saved_tensors_default_hooks",
    lambda even_if_tracing: (object(), None),
    "the context ranks wait for each other before each call",
)


def saving_hook() -> Any:
    """What is shown each tensor that is saved for the backward, as in a checkpoint, or None."""
    hooks = _saving_hooks(True)
    return hooks and hooks[0]


def timeout_of(group: Any) -> datetime.timedelta:
    with tolerating("ranks wait for each other for torch's default time, not their group's"):
        return group._get_backend(group._device_types[0]).options._timeout
    return dist.default_pg_timeout
