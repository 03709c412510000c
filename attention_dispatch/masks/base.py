"""What a structured mask is, and how masks combine with each other and with tensors."""

import math
from collections.abc import Callable
from operator import and_, or_
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.tensors import (
    MAX_LENGTH,
    Test,
    as_4d,
    common_size,
    index_grid,
    is_capturing,
    look_up,
    moved,
    table_test,
    together,
    unexpanded,
)

# Each term is a pass over the scores, and each level a few frames of every walk through the mask.
MAX_TERMS, MAX_DEPTH = 1024, 32

# Layers above may put one function here that draws a mask as a PNG, for notebooks.
painters: list[Callable[["Mask"], bytes | None]] = []

# A CUDA graph reads a mask's own copies of its tensors, which the caller can't know of, and may outlive it.
_captured: dict[int, "Mask"] = {}

_AND = (Tensor.__and__, Tensor.__rand__, Tensor.__iand__, Tensor.bitwise_and, Tensor.bitwise_and_, and_)
_OR = (Tensor.__or__, Tensor.__ror__, Tensor.__ior__, Tensor.bitwise_or, Tensor.bitwise_or_, or_)


class Mask:
    """A rule for which keys each query sees. It never changes once built.

    `&` keeps what both sides keep, and `|` what either does. A bool tensor may stand on either side. `& bias`
    adds a float tensor, and must come after every `|`. Only these and `to_dense` are public.
    """

    tensor_fields: tuple[str, ...] = ()
    is_fixed = True
    terms, depth = 1, 0

    def __init__(
        self, batch: int = 1, heads: int = 1, q_len: int | None = None, k_len: int | None = None
    ) -> None:
        # The sizes that it was built for, where 1 suits any call, and the lengths that it needs, if any.
        self.batch = batch
        self.heads = heads
        self.q_len = q_len
        self.k_len = k_len
        # What is worked out from its contents may stay in `cache` only if it is fixed. One built in a CUDA
        # graph is not, since each replay fills its tensors anew.
        self.is_fixed = not is_capturing()
        self.cache: dict[Any, Any] = {}

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        """Whether each query sees each key. Indices are in range and broadcast, as does the result."""
        raise NotImplementedError

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test | None:
        """`keeps` as one test of a `Rule`, if it has that form. Its vectors broadcast to that rule's."""
        return None

    def hold_for_graph(self) -> None:
        if self.is_fixed and self.tensors():
            _captured[id(self)] = self

    def tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.tensor_fields]

    def check_lengths(self, q_len: int, k_len: int) -> None:
        for name, own, given in (("queries", self.q_len, q_len), ("keys", self.k_len, k_len)):
            if own is not None and own != given:
                raise InvalidArguments(
                    f"the mask was built for {own} {name}, but the call has {given}; build it for {given}"
                )

    def check_batch(self, batch: int, heads: int) -> None:
        for name, own, given in (("batch size", self.batch, batch), ("head count", self.heads, heads)):
            if own != 1 and own != given:
                raise InvalidArguments(
                    f"the mask's {name} is {own}, but the call's is {given}; build it for {given}, or for 1"
                )

    def to_dense(self, q_len: int, k_len: int, *, device: torch.device | str | None = None) -> Tensor:
        """A (batch or 1, heads or 1, q_len, k_len) tensor for SDPA: bool, or float if it holds a bias."""
        # An upper bound would narrow the range of a traced length.
        if q_len < 0 or k_len < 0 or (not torch.compiler.is_compiling() and max(q_len, k_len) > MAX_LENGTH):
            raise InvalidArguments(
                f"to_dense got lengths {q_len} and {k_len}; pass lengths of 0 or more, up to {MAX_LENGTH:,}"
            )
        self.check_lengths(q_len, k_len)
        held = self.tensors()
        if device is None and held:
            device = held[0].device
        keep = self.keeps(*index_grid(self.batch, self.heads, q_len, k_len, device), q_len, k_len)
        return keep.expand(self.batch, self.heads, q_len, k_len).contiguous()

    def __and__(self, other: "Mask | Tensor") -> "Mask":
        if isinstance(other, Tensor) and other.is_floating_point() and not hasattr(other, "variant"):
            return Biased.of(self, _copy_for_mask(other))
        right = _operand(other, "&")
        if isinstance(right, Biased):
            return Biased.of(self & right.mask, right.bias)
        if isinstance(self, Biased):
            return Biased(self.mask & right, self.bias)
        return _within_limits(AllOf(self, right))

    def __or__(self, other: "Mask | Tensor") -> "Mask":
        right = _operand(other, "|")
        if isinstance(self, Biased) or isinstance(right, Biased):
            raise InvalidArguments("| can't take a float bias; add it last, as in (a | b) & bias")
        return _within_limits(AnyOf(self, right))

    __rand__ = __and__
    __ror__ = __or__
    # torch.compile 2.11 looks for these, and does not fall back on the plain operators.
    __iand__ = __and__
    __ior__ = __or__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Mask":
        """torch.compile gives every `mask & tensor` to the tensor, and this is the only way back."""
        is_and = any([func is known for known in _AND])
        if not is_and and not any([func is known for known in _OR]):
            raise TypeError(
                f"{func.__name__} takes no structured mask; "
                "call install() or attention_dispatch, or pass mask.to_dense(q_len, k_len)"
            )
        mask, other = args if isinstance(args[0], Mask) else args[::-1]
        return mask.__and__(other) if is_and else mask.__or__(other)

    def __bool__(self) -> bool:
        raise TypeError("a mask has no truth value; combine masks with & and |, not with 'and' and 'or'")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "cache": {}}

    def _repr_png_(self) -> bytes | None:
        return painters[-1](self) if painters else None


class Combination(Mask):
    symbol: str
    join: Callable[[Tensor, Tensor], Tensor]

    def __init__(self, *parts: Mask) -> None:
        super().__init__(*_common_sizes([(part.batch, part.heads, part.q_len, part.k_len) for part in parts]))
        self.parts: tuple[Mask, ...] = ()
        for part in parts:
            self.parts += self.flatten(part)
        self.is_fixed = all([part.is_fixed for part in parts])
        self.terms = sum([part.terms for part in parts])
        self.depth = max([part.depth + (0 if type(part) is type(self) else 1) for part in parts])

    @classmethod
    def flatten(cls, mask: Mask) -> tuple[Mask, ...]:
        return mask.parts if isinstance(mask, cls) else (mask,)

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        keep = self.parts[0].keeps(b, h, q_idx, k_idx, q_len, k_len)
        for part in self.parts[1:]:
            keep = self.join(keep, part.keeps(b, h, q_idx, k_idx, q_len, k_len))
        return keep

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    def hold_for_graph(self) -> None:
        for part in self.parts:
            part.hold_for_graph()

    def check_lengths(self, q_len: int, k_len: int) -> None:
        for part in self.parts:
            part.check_lengths(q_len, k_len)

    def __repr__(self) -> str:
        return "(" + f" {self.symbol} ".join(map(repr, self.parts)) + ")"


class AllOf(Combination):
    symbol, join = "&", staticmethod(and_)


class AnyOf(Combination):
    symbol, join = "|", staticmethod(or_)


class Dense(Mask):
    """A 4-D bool tensor, `keep`, whose dimensions of size 1 broadcast."""

    tensor_fields = ("keep",)

    def __init__(self, keep: Tensor) -> None:
        super().__init__(*_sizes(keep))
        self.keep = keep

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return look_up(self.keep, b, h, q_idx, k_idx)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        return table_test(self.keep, q_idx, k_idx)

    def __repr__(self) -> str:
        return f"bool{tuple(self.keep.shape)}"


class Biased(Mask):
    """`mask`, with the 4-D `bias` added to the scores that it keeps. Only ever the outermost mask."""

    def __init__(self, mask: Mask, bias: Tensor) -> None:
        super().__init__(*_common_sizes([(mask.batch, mask.heads, mask.q_len, mask.k_len), _sizes(bias)]))
        self.mask = mask
        self.bias = bias

    @staticmethod
    def of(mask: Mask, bias: Tensor) -> "Biased":
        biased = Biased(mask, bias)  # Checks the sizes before any sum.
        if isinstance(mask, Biased):
            return Biased(mask.mask, torch.add(*together(mask.bias, bias)))
        return biased

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return self.mask.keeps(b, h, q_idx, k_idx, q_len, k_len)

    def hold_for_graph(self) -> None:
        self.mask.hold_for_graph()

    def tensors(self) -> list[Tensor]:
        return [self.bias, *self.mask.tensors()]

    def check_lengths(self, q_len: int, k_len: int) -> None:
        super().check_lengths(q_len, k_len)
        self.mask.check_lengths(q_len, k_len)

    def to_dense(self, q_len: int, k_len: int, *, device: torch.device | str | None = None) -> Tensor:
        keep = super().to_dense(q_len, k_len, device=device)
        return torch.where(keep, moved(self.bias, keep.device), -math.inf)

    def __repr__(self) -> str:
        return f"({self.mask!r} & bias{tuple(self.bias.shape)})"


def _within_limits(mask: Combination) -> Combination:
    fix = "say it with documents, block_sparse or one bool tensor"
    if mask.terms > MAX_TERMS:
        raise InvalidArguments(f"the mask joins over {MAX_TERMS:,} terms with & and |; {fix}")
    if mask.depth > MAX_DEPTH:
        raise InvalidArguments(f"the mask nests over {MAX_DEPTH} deep with & and |; {fix}")
    return mask


def _sizes(tensor: Tensor) -> tuple[int, int, int | None, int | None]:
    batch, heads, q_len, k_len = tensor.shape
    return batch, heads, None if q_len == 1 else q_len, None if k_len == 1 else k_len


def _common_sizes(sizes: list[tuple[Any, ...]]) -> tuple[int, int, int | None, int | None]:
    batches, head_counts, q_lens, k_lens = [[own[dim] for own in sizes] for dim in range(4)]
    batch, heads = common_size("batch sizes", batches), common_size("head counts", head_counts)
    return batch, heads, _common_length("queries", q_lens), _common_length("keys", k_lens)


def _common_length(name: str, lengths: list[int | None]) -> int | None:
    known = [length for length in lengths if length is not None]
    for length in known[1:]:
        if length != known[0]:
            raise InvalidArguments(
                f"can't combine masks built for {known[0]} and {length} {name}; build both for one length"
            )
    return known[0] if known else None


def _copy_for_mask(tensor: Tensor) -> Tensor:
    if tensor.dim() > 4:
        raise InvalidArguments(
            f"can't combine a mask with a tensor of shape {tuple(tensor.shape)}; "
            "pass one that broadcasts to (batch, heads, q_len, k_len)"
        )
    return unexpanded(as_4d(tensor)).clone()


def _operand(other: object, symbol: str) -> Mask:
    if isinstance(other, Mask):
        return other
    if isinstance(other, Tensor) and other.dtype == torch.bool:
        return Dense(_copy_for_mask(other))
    got = type(other).__name__ if type(other) is not Tensor else f"a {other.dtype} tensor"
    takes = "a mask, a bool tensor or a float bias" if symbol == "&" else "a mask or a bool tensor"
    raise InvalidArguments(f"mask {symbol} got {got}; pass {takes}")
