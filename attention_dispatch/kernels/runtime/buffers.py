"""Tensors as planning sees them: a layout, and no memory."""

import math
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from attention_dispatch.kernels.runtime.program import Draft

Shape = tuple[int, ...]


class Buffer:
    """A view, `offset` bytes in, of one of a program's inputs or allocations.

    It has the part of a tensor's interface that our kernels' host code uses, which so takes either.
    `misalignment` is the slot's address modulo 16, and `strides` is None where they are contiguous.
    """

    __slots__ = "draft", "dtype", "misalignment", "offset", "shape", "slot", "strides"

    def __init__(
        self,
        draft: "Draft",
        slot: int,
        shape: Shape,
        strides: Shape | None,
        dtype: torch.dtype,
        misalignment: int = 0,
        offset: int = 0,
    ) -> None:
        self.draft = draft
        self.slot = slot
        self.shape = shape
        self.strides = strides
        self.dtype = dtype
        self.misalignment = misalignment
        self.offset = offset

    @property
    def device(self) -> torch.device:
        return self.draft.device

    @property
    def is_cuda(self) -> bool:
        return self.draft.index >= 0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def get_device(self) -> int:
        return self.draft.index

    def numel(self) -> int:
        return math.prod(self.shape)

    def data_ptr(self) -> int:
        """Right only modulo 16."""
        return self.misalignment + self.offset

    def stride(self, dim: int | None = None) -> Any:
        strides = self.strides or contiguous_strides(self.shape)
        return strides if dim is None else strides[dim]

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.stride(), contiguous_strides(self.shape), strict=True)
        return all([size == 1 or own == wanted for size, own, wanted in steps])

    def new_empty(self, shape: Shape, dtype: torch.dtype | None = None) -> "Buffer":
        return self.draft.allocate(shape, None, dtype or self.dtype)

    def new_empty_strided(self, shape: Shape, strides: Shape) -> "Buffer":
        """The strides leave no gaps."""
        return self.draft.allocate(shape, strides, self.dtype)

    def new_full(self, shape: Shape, value: int, dtype: torch.dtype | None = None) -> "Buffer":
        return self.draft.fill(self.new_empty(shape, dtype), value)

    def copy_(self, source: "Buffer") -> "Buffer":
        self.draft.apply(torch.Tensor.copy_, (self, source))
        return self

    def contiguous(self) -> "Buffer":
        return self if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def view(self, shape: Shape) -> "Buffer":
        assert self.strides is None or self.is_contiguous()
        return Buffer(self.draft, self.slot, shape, None, self.dtype, self.misalignment, self.offset)

    def narrow(self, dim: int, start: int, length: int) -> "Buffer":
        shape, strides = self.shape, self.stride()
        shape, offset = (*shape[:dim], length, *shape[dim + 1 :]), start * strides[dim] * self.dtype.itemsize
        kept = self.strides if dim == 0 else strides
        return Buffer(self.draft, self.slot, shape, kept, self.dtype, self.misalignment, self.offset + offset)

    def select(self, dim: int, index: int) -> "Buffer":
        view = self.narrow(dim, index, 1)
        view.shape, view.strides = ((*x[:dim], *x[dim + 1 :]) for x in (view.shape, self.stride()))
        return view


def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))
