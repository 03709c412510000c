"""Memory layout of the tensors that kernels write."""

import torch

from attention_dispatch.kernels.problem import Problem


def empty_like_rows(like: torch.Tensor, width: int) -> torch.Tensor:
    """A dense tensor with rows of `width`, whose first three dimensions are sized and ordered as in `like`.

    Models transpose the output back and view it, which is free only if it has the query's order.
    """
    (batch, heads, length, _), (batch_stride, head_stride, row_stride, _) = like.shape, like.stride()
    if head_stride < row_stride:
        if batch_stride < row_stride and batch_stride != 0:
            strides = (heads * width, width, batch * heads * width, 1)
        else:
            strides = (length * heads * width, width, heads * width, 1)
    else:
        strides = (heads * length * width, length * width, width, 1)
    return like.new_empty_strided((batch, heads, length, width), strides)


def conform(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` if its layout suits a `Problem`, and else a copy with its dimensions in the same order."""
    batch, head, row, element = strides = tensor.stride()
    if element == 1 and not tensor.data_ptr() & 15:
        if batch and head and row and not (batch | head | row) & 7:
            return tensor
        if all(size == 1 or (step and not step & 7) for size, step in zip(tensor.shape[:3], strides)):  # noqa: B905
            return tensor
    return empty_like_rows(tensor, tensor.shape[3]).copy_(tensor)


def padded_width(problem: Problem) -> int:
    size = problem.widest
    return 64 if size <= 64 else 128 if size <= 128 else 256 if size <= 256 else 512
