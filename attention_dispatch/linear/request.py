"""One linear attention call in the form that its providers receive, and the checks that lead there."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attention_dispatch.dispatch.normalise import autocast_dtype, autocast_to
from attention_dispatch.errors import InvalidArguments


@dataclass(frozen=True)
class LinearRequest:
    """A checked call, with autocast applied.

    `query` and `key` are (batch, heads, length, key_dim), and `value` is (batch, heads, length, value_dim).
    `log_decay` is (heads,), (batch, heads, length) or the shape of `key`. `beta` is (batch, heads, length).
    `initial_state` is (sequences, heads, key_dim, value_dim) in `state_dtype`. With `cu_seqlens` the batch
    is 1, and `offsets` holds the same numbers on the host. Both of `low_rank` have the shape of `key`, and
    `bonus` is (heads, key_dim). Only `query`, `key` and `value` are sure to share a dtype.

    `features` has the names of the arguments that were given (`log_decay`, `beta`, `low_rank`, `bonus`,
    `initial_state`, `return_state`, `cu_seqlens`), and `grad` if an input needs a gradient.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    log_decay: Tensor | None = None
    beta: Tensor | None = None
    initial_state: Tensor | None = None
    return_state: bool = False
    cu_seqlens: Tensor | None = None
    offsets: tuple[int, ...] | None = None
    low_rank: tuple[Tensor, Tensor] | None = None
    bonus: Tensor | None = None

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        batch, heads, _, key_dim = self.key.shape
        return batch if self.offsets is None else len(self.offsets) - 1, heads, key_dim, self.value.shape[3]

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.promote_types(self.query.dtype, torch.float32)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The floating-point inputs that were given, by argument name."""
        names = ("query", "key", "value", "log_decay", "beta", "bonus", "initial_state")
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.low_rank is not None:
            given["low_rank[0]"], given["low_rank[1]"] = self.low_rank
        return given

    @property
    def needs_grad(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors.values())

    @property
    def features(self) -> frozenset[str]:
        """What the call asks beyond the plain recurrence. An adapter declines any that it does not list."""
        asked = [name.partition("[")[0] for name in self.tensors if name not in ("query", "key", "value")]
        flags = {"cu_seqlens": bool(self.offsets), "return_state": self.return_state, "grad": self.needs_grad}
        return frozenset(asked + [name for name, is_set in flags.items() if is_set])


class LinearResult(NamedTuple):
    """`out` has the shape and dtype of `value`. `state` may be None if it was not asked for.

    Otherwise it has the request's `state_shape` and `state_dtype`.
    """

    out: Tensor
    state: Tensor | None = None


def build_request(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    bonus: Tensor | None = None,
) -> LinearRequest:
    """Check the arguments of `linear_attention`, and bring them to one form."""
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_tensor(name, tensor, query)
    extras = {"log_decay": log_decay, "beta": beta, "bonus": bonus, "initial_state": initial_state}
    for name, extra in extras.items():
        if extra is not None:
            _check_tensor(name, extra, query)
    if (cast_to := autocast_dtype(query)) is not None:
        query, key, value = (autocast_to(x, cast_to) for x in (query, key, value))
    _check_qkv(query, key, value)
    batch, heads, length, key_dim = key.shape

    if log_decay is not None:
        shapes = {1: (heads,), 3: (batch, heads, length), 4: (batch, heads, length, key_dim)}
        layouts = "(heads,), (batch, heads, length) or (batch, heads, length, key dim)"
        log_decay = _broadcast("log_decay", log_decay, shapes, layouts)
    if beta is not None:
        beta = _broadcast("beta", beta, {3: (batch, heads, length)}, "(batch, heads, length)")
    if low_rank is not None:
        low_rank = _checked_low_rank(low_rank, query)
    if bonus is not None:
        bonus = _broadcast("bonus", bonus, {2: (heads, key_dim)}, "(heads, key dim)")
    offsets = None if cu_seqlens is None else _read_offsets(cu_seqlens, batch, length)
    if initial_state is not None:
        shape = (batch if offsets is None else len(offsets) - 1, heads, key_dim, value.shape[3])
        layouts = "(sequences, heads, key dim, value dim)"
        initial_state = _broadcast("initial_state", initial_state, {4: shape}, layouts)
        initial_state = initial_state.to(torch.promote_types(query.dtype, torch.float32))
    if scale is None:
        scale = max(key_dim, 1) ** -0.5
    elif not isinstance(scale, int | float) or not -math.inf < scale < math.inf:
        raise InvalidArguments(f"scale={scale!r} is not a finite number; pass a float, or None")
    return LinearRequest(
        query,
        key,
        value,
        float(scale),
        log_decay,
        beta,
        initial_state,
        return_state,
        cu_seqlens,
        offsets,
        low_rank,
        bonus,
    )


def _check_tensor(name: str, tensor: Tensor, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArguments(f"{name} is a {type(tensor).__name__}; pass a tensor")
    if not tensor.is_floating_point():
        raise InvalidArguments(f"{name} is {tensor.dtype}; pass a floating-point tensor")
    if tensor.device != query.device:
        raise InvalidArguments(f"{name} is on {tensor.device}; move it to query's device, {query.device}")


def _check_qkv(query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dim() != 4 or key.shape != query.shape or value.shape[:-1] != query.shape[:-1]:
        raise InvalidArguments(
            f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}; pass "
            "(batch, heads, length, dim) tensors that differ only in value's dim. Repeat shared heads with "
            "repeat_interleave, and pass earlier tokens as initial_state"
        )
    if not query.dtype == key.dtype == value.dtype:
        raise InvalidArguments(
            f"query is {query.dtype}, key {key.dtype} and value {value.dtype}; cast them to one dtype"
        )


def _checked_low_rank(low_rank: tuple[Tensor, Tensor], query: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(low_rank, tuple | list) or len(low_rank) != 2:
        found = type(low_rank).__name__ + (
            f" of {len(low_rank)}" if isinstance(low_rank, tuple | list) else ""
        )
        raise InvalidArguments(f"low_rank is a {found}; pass a pair (a, b), each with the shape of key")
    factors = []
    for name, factor in zip(("low_rank[0]", "low_rank[1]"), low_rank, strict=True):
        _check_tensor(name, factor, query)
        factors.append(_broadcast(name, factor, {4: tuple(query.shape)}, "(batch, heads, length, key dim)"))
    return factors[0], factors[1]


def _broadcast(name: str, tensor: Tensor, shapes: dict[int, tuple[int, ...]], layouts: str) -> Tensor:
    """`tensor`, expanded to the one of `shapes` that has its number of dimensions."""
    shape = shapes.get(tensor.dim())
    if shape is not None and tensor.shape == shape:
        return tensor
    if shape is None or any(size not in (1, full) for size, full in zip(tensor.shape, shape, strict=True)):
        wanted = " or ".join(str(shape) for shape in shapes.values())
        raise InvalidArguments(f"{name} is {tuple(tensor.shape)}; pass {layouts}, here {wanted}")
    return tensor.expand(shape)


def _read_offsets(cu_seqlens: Tensor, batch: int, length: int) -> tuple[int, ...]:
    is_index = isinstance(cu_seqlens, Tensor) and cu_seqlens.dtype in (torch.int32, torch.int64)
    if not is_index or cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
        raise InvalidArguments(
            f"cu_seqlens is {cu_seqlens!r}; pass a 1-D int32 or int64 tensor such as tensor([0, {length}])"
        )
    if batch != 1:
        raise InvalidArguments(f"cu_seqlens needs a batch of 1, not {batch}; join the rows along the length")
    offsets = tuple(cu_seqlens.tolist())  # Worth the wait: kernels read out of bounds on wrong offsets.
    if offsets[0] != 0 or offsets[-1] != length or any(a > b for a, b in itertools.pairwise(offsets)):
        raise InvalidArguments(
            f"cu_seqlens is {cu_seqlens!r}; pass offsets that start at 0, never fall, and end at the "
            f"length, {length}"
        )
    return offsets
