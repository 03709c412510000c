"""A quick test that tensors are like some earlier ones."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.probing import probe
from attention_dispatch.compat.torch_names import dispatch_mode_count, functorch_is_active, is_legacy_batched

TensorGuards = probe("torch._C:_dynamo.guards.TensorGuards", None)


def form_of(x: Tensor) -> tuple[Any, ...]:
    return type(x), x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_neg()


def are_ordinary(*tensors: Tensor) -> bool:
    """Whether they have memory of their own, and no mode or transform is to see their operators."""
    if dispatch_mode_count() or functorch_is_active():
        return False
    return not any([x.is_nested or is_legacy_batched(x) or is_lazy(x) for x in tensors])


def must_see_an_op(query: Tensor, *others: Tensor | None) -> bool:
    """Whether a dispatch mode, a subclass or a lazy tensor would miss a kernel that is launched directly."""
    if dispatch_mode_count() or type(query).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True
    return any([x is not None and is_lazy(x) for x in (query, *others)])


def is_lazy(x: Tensor) -> bool:
    """Whether only torch's operators see its values: it is yet to be negated, or zeros with no memory."""
    return x.is_neg() or not x.data_ptr()


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """A test that as many others `are_ordinary` too, with the same forms. It sees if `modes` are switched."""
    # Dynamo's takes a sixth of Python's time, but refuses one tensor in two roles.
    if TensorGuards is not None and len({*map(id, tensors)}) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    forms, kind = [*map(form_of, tensors)], tensors[0].device.type

    def modes() -> tuple[bool, bool]:
        # In inference mode a cast needs no gradient, even under `enable_grad`.
        return kind != "meta" and torch.is_autocast_enabled(kind), torch.is_inference_mode_enabled()

    expected = modes()
    return lambda *others: are_ordinary(*others) and [*map(form_of, others)] == forms and modes() == expected
