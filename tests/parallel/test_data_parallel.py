"""DDP, FSDP2, DTensor and torch's own context parallelism, on two real processes."""

from contextlib import closing

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

from attention_dispatch import (
    apply_provider,
    attention_dispatch,
    attention_provider,
    explain,
    install,
    record,
    register_provider,
    tune,
)
from attention_dispatch.auto import table
from tests import reference
from tests.parallel.worlds import World
from tests.probes import PROBES, Lossy, gradients, providers, qkv, stack, use_planted_times
from tests.reference import relative_error

pytestmark = pytest.mark.slow


def check_training(rank, mesh, wrapper):
    batch = torch.randn(2, 1, 5, 16, generator=torch.Generator().manual_seed(1))
    twin, model = stack(3, 2), stack(1, 1)
    (twin(batch.flatten(0, 1)).sum() / 2).backward()
    apply_provider(model[0], "times_3")
    for index, layer in enumerate(model):
        model[index] = checkpoint_wrapper(layer)
    if wrapper == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        wrapped = [fully_shard(module, mesh=mesh) for module in (*model, model)][-1]
    with record() as calls:
        with attention_provider("times_2"):
            loss = wrapped(batch[rank]).sum()
        loss.backward()
    assert providers(calls) == ["times_3", "times_2", "times_2", "times_3"]
    grads = [each.grad if wrapper == "ddp" else each.grad.full_tensor() for each in model.parameters()]
    assert relative_error(torch.cat([grad.flatten() for grad in grads]), gradients(twin)) < 1e-5


def check_dtensor(mesh):
    # By batch: in torch 2.11, SDPA's own math path can't take sharded heads.
    sharded = [distribute_tensor(x, mesh, [Shard(0)]) for x in qkv()]
    for provider in ("auto", "times_2"):
        with attention_provider(provider, fallback="quiet"), record() as calls, sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(*sharded)
        assert providers(calls) == ["native"]
        assert relative_error(out.full_tensor(), reference.attention(*qkv())[0]) < 1e-5


def check_torch_context_parallel_wraps_sdpa(mesh):
    with context_parallel(mesh, buffers=[torch.zeros(8)], buffer_seq_dims=[0]):
        assert F.scaled_dot_product_attention is not attention_dispatch
    assert F.scaled_dot_product_attention is attention_dispatch


def check_ranks_agree_on_tuning(rank, path):
    """Left to itself, each rank would choose another provider. `times_1` is the best for both together."""
    register_provider("twin", PROBES["times_1"]), register_provider("rough", Lossy())
    use_planted_times(setattr, {"times_1": 0.5, "twin": (0.1, 2.0)[rank], "rough": (0.3, 0.2)[rank]})
    q, k, v = qkv()
    with tune(path, max_error=0.05, providers="times_1,twin,rough") as tuning:
        attention_dispatch(q, k, v * (1000, 1)[rank])
    assert explain(q, k, v).provider == "times_1" and [call.count for call in tuning.calls] == [2]
    assert table.load(path).calls["cpu"] == tuning.calls


def check_all(folder):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    for name, adapter in PROBES.items():
        register_provider(name, adapter)
    install()
    check_training(rank, mesh, "ddp")
    check_training(rank, mesh, "fsdp")
    check_dtensor(mesh)
    check_torch_context_parallel_wraps_sdpa(mesh)
    check_ranks_agree_on_tuning(rank, folder / "tuning.json")


def test_two_ranks(tmp_path):
    with closing(World(2)) as world:  # Its own, since it leaves tuning and plugins behind.
        world.run(check_all, folder=tmp_path)
