"""Dynamo's private names. Import this late: it loads the compiler."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attention_dispatch.compat.probing import probe


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


class _GatherOnIndexing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            indices = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
            if all(isinstance(index, Tensor) for index in indices):
                return torch.ops.aten.index(args[0], indices)
        return function(*args, **(kwargs or {}))


allowing_side_effects = probe(
    "torch._dynamo.utils:_disable_side_effect_safety_checks_for_current_subtracer",
    _call,
    "a provider's block inside a compiled checkpoint breaks the graph",
)
comptime = probe("torch._dynamo.comptime:comptime", None, "compiled calls on a GPU pass SDPA over")
# Under vmap, a plain `table[index]` asks for the index's value.
gather_on_indexing = probe(
    "torch._dynamo._trace_wrapped_higher_order_op:TransformGetItemToIndex", _GatherOnIndexing
)
CompileError = probe("torch._dynamo.exc:TorchDynamoException", RuntimeError)
RecompileLimit = probe("torch._dynamo.exc:FailOnRecompileLimitHit", Exception)
