"""A launch's arguments, split into what its binary depends on and what is passed to it.

It specialises as Triton's own launcher does: on None, on an integer's width and its being 1, and on whether
16 divides an integer or an address. `do_not_specialize` does not reach into tuples.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from attention_dispatch.compat.probing import tolerating
from attention_dispatch.kernels.runtime import tma
from attention_dispatch.kernels.runtime.buffers import Buffer
from attention_dispatch.kernels.runtime.sizes import Size, rebuilt
from attention_dispatch.kernels.runtime.tma import TmaDescriptor

# How far a parameter is specialised.
_TYPED, _BY_WIDTH, _BY_VALUE, _BY_ALIGNMENT = range(4)
_WITHIN_TUPLE = itertools.repeat(_BY_ALIGNMENT)
_DIVISIBLE = [["tt.divisibility", 16]]
_BYTES = {"u1": 1, "i32": 4, "fp32": 4, "i64": 8}

# An argument's form is None, a type's name (with a "+" if 16 divides it, or "1"), `Address`, a pointer's
# (dtype, is aligned), a descriptor's (dtype, block), or a tuple's (type, its members' forms).
Form = Any


class Address(NamedTuple):
    """An int64 argument: the address of a tensor's byte, or 0 for None, which spares a compiled variant."""

    tensor: torch.Tensor | None
    offset: int = 0


class Values:
    """`pointers` are (slot, byte offset), and `maps` (shape, strides, slot, byte offset).

    Slot 0 has address 0, and serves for real `tensors`. `draft` is that of any `Buffer` among the arguments.
    """

    __slots__ = "draft", "maps", "numbers", "pointers", "tensors"

    def __init__(self) -> None:
        self.numbers: list[Any] = []
        self.pointers: list[tuple[int, int]] = []
        self.maps: list[tuple[Any, Any, int, int]] = []
        self.tensors: list[torch.Tensor] = []
        self.draft: Any = None

    def take(self, args: Sequence[Any], levels: Iterable[int]) -> tuple[Form, ...]:
        """Adds these arguments, and returns their forms."""
        forms: list[Form] = []
        numbers = self.numbers
        for arg, level in zip(args, levels):  # noqa: B905
            kind = type(arg)
            if kind is int or kind is Size:
                numbers.append(arg)
                if level == _TYPED:
                    forms.append("typed")
                elif arg == 1 and level != _BY_WIDTH:
                    forms.append("1")
                elif level == _BY_ALIGNMENT and not arg & 15:
                    forms.append("i32+" if -(2**31) <= arg < 2**31 else "i64+")
                else:
                    forms.append("i32" if -(2**31) <= arg < 2**31 else "i64")
            elif arg is None:
                forms.append(None)
            elif kind is Buffer:
                self.draft = arg.draft
                self.pointers.append((arg.slot, arg.offset))
                forms.append((arg.dtype, level == _BY_ALIGNMENT and not arg.misalignment + arg.offset & 15))
            elif kind is TmaDescriptor:
                tensor, block = arg
                self.maps.append((tensor.shape, tensor.stride(), *self._place(tensor)))
                forms.append((tensor.dtype, block))
            elif kind is Address:
                slot, offset = (0, 0) if arg[0] is None else self._place(arg[0])
                self.pointers.append((slot, offset + arg[1]))
                forms.append(Address)
            elif kind is float or kind is bool:
                numbers.append(arg)
                forms.append("fp32" if kind is float else "u1")
            elif isinstance(arg, tuple):
                forms.append((kind, self.take(arg, _WITHIN_TUPLE)))
            else:
                self.pointers.append(self._place(arg))
                forms.append((arg.dtype, level == _BY_ALIGNMENT and not arg.data_ptr() & 15))
        return tuple(forms)

    def _place(self, tensor: Any) -> tuple[int, int]:
        if type(tensor) is Buffer:
            self.draft = tensor.draft
            return tensor.slot, tensor.offset
        self.tensors.append(tensor)
        return 0, tensor.data_ptr()


def levels_of(kernel: Any) -> list[int]:
    def level(param: Any) -> int:
        if param.do_not_specialize:
            return _TYPED if param.annotation_type in _BYTES else _BY_WIDTH
        return _BY_VALUE if param.do_not_specialize_on_alignment else _BY_ALIGNMENT

    with tolerating("new lengths may compile new kernels"):
        return [level(param) for param in kernel.params]
    return [_BY_ALIGNMENT] * len(kernel.arg_names)


class Signature:
    """What Triton compiles for these forms, and the `parameters` that the binary then takes.

    Each parameter is ("pointers", "maps" or "numbers"; its byte offset among those; its size in bytes).
    """

    def __init__(self, kernel: Any, forms: tuple[Form, ...], constants: dict[str, Any]) -> None:
        self.constexprs: dict[tuple[int, ...], Any] = {}
        self.attributes: dict[tuple[int, ...], Any] = {}
        self.parameters: list[tuple[str, int, int]] = []
        self.formats = {"pointers": "", "maps": "", "numbers": ""}  # For `struct`.
        self.map_dtypes: list[torch.dtype] = []
        self.sizes = dict.fromkeys(self.formats, 0)
        self.types: dict[str, Any] = {}
        for index, param in enumerate(kernel.params):
            if param.is_constexpr:
                self.types[param.name] = self._constant((index,), constants[param.name])
            else:
                declared = param.annotation_type if param.annotation_type in _BYTES else None
                self.types[param.name] = self._type((index,), forms[index], declared)

    def _constant(self, path: tuple[int, ...], value: Any) -> str:
        self.constexprs[path] = value
        return "constexpr"

    def _type(self, path: tuple[int, ...], form: Form, declared: str | None = None) -> Any:
        if form is None:
            return self._constant(path, None)
        if form is Address:
            self._add("pointers", "Q", [8])
            return "i64"
        if isinstance(form, str):
            return self._number(path, form, declared)
        kind, detail = form
        if not isinstance(kind, torch.dtype):
            members = [self._type((*path, index), member) for index, member in enumerate(detail)]
            return rebuilt(kind, members)
        if isinstance(detail, tuple):
            rank = len(detail)
            self.map_dtypes.append(kind)
            self._add("maps", f"{tma.MAP_BYTES + 16 * rank}s", [tma.MAP_BYTES, *[4] * rank, *[8] * rank])
            return tma.type_name(kind, detail)
        if detail:
            self.attributes[path] = _DIVISIBLE
        self._add("pointers", "Q", [8])
        return _pointer_type(kind)

    def _number(self, path: tuple[int, ...], form: str, declared: str | None) -> str:
        if form == "1" and declared is None:
            self._add("numbers", "q", [0])
            return self._constant(path, 1)
        if form.endswith("+"):
            self.attributes[path] = _DIVISIBLE
        name = declared or form.removesuffix("+")
        # Every number has 8 bytes, of which a narrower parameter reads the low ones.
        self._add("numbers", "f4x" if name == "fp32" else "q", [_BYTES[name]])
        return name

    def _add(self, section: str, format: str, sizes: list[int]) -> None:
        self.formats[section] += format
        for size in sizes:
            if size:
                self.parameters.append((section, self.sizes[section], size))
            self.sizes[section] += max(size, 8)


@functools.cache
def _pointer_type(dtype: torch.dtype) -> str:
    from triton.runtime.jit import mangle_type

    return mangle_type(torch.empty(0, dtype=dtype, device="meta"))
