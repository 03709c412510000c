"""Context parallelism: one sequence over the ranks of a `DeviceMesh`."""

from attention_dispatch.parallel.attention.context import context_parallel
from attention_dispatch.parallel.attention.marks import CPAttention, ParamId
from attention_dispatch.parallel.comm.gradients import average_gradients
from attention_dispatch.parallel.plans.apply import apply_context_parallel
from attention_dispatch.parallel.plans.entries import CPInput, CPOutput

__all__ = [
    "CPAttention",
    "CPInput",
    "CPOutput",
    "ParamId",
    "apply_context_parallel",
    "average_gradients",
    "context_parallel",
]
