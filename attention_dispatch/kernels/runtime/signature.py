"""A launch's arguments, split into what its binary depends on and what is passed to it.

As under Triton's own launcher, a binary is specialised on None, on an integer's width and its being 1, and on
whether 16 divides an integer or an address. A kernel's parameter, or a named tuple's field, opts out by its
annotation: `tl.int32`, `tl.int64` or one of those below, which a kernel must quote.
"""

import functools
import inspect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from attention_dispatch.kernels.runtime import tma
from attention_dispatch.kernels.runtime.buffers import Buffer
from attention_dispatch.kernels.runtime.sizes import Size, rebuilt
from attention_dispatch.kernels.runtime.tma import TmaDescriptor

Int32: Any = type("Int32", (), {})
Int64: Any = type("Int64", (), {})
Int: Any = type("Int", (), {})  # As wide as its value.
Unaligned: Any = type("Unaligned", (), {})  # A pointer with any address.

_DECLARED = {tl.int32: "i32", tl.int64: "i64", Int32: "i32", Int64: "i64", Int: "int", Unaligned: "unaligned"}
_DIVISIBLE = [["tt.divisibility", 16]]
_BYTES = {"1": 0, "u1": 1, "i32": 4, "fp32": 4, "i64": 8}

# An argument's form is None, a type's name (with a "+" if 16 divides it, or "1"), `Address`, a pointer's
# (dtype, is aligned), a descriptor's (dtype, block), or a tuple's (type, its members' forms).
Form = Any


class Address(NamedTuple):
    """An int64 argument: the address of a tensor's byte, or 0 for None, which spares a compiled variant."""

    tensor: torch.Tensor | None
    offset: int = 0


@functools.cache
def declarations(owner: Any) -> Iterable[str | None]:
    """For each parameter of a function, or each field of a type of tuple."""
    if owner is tuple:
        return itertools.repeat(None)
    parameters = inspect.signature(owner, eval_str=True).parameters
    return [_DECLARED.get(parameter.annotation) for parameter in parameters.values()]


class Values:
    """`pointers` are (slot, byte offset), and `maps` (format, shape, strides, slot, offset).

    Slot 0 has address 0, and serves for real `tensors`. `draft` is that of any `Buffer` among the arguments.
    """

    def __init__(self) -> None:
        self.numbers: list[Any] = []
        self.pointers: list[tuple[int, int]] = []
        self.maps: list[tuple[Any, ...]] = []
        self.tensors: list[torch.Tensor] = []
        self.draft: Any = None

    def take(self, args: Sequence[Any], owner: Any) -> tuple[Form, ...]:
        """Adds these arguments of a function, or members of a tuple, and returns their forms."""
        return tuple([self._take(*pair) for pair in zip(args, declarations(owner), strict=False)])

    def _take(self, arg: Any, declared: str | None) -> Form:
        kind = type(arg)
        if arg is None:
            return None
        if kind is int or kind is Size:
            self.numbers.append(arg)
            if declared in _BYTES:
                return declared
            name = "i32" if -(2**31) <= arg < 2**31 else "i64"
            return name if declared else "1" if arg == 1 else name if arg & 15 else f"{name}+"
        if kind is float or kind is bool:
            self.numbers.append(arg)
            return "fp32" if kind is float else "u1"
        if kind is TmaDescriptor:
            tensor, block = arg
            self.maps.append(
                (tma.Format(tensor.dtype, block), tensor.shape, tensor.stride(), *self._place(tensor))
            )
            return tensor.dtype, block
        if kind is Address:
            slot, offset = (0, 0) if arg.tensor is None else self._place(arg.tensor)
            self.pointers.append((slot, offset + arg.offset))
            return Address
        if isinstance(arg, tuple):
            return kind, self.take(arg, kind)
        self.pointers.append(self._place(arg))
        return arg.dtype, declared != "unaligned" and not arg.data_ptr() & 15

    def _place(self, tensor: Any) -> tuple[int, int]:
        if type(tensor) is Buffer:
            self.draft = tensor.draft
            return tensor.slot, tensor.offset
        self.tensors.append(tensor)
        return 0, tensor.data_ptr()


class Signature:
    """What Triton compiles for these forms, and the `parameters` that the binary then takes.

    Each parameter is ("pointers", "maps" or "numbers"; its byte offset among those; its size in bytes).
    """

    def __init__(self, function: Any, forms: tuple[Form, ...], constants: dict[str, Any]) -> None:
        self.constexprs: dict[tuple[int, ...], Any] = {}
        self.attributes: dict[tuple[int, ...], Any] = {}
        self.parameters: list[tuple[str, int, int]] = []
        self.formats = {"pointers": "", "maps": "", "numbers": ""}  # For `struct`.
        self.sizes = dict.fromkeys(self.formats, 0)
        self.map_formats: list[Any] = []
        self.types = {
            name: self._constant((index,), constants[name])
            if name in constants
            else self._type((index,), forms[index])
            for index, name in enumerate(inspect.signature(function).parameters)
        }

    def _constant(self, path: tuple[int, ...], value: Any) -> str:
        self.constexprs[path] = value
        return "constexpr"

    def _type(self, path: tuple[int, ...], form: Form) -> Any:
        if form is None:
            return self._constant(path, None)
        if form is Address:
            self._add("pointers", "Q", [8])
            return "i64"
        if isinstance(form, str):
            name = form.removesuffix("+")
            if name != form:
                self.attributes[path] = _DIVISIBLE
            # Every number has 8 bytes, of which a narrower parameter reads the low ones.
            self._add("numbers", "f4x" if name == "fp32" else "q", [_BYTES[name]])
            return self._constant(path, 1) if name == "1" else name
        kind, detail = form
        if not isinstance(kind, torch.dtype):
            return rebuilt(kind, [self._type((*path, index), member) for index, member in enumerate(detail)])
        if isinstance(detail, tuple):
            rank = len(detail)
            self.map_formats.append(tma.Format(kind, detail))
            self._add("maps", f"{tma.MAP_BYTES + 16 * rank}s", [tma.MAP_BYTES, *[4] * rank, *[8] * rank])
            return tma.type_name(kind, detail)
        if detail:
            self.attributes[path] = _DIVISIBLE
        self._add("pointers", "Q", [8])
        return _pointer_type(kind)

    def _add(self, section: str, format: str, sizes: list[int]) -> None:
        self.formats[section] += format
        for size in sizes:
            if size:
                self.parameters.append((section, self.sizes[section], size))
            self.sizes[section] += max(size, 8)


def _pointer_type(dtype: torch.dtype) -> str:
    from triton.runtime.jit import mangle_type  # Late: if it has gone, only a compile should fail.

    return mangle_type(torch.empty(0, dtype=dtype, device="meta"))
