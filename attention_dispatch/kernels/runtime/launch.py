"""What kernels' host code calls. Given `Buffer`s it adds a step to their program; given tensors, it runs.

Binaries, or their failures, are kept by the kernel, the device, the constants and options, and what the
arguments specialise them on.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from triton.runtime import JITFunction

from attention_dispatch.compat.torch_names import raw_stream
from attention_dispatch.kernels.runtime import compiler, driver
from attention_dispatch.kernels.runtime.binary import Binary
from attention_dispatch.kernels.runtime.buffers import Buffer
from attention_dispatch.kernels.runtime.signature import Values
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.kernels.runtime.tma import Maps

_binaries: dict[tuple[Any, ...], Binary] = {}


class Launch:
    """A kernel with all its arguments in place, except the addresses."""

    __slots__ = "binary", "maps", "numbers", "pointers"

    def __init__(
        self, binary: Binary, pointers: Sequence[Any], maps: Sequence[Any], numbers: Sequence[Any]
    ) -> None:
        self.binary, self.pointers, self.numbers = binary, pointers, binary.pack_numbers(*numbers)
        self.maps = [
            (Maps(format, shape, strides), slot, offset) for format, shape, strides, slot, offset in maps
        ]

    def __call__(self, addresses: Sequence[int], stream: int, tensors: Any = None) -> None:
        binary = self.binary
        memory, start, arguments = binary.staging.space
        values: list[Any] = [addresses[slot] + offset for slot, offset in self.pointers]
        for maps, slot, offset in self.maps:
            values.append(maps[addresses[slot] + offset])
        binary.pack_into(memory, 0, *values, self.numbers, binary.block, stream)
        if status := start(*arguments):
            driver.check(status)


def launch(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """`kernel[grid](*args, **options)`. It runs on the current device and stream.

    `args` are `TmaDescriptor`, `Address`, and tensors, numbers or None, which may be in tuples.
    Keywords are the constexpr parameters, which come last in the kernel's signature, and compile options.
    """
    if not isinstance(kernel, JITFunction):  # Triton's interpreter.
        return apply(_interpret, kernel, tuple(grid), tuple(options.items()), *args)
    function, values = kernel.fn, Values()
    forms = values.take(args, function)
    draft = values.draft
    device = values.tensors[0].get_device() if draft is None else draft.index
    constants = tuple(options.items()) if draft is None else fixed(tuple(options.items()))
    key = function, device, forms, constants
    binary = _binaries.get(key) or _binaries.setdefault(key, Binary(kernel, device, forms, dict(constants)))
    arguments = binary, values.pointers, values.maps, [*values.numbers, *(*grid, 1, 1)[:3]]
    if draft is None:
        compiler.require([binary])
        Launch(*arguments)((0,), raw_stream(device))
    else:
        draft.steps.append((Launch, arguments))
        draft.binaries.append(binary)
        draft.held += values.tensors


def _interpret(kernel: Any, grid: Sequence[int], options: Sequence[Any], *args: Any) -> None:
    kernel[grid](*args, **dict(options))


def apply(function: Callable[..., Any], *args: Any) -> None:
    """Calls a function of real tensors, which leaves its results in some of them."""
    buffer = next(_buffers(args), None)
    if buffer is None:
        function(*args)
    else:
        buffer.draft.apply(function, args)


def _buffers(args: tuple[Any, ...]) -> Iterator[Buffer]:
    for arg in args:
        if type(arg) is Buffer:
            yield arg
        elif isinstance(arg, tuple):
            yield from _buffers(arg)
