"""Memory layout of the tensors that kernels write."""

import torch

from attention_dispatch.kernels.problem import Problem


def empty_like_rows(like: torch.Tensor, width: int) -> torch.Tensor:
    """A dense tensor with rows of `width`, whose first three dimensions are sized and ordered as in `like`.

    Models transpose the output back and view it, which is free only if it has the query's order.
    """
    batch, heads, length, _ = like.shape
    if like.stride(1) < like.stride(2):
        if like.stride(0) < like.stride(2) and like.stride(0) != 0:
            strides = (heads * width, width, batch * heads * width, 1)
        else:
            strides = (length * heads * width, width, heads * width, 1)
    else:
        strides = (heads * length * width, length * width, width, 1)
    return like.new_empty_strided((batch, heads, length, width), strides)


def padded_width(problem: Problem) -> int:
    size = max(problem.key.shape[3], problem.value.shape[3])
    return 64 if size <= 64 else 128 if size <= 128 else 256
