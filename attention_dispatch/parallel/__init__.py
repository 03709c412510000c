"""Context parallelism: one sequence over the ranks of a `DeviceMesh`."""

from attention_dispatch.parallel.apply import apply_context_parallel
from attention_dispatch.parallel.context import context_parallel
from attention_dispatch.parallel.gradients import average_gradients
from attention_dispatch.parallel.marks import CPAttention, ParamId
from attention_dispatch.parallel.plan import CPInput, CPOutput

__all__ = [
    "CPAttention",
    "CPInput",
    "CPOutput",
    "ParamId",
    "apply_context_parallel",
    "average_gradients",
    "context_parallel",
]
