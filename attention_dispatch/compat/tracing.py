"""What lets torch.compile trace the dispatcher, without importing the compiler."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from attention_dispatch.compat.torch_names import functorch_is_active, is_tracing

Function = TypeVar("Function", bound=Callable[..., Any])
_UNKNOWN_SIZE = 8192  # For one that depends on a tensor's values, as Inductor guesses.


def constant(function: Function) -> Function:
    """Run `function` for real while tracing, and bake its result in. It takes and returns plain values.

    This is `torch.compiler.assume_constant_result`, which would add seconds to our import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def assign(owner: object, name: str, value: Any) -> None:
    """`setattr`, for a change that is undone before the caller returns.

    Inside a traced checkpoint Dynamo refuses any side effect, since a recompute would not repeat it.
    """
    if torch.compiler.is_dynamo_compiling():
        from attention_dispatch.compat.dynamo_names import allowing_side_effects

        allowing_side_effects(setattr, owner, name, value)
    else:
        setattr(owner, name, value)


def fixed(value: Any) -> Any:
    """While tracing, a dynamic number as its present value. Another value then compiles again."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Late: it imports sympy.

    return guard_scalar(value) if type(value) in (int, float, torch.SymInt, torch.SymFloat) else value


def hint(size: int) -> int:
    """While tracing, a dynamic size as its present value, which the graph does not become tied to."""
    if is_jit_tracing():  # It makes a tensor of each size, and warns of `int` on one.
        return operator.index(size)
    from torch.fx.experimental import symbolic_shapes  # Late: it imports sympy.

    if hasattr(symbolic_shapes, "optimization_hint"):  # torch 2.11 calls it size_hint.
        return symbolic_shapes.optimization_hint(size)
    return symbolic_shapes.size_hint(size, _UNKNOWN_SIZE)  # type: ignore[attr-defined,unused-ignore]


def is_dynamic(size: int) -> bool:
    """While tracing, whether the graph serves other values of this size too."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # Late: it imports sympy.

    return not has_static_value(size)


@constant
def is_exporting() -> bool:
    """torch 2.11 traces its own function of this name as True under `torch.compile` too."""
    return torch.compiler.is_exporting()


@constant
def in_torch_func() -> bool:
    return functorch_is_active()


def is_jit_tracing() -> bool:
    """Under `torch.jit.trace`, and the ONNX exporter that is built on it."""
    return not torch.compiler.is_dynamo_compiling() and is_tracing()


_traced_alignment = [True]


def starts_aligned(tensor: torch.Tensor, step: int) -> bool:
    """Whether `step` divides the storage offset. Dynamo can't trace that, though its fake tensor knows it.

    False where it depends on a tensor's values.
    """
    if not torch.compiler.is_dynamo_compiling():
        return tensor.storage_offset() % step == 0
    from attention_dispatch.compat.dynamo_names import comptime

    if comptime is None:
        return False
    comptime(_note_alignment)
    return _noted_alignment()


def _note_alignment(frame: Any) -> None:
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Late: it imports sympy.

    offset = frame.get_local("tensor").as_fake().storage_offset()
    _traced_alignment[0] = guard_or_false(offset % frame.get_local("step").as_python_constant() == 0)


@constant
def _noted_alignment() -> bool:
    return _traced_alignment[0]
