"""The descriptors through which Hopper's copy engine (TMA) reads and writes tensors."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

_MAX_ADDRESSES = 256


class TmaDescriptor(NamedTuple):
    """A kernel argument that arrives as a TMA descriptor with this block shape."""

    tensor: torch.Tensor
    block: tuple[int, ...]


class TensorMaps(dict[int, Any]):
    """Encoded maps of tensors with one shape and strides, by address.

    A map holds no contents, so one that was made for memory since reused is still right.
    """

    def __init__(self, like: torch.Tensor, format: dict[str, Any]) -> None:
        self.shape, self.strides, self.format = list(like.shape), _strides(like), format
        self.geometry = (*self.shape, *self.strides)

    def __missing__(self, address: int) -> Any:
        from triton.backends.nvidia.driver import make_tensordesc_arg

        if len(self) >= _MAX_ADDRESSES:
            self.clear()
        make_context_current()
        base = SimpleNamespace(data_ptr=lambda: address)
        described = SimpleNamespace(base=base, shape=self.shape, strides=self.strides, padding="zero")
        encoded = self[address] = make_tensordesc_arg(described, self.format)[0]
        return encoded


def for_triton(described: TmaDescriptor) -> Any:
    """Triton's form. In shared memory a block has the widest swizzle that its rows allow."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    tensor, block = described
    layout = NVMMASharedLayout(min(128, block[-1] * tensor.itemsize), 8 * tensor.itemsize, rank=len(block))
    return TensorDescriptor(tensor, list(tensor.shape), _strides(tensor), list(block), layout)


def make_context_current() -> None:
    # Encoding a map needs a CUDA context, which a new thread (autograd's, say) lacks until it calls CUDA.
    torch.cuda.set_device(torch.cuda.current_device())


def _strides(tensor: torch.Tensor) -> list[int]:
    # A dimension of size 1 may have any stride in torch, but not in a tensor map.
    outer = zip(tensor.shape[:-1], tensor.stride(), strict=False)
    return [*(16 if size == 1 else stride for size, stride in outer), 1]
