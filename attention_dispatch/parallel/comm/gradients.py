"""Reducing parameter gradients over the context ranks."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


@torch.no_grad()
def average_gradients(module: torch.nn.Module, mesh: DeviceMesh) -> None:
    """Averages each parameter's gradient over `mesh`, in place. Call it once before the optimiser's step.

    It is not needed where DDP or FSDP2 already averages over these ranks. It works beside either on another
    dimension of the mesh.
    """
    parameters = [each for each in module.parameters() if each.requires_grad]
    if not parameters:
        return
    # A parameter that only some slices use, such as an expert's, has a gradient on only some ranks.
    has_grad = [each.grad is not None for each in parameters]
    used = torch.tensor(has_grad, dtype=torch.int32, device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(used, group=group)
    shards = []
    for parameter, count in zip(parameters, used.tolist(), strict=True):
        if count:
            grad = parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            shards.append((grad.to_local() if hasattr(grad, "to_local") else grad).div_(mesh.size()))
    packed = [shard.contiguous() for shard in shards]  # NCCL takes no other strides.
    for group in mesh.get_all_groups():
        for work in [dist.all_reduce(each, group=group, async_op=True) for each in packed]:
            work.wait()
    for shard, summed in zip(shards, packed, strict=True):
        if summed is not shard:
            shard.copy_(summed)
