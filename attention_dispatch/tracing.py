"""What lets torch.compile trace the dispatcher, without importing the compiler."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def constant(function: Function) -> Function:
    """Run `function` for real while tracing, and bake its result in. It takes and returns plain values.

    This is `torch.compiler.assume_constant_result`, which would add seconds to our import.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
