"""Small tensor helpers that the masks share."""

import torch

from attention_dispatch.errors import InvalidArguments


def as_4d(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view with size 1 wherever `expand` repeated one value. Each repeat may need its own gradient."""
    if tensor.requires_grad or torch.compiler.is_compiling() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def look_up(table: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
    """`table[indices]` on the indices' device. A dimension of size 1 broadcasts, and stays 1."""
    chosen = [
        index.new_zeros((1,) * index.dim()) if size == 1 else index
        for size, index in zip(table.shape, indices, strict=True)
    ]
    return table.to(indices[-1].device)[tuple(chosen)]


def index_grid(
    batch: int, heads: int, q_len: int, k_len: int, device: torch.device | str | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The four indices of a score, each along its own dimension."""
    b, h, q_idx, k_idx = (torch.arange(size, device=device) for size in (batch, heads, q_len, k_len))
    return b[:, None, None, None], h[None, :, None, None], q_idx[None, None, :, None], k_idx[None, None, None]


def common_size(name: str, sizes: list[int]) -> int:
    common = 1
    for size in sizes:
        if size != 1 and common != 1 and size != common:
            raise InvalidArguments(
                f"can't combine masks with {name} {common} and {size}; give each the same size, or 1"
            )
        common = common if size == 1 else size
    return common
