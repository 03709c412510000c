"""Context parallelism beside data parallelism and activation checkpointing."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from attention_dispatch import attention_provider, parallel, record
from tests.parallel.models import assert_same_gradients, causal_lm, check_model, flux, step, wan
from tests.parallel.worlds import mesh, on_ranks

pytestmark = pytest.mark.slow


pytest.importorskip("diffusers")
pytest.importorskip("transformers")


def wrapped(model, wrapper, group_mesh):
    if wrapper == "ddp":
        return DistributedDataParallel(model, process_group=group_mesh.get_group())
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=group_mesh)
    return model


@pytest.mark.parametrize(
    "wrapper, over, strategy",
    [
        ("ddp", "dp", "ring"),
        ("ddp", "all", "ulysses"),
        ("fsdp", "dp", "ulysses"),
        ("fsdp", "all", "ring"),
        ("fsdp", "replicas and shards", "ring"),
    ],
)
@on_ranks(size=4)
def test_two_replicas_of_two_context_ranks(wrapper, over, strategy):
    grid = mesh(2, 2, names=("dp", "cp"))
    model, batch = causal_lm(use_cache=False)
    twin = copy.deepcopy(model)
    step(twin, batch)

    layers = model.model.layers
    layers[1] = checkpoint_wrapper(layers[1])
    model = wrapped(model, wrapper, {"dp": grid["dp"], "all": mesh()}.get(over, grid))
    parallel.apply_context_parallel(
        model, grid["cp"], strategy=strategy, layout="zigzag", gather_logits=False
    )
    for _ in range(2):  # DDP and FSDP2 both lay out their work from the first step.
        model.zero_grad()
        step(model, {name: x.chunk(2)[grid["dp"].get_local_rank()] for name, x in batch.items()})
        if over == "dp":
            parallel.average_gradients(model, grid["cp"])
        assert_same_gradients(model, twin)


@pytest.mark.parametrize("strategy", ["ring", "ulysses"])
@on_ranks(size=2)
def test_the_libraries_own_checkpointing_switches(strategy):
    for model, inputs in (wan(), flux()):
        model.enable_gradient_checkpointing()
        check_model(model, inputs, strategy)
    for reentrant in (False, True):
        model, inputs = causal_lm(use_cache=False)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        check_model(model, inputs, strategy, "zigzag")


@on_ranks(size=2)
def test_the_recompute_keeps_the_provider_and_the_slices():
    model, inputs = causal_lm(use_cache=False)
    model.gradient_checkpointing_enable()
    parallel.apply_context_parallel(model, mesh(), strategy="ulysses")
    with record() as calls:
        with attention_provider("native_math"):
            loss = model(**inputs).loss
        loss.backward()
    assert [(call.provider, call.query_shape) for call in calls] == [("native_math", (2, 3, 101, 8))] * 4


@on_ranks(size=3)
def test_average_gradients_counts_a_missing_gradient_as_zero():
    layers, rank = torch.nn.ModuleList(torch.nn.Linear(2, 1, bias=False) for _ in range(3)), mesh().get_rank()
    layers[min(rank, 1)](torch.full((2,), rank + 3.0)).backward()
    parallel.average_gradients(layers, mesh())
    assert [each.weight.grad.tolist() for each in layers[:2]] == [[[1, 1]], [[3, 3]]]
    assert layers[2].weight.grad is None
