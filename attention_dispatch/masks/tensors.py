"""Small tensor helpers that the masks share."""

import torch

from attention_dispatch.errors import InvalidArguments

MAX_LENGTH = 2**31 - 1  # Kernels and libraries count tokens in int32.

# See `Rule`.
Test = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def as_4d(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() >= 4 else tensor[(None,) * (4 - tensor.dim())]


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view with size 1 wherever `expand` repeated one value. Each repeat may need its own gradient."""
    if tensor.requires_grad or torch.compiler.is_compiling() or 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def hiding_bias(dtype: torch.dtype) -> float:
    """A bias at or under this hides its key, as in SDPA's kernels. To them, float16's minimum is ordinary."""
    return -torch.inf if dtype in (torch.float16, torch.float64) else torch.finfo(dtype).min


def is_capturing() -> bool:
    """Whether work on the GPU now goes into a CUDA graph."""
    if torch.compiler.is_compiling() or not torch.cuda.is_initialized():
        return False
    return torch.cuda.is_current_stream_capturing()


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`, in a form that a CUDA graph can capture."""
    if tensor.is_cpu and device.type != "cpu" and is_capturing():
        # Each replay reads the source again. torch leaves what is pinned during a capture to the graph.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def together(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Both on one device, with no copy to the CPU, which would wait for the GPU."""
    return (moved(a, b.device), b) if a.is_cpu else (a, moved(b, a.device))


def look_up(table: torch.Tensor, *indices: torch.Tensor) -> torch.Tensor:
    """`table[indices]` on the indices' device. A dimension of size 1 broadcasts, and stays 1."""
    chosen = [
        index.new_zeros((1,) * index.dim()) if size == 1 else index
        for size, index in zip(table.shape, indices, strict=True)
    ]
    return moved(table, indices[-1].device)[tuple(chosen)]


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


def table_test(table: torch.Tensor, rows: torch.Tensor, columns: torch.Tensor) -> Test:
    batch, heads, height, width = table.shape
    planes = torch.arange(batch * heads, device=rows.device).view(batch, heads, 1)
    row_starts = (planes * height + rows.clamp(max=height - 1)) * width
    return moved(table, rows.device).flatten().contiguous(), row_starts, columns.clamp(max=width - 1)
