"""Mistakes and lost ranks end in an error on every rank, never in a hang."""

import datetime
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from attention_dispatch import (
    InvalidArguments,
    UnsupportedCall,
    attention_dispatch,
    attention_provider,
    masks,
)
from attention_dispatch.parallel import CPAttention, ParamId, context_parallel
from attention_dispatch.parallel.comm.group import Group
from tests.parallel.cases import check
from tests.parallel.worlds import World, mesh, mesh_for, on_ranks, own_device

pytestmark = pytest.mark.slow


def attend(shape=(2, 4, 8, 16), dtype=torch.float32, trained=False, k_shape=None, **arguments):
    query = torch.randn(shape, dtype=dtype, device=own_device(), requires_grad=trained)
    key = torch.randn(k_shape or shape, dtype=dtype, device=own_device())
    return attention_dispatch(query, key, key, **arguments)


@pytest.mark.parametrize("strategy", ["ring", "ulysses", "hybrid"])
@on_ranks(size=4)
def test_ranks_that_disagree_all_get_the_same_clear_error(strategy):
    for difference, message in [
        ({"shape": (3, 4, 8, 16)}, "the batch size: rank 0 has 2 and rank 3 has 3"),
        ({"shape": (2, 8, 8, 16)}, "the heads of queries and keys"),
        ({"shape": (2, 4, 8, 32)}, "the head sizes"),
        (
            {"dtype": torch.bfloat16},
            "the dtype: rank 0 has torch.float32 on \\w+ and rank 3 has torch.bfloat16",
        ),
        ({"provider": "native_math"}, "the provider: rank 0 has auto and rank 3 has native_math"),
        ({"is_causal": True}, "is_causal"),
        ({"attn_mask": masks.sliding_window(3)}, "the mask"),
        ({"scale": 0.5}, "scale"),
        ({"return_lse": True}, "return_lse"),
        ({"trained": True}, "which inputs need gradients"),
        ({"k_shape": (2, 4, 8, 8)}, "query and key need the same head size"),
    ]:
        with (
            pytest.raises(InvalidArguments, match=message),
            context_parallel(mesh_for(strategy), strategy=strategy),
        ):
            attend(**(difference if dist.get_rank() == 3 else {}))
    torch.manual_seed(0)
    check(strategy, length=20)  # The ranks are still in step.


@on_ranks(size=2)
def test_ranks_that_disagree_on_the_set_up():
    rank = dist.get_rank()
    for settings in ({"strategy": "ring"}, {"layout": "zigzag"}):
        with (
            pytest.raises(InvalidArguments, match="the set-up"),
            context_parallel(mesh(), **(settings if rank else {})),
        ):
            attend()
    with context_parallel(mesh()) as context:
        with pytest.raises(InvalidArguments, match="the length of the whole keys"), CPAttention(whole="keys"):
            attend(k_shape=(2, 4, 5 + rank, 16))
        with pytest.raises(InvalidArguments, match="the tensor to gather"):
            context.gather(torch.zeros(3, 1 + rank), 0)
        with pytest.raises(InvalidArguments, match="the set-up"):
            context.gather(torch.zeros(3), 0) if rank else attend()
        with pytest.raises(InvalidArguments, match="a mask is for the whole 16 queries and 16 keys"):
            attend(attn_mask=torch.ones(8, 8, dtype=torch.bool))


@on_ranks(size=2)
def test_a_provider_that_only_one_rank_can_not_use_stops_both():
    def decline(request, options):
        return "is out of order" if dist.get_rank() else None

    broken = mock.patch("attention_dispatch.backends.native_flash.decline", decline)
    for strategy, whole in [("ring", None), ("ulysses", None), ("ring", "keys")]:
        block = context_parallel(mesh(), strategy=strategy)
        with broken, attention_provider("native_flash", fallback="error"), block, CPAttention(whole=whole):
            pytest.raises(UnsupportedCall, attend).match("is out of order")


@on_ranks(size=4)
def test_bad_settings_name_the_fix():
    for make, message in [
        (lambda: context_parallel(mesh(), strategy="ulyses"), "did you mean 'ulysses'"),
        (lambda: context_parallel(mesh(), layout="striped"), "zigzag"),
        (lambda: context_parallel(mesh(), strategy="hybrid"), "takes a 2-D mesh"),
        (lambda: context_parallel(mesh(2, 2), strategy="ring"), "takes a 1-D mesh"),
        (lambda: context_parallel(mesh(2, 2, names=("dp", "cp"))), r"as in mesh\['cp'\]"),
        (lambda: context_parallel(dist.group.WORLD), "pass a DeviceMesh"),
        (lambda: context_parallel(mesh(), sm_margin=-1), "pass 0 or more"),
        (lambda: CPAttention(whole="key"), "pass 'keys', 'all' or None"),
        (lambda: CPAttention(whole_prefix=-1), "is not a length"),
        (lambda: ParamId(), "names nothing"),
    ]:
        pytest.raises(InvalidArguments, make).match(message)
    with pytest.warns(UserWarning, match="install"), context_parallel(mesh()):
        torch.nn.functional.scaled_dot_product_attention(*torch.randn(3, 1, 1, 4, 8))


@on_ranks(size=3)
def test_a_rank_that_never_arrives_ends_the_others_at_the_groups_timeout():
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    with context_parallel(DeviceMesh.from_group(group, "cpu")):
        attend()
        if dist.get_rank() != 1:
            pytest.raises(dist.DistError, attend).match("did not reach this call in time")
    dist.barrier()  # Rank 1 has waited here, and would itself have timed out had the others hung.


def die_at_transfer(strategy, fatal):
    """Rank 1 ends without a word at that transfer, or before any. The others return their error."""
    start, transfers = Group.start, iter(range(1, 100))

    def dying_start(*arguments):
        if next(transfers) == fatal and dist.get_rank() == 1:
            os._exit(1)
        return start(*arguments)

    with context_parallel(mesh(), strategy=strategy):
        attend()
        if fatal == 0 and dist.get_rank() == 1:
            os._exit(1)
        with mock.patch.object(Group, "start", dying_start), pytest.raises(RuntimeError) as error:
            for _ in range(2):
                attend(trained=True).sum().backward()
    return str(error.value)


@pytest.mark.parametrize("strategy, fatal", [("ring", 0), ("ring", 2), ("ulysses", 3)])
def test_a_rank_that_dies_ends_the_others(strategy, fatal):
    world = World(3, timeout_s=10)
    try:
        world.start(die_at_transfer, strategy=strategy, fatal=fatal)
        for rank in (0, 2):
            assert world.pipes[rank].poll(120), "a survivor hangs"
            failure, message = world.pipes[rank].recv()
            assert failure is None and "a rank has ended" in message, failure or message
            world.processes[rank].kill()  # As its error would have ended it.
    finally:
        world.close()
