"""Sparse attention as one program: pool, choose, attend to the kept blocks, and stand in for the rest."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.compat.guards import must_see_an_op
from attention_dispatch.kernels.layout import conform, empty_like_rows
from attention_dispatch.kernels.ops import programs
from attention_dispatch.kernels.ops.families import Family
from attention_dispatch.kernels.ops.passes import Forward, Settings, Tensors
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.runtime.program import Program, layouts_of
from attention_dispatch.kernels.sparse.plain import Call
from attention_dispatch.kernels.sparse.pool import pool
from attention_dispatch.kernels.sparse.select import select
from attention_dispatch.kernels.sparse.sparsity import Sparsity, has_stand_ins
from attention_dispatch.kernels.sparse.stand_ins import add_stand_ins
from attention_dispatch.request import Prepared, Request


class SparseForward(NamedTuple):
    settings: Settings
    sparsity: Sparsity

    @staticmethod
    def of(call: Call | Request, sparsity: Sparsity, qk: str | None) -> "SparseForward":
        return SparseForward(Settings((), call.band, call.scale, None, 0.0, qk, -1.0), sparsity)

    def on(self, family: Family, structure: None, *tensors: Any) -> Tensors:
        """The output and the log-sum-exp, from query, key, value and a key mask."""
        query, key, value, keep = *map(conform, tensors[:3]), tensors[3]
        problem = Problem(query, key, value, self.settings.scale, self.settings.band)
        means = pool(problem, keep)
        choice = select(problem, keep, means, self.sparsity)
        results: Any = Forward(self.settings, True).on(family, choice.tiles, query, key, value, *[None] * 4)
        out, lse, _ = results
        if has_stand_ins(problem.band):
            add_stand_ins(problem, means, choice, out, lse)
        return out, lse


def plan(request: Request, sparsity: Sparsity, qk: str | None) -> Prepared | None:
    """None where a mode or a tensor must see an op, or the op has heads to pad."""
    if must_see_an_op(*request.qkv) or (request.head_dim | request.value_dim) & 7:
        return None
    work = SparseForward.of(request, sparsity, qk)
    job: Any = work, layouts_of((*request.qkv, request.keep)), request.device, None
    program = programs.ready(programs.drafted(job), job)
    return Prepared(partial(_run, program), program.binaries)


def _run(program: Program, query: Tensor, key: Tensor, value: Tensor, _: None, keep: Any, *rest: Any) -> Any:
    with torch.cuda.device_of(query):
        return program(query, key, value, keep)


def attend(call: Call, sparsity: Sparsity, qk: str | None) -> tuple[Tensor, Tensor]:
    """The output is laid out by `empty_like_rows`. Raises `KernelFailure` before it launches anything."""
    qkv = (F.pad(x, (0, -x.shape[3] % 8)) if x.shape[3] % 8 else x for x in call[:3])
    work: Any = SparseForward.of(call, sparsity, qk)
    with torch.cuda.device_of(call.query):
        results: Any = programs.run(work, (*qkv, call.keep), None)
    (out, lse), value_dim = results, call.value.shape[3]
    if (call.query.shape[3] | value_dim) & 7:
        out = empty_like_rows(call.query, value_dim).copy_(out[..., :value_dim])
    return out, lse
