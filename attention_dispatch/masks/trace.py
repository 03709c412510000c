"""What a `mask_mod` computes at this moment, whatever closures, globals or attributes it gets there by.

torch's own tracers take milliseconds, and this may run on every call.
"""

import operator
import weakref
from collections.abc import Callable
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attention_dispatch.compat.torch_names import make_subclass
from attention_dispatch.masks.bindings import bindings

_CONSTANTS = (int, float, type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, Number)
_DEVICE = Tensor.device.__get__  # type: ignore[attr-defined]
_EMPTY = torch.empty((), device="meta")

# An int numbers a value: the arguments, then each step's result. Below zero it is one of `tensors`.
# Anything else is a pair: a constant's type and itself, or a container's type and its operands.
Operand = Any
Step = tuple[Callable[..., Any], list[Operand], dict[str, Operand]]


class Trace(NamedTuple):
    """Two traces with equal `steps` and `result` are the same function of their arguments and `tensors`.

    `device` is what the function was told if it asked where its arguments are, and else None.
    """

    steps: list[Step]
    result: Operand
    tensors: list[Tensor]
    device: torch.device | None

    def run(self, *arguments: Tensor) -> Tensor:
        values: list[Any] = list(arguments)

        def decoded(operand: Operand) -> Any:
            if type(operand) is int:
                return values[operand] if operand >= 0 else self.tensors[~operand]
            kind, content = operand
            if kind is slice:
                return slice(*map(decoded, content))
            return kind(map(decoded, content)) if kind in (tuple, list) else content

        for function, args, kwargs in self.steps:
            values.append(function(*map(decoded, args), **{name: decoded(x) for name, x in kwargs.items()}))
        return decoded(self.result)


# A trace takes tens of microseconds, so a simple function keeps its last.
_last: "weakref.WeakKeyDictionary[Any, tuple[Any, ...]]" = weakref.WeakKeyDictionary()


def trace(mask_mod: Callable[..., Tensor], device: torch.device, arguments: int = 4) -> Trace | None:
    """None if it needs its arguments' values or sizes, or gives torch an object that may change."""
    bound = bindings(mask_mod)
    last = None if bound is None else _last.get(mask_mod)
    if last and bound and last[:2] == (device, len(bound)) and all(map(operator.is_, last[2], bound)):
        return last[3]
    tracer = _Tracer(device, arguments)
    try:
        with tracer:
            result = mask_mod(*tracer.values)
        result = tracer.encoded(result)
    except Exception:  # A fault of the function's own comes up again when it gets real arguments.
        return None
    if not tracer.complete:
        return None
    traced = Trace(tracer.steps, result, tracer.tensors, tracer.told)
    if bound is not None and not tracer.read_tensor:
        _last[mask_mod] = device, len(bound), bound, traced
    return traced


def as_of_now(score_mod: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """`score_mod`, for a recompute that may come after what it reads has been rebound."""
    then = trace(score_mod, device, 5)
    if then is None:
        return score_mod

    def repeated(*arguments: Tensor) -> Tensor:
        now = trace(score_mod, device, 5)
        is_same = (
            now is not None and now[:2] == then[:2] and all(map(operator.is_, now.tensors, then.tensors))
        )
        return score_mod(*arguments) if is_same else then.run(*arguments)

    return repeated


class _Tracer(TorchFunctionMode):
    """Whatever depends on the arguments is not run: an empty tensor stands for its result."""

    def __init__(self, device: torch.device, arguments: int) -> None:
        self.device = device
        self.told: torch.device | None = None
        self.complete = True
        self.read_tensor = False  # Into Python, as `item` and `shape` do.
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.values: list[Any] = [_stand_in() for _ in range(arguments)]  # Held, so that no id is used twice.
        self.numbers = {id(value): number for number, value in enumerate(self.values)}
        self.met_tensor = self.met_stand_in = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.met_tensor = self.met_stand_in = False
        named = {name: self.encoded(value) for name, value in kwargs.items()} if kwargs else {}
        step = func, [*map(self.encoded, args)], named
        if self.met_stand_in:
            if func == _DEVICE:
                self.told = self.device
                return self.device
            return self._added(step, _stand_in())
        result = func(*args, **(kwargs or {}))
        self.read_tensor |= self.met_tensor and not isinstance(result, Tensor)
        if self.met_tensor or isinstance(result, Tensor):  # Not a switch, such as that of `no_grad`.
            whole = len(self.values)
            self._added(step, result)
            for index, part in enumerate(result if isinstance(result, tuple) else ()):
                self._added((operator.getitem, [whole, (int, index)], {}), part)
        return result

    def _added(self, step: Step, result: Any) -> Any:
        self.numbers[id(result)] = len(self.values)
        self.values.append(result)
        self.steps.append(step)
        return result

    def encoded(self, value: Any) -> Operand:
        if isinstance(value, Tensor):
            number = self.numbers.get(id(value))
            if number is None:
                self.complete &= not value.is_meta  # It came from a stand-in by a way that modes don't see.
                number = self.numbers[id(value)] = ~len(self.tensors)
                self.tensors.append(value)
            self.met_tensor = True
            self.met_stand_in |= value.is_meta
            return number
        if isinstance(value, (tuple, list)):
            return tuple if isinstance(value, tuple) else list, [*map(self.encoded, value)]
        if type(value) is slice:
            return slice, [*map(self.encoded, (value.start, value.stop, value.step))]
        self.complete &= isinstance(value, _CONSTANTS)
        return type(value), value


def _stand_in() -> Tensor:
    return make_subclass(Tensor, _EMPTY)  # Unlike a factory, no dispatch mode sees it.
