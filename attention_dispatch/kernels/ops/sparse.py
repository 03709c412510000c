"""Sparse attention as one program: pool, choose, attend to the kept blocks, and stand in for the rest."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.compat.guards import must_see_an_op
from attention_dispatch.kernels.fp8.quantise import quantise
from attention_dispatch.kernels.layout import conform, empty_like_rows
from attention_dispatch.kernels.ops import programs
from attention_dispatch.kernels.ops.families import Family
from attention_dispatch.kernels.ops.passes import Forward, Settings, Tensors
from attention_dispatch.kernels.problem import Problem, StandIns
from attention_dispatch.kernels.runtime.program import Program, layouts_of
from attention_dispatch.kernels.sparse.plain import Call
from attention_dispatch.kernels.sparse.pool import pool, pool_and_quantise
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
        if self.settings.qk and family is not family.otherwise and not family.forward_8bit.decline(problem):
            return self._on_hopper(family, problem, keep, self.settings.qk)
        means = pool(problem, keep)
        choice = select(problem, keep, means, self.sparsity)
        results: Any = Forward(self.settings, True).on(family, choice.tiles, query, key, value, *[None] * 4)
        out, lse, _ = results
        if has_stand_ins(problem.band):
            add_stand_ins(problem, means, choice, out, lse)
        return out, lse

    def _on_hopper(self, family: Family, problem: Problem, keep: Tensor | None, qk: str) -> Tensors:
        """The 8-bit kernel adds the stand-ins itself, which saves a pass over queries and output.

        Skipping hides nothing. So an unmasked call's keys share one mean, whose loop is the faster.
        """
        means, quantised = pool_and_quantise(problem, qk) if keep is None else (pool(problem, keep), None)
        choice = select(problem, keep, means, self.sparsity)
        stand_ins = StandIns(means.key, means.value, choice.skipped) if has_stand_ins(problem.band) else None
        problem = problem._replace(tiles=choice.tiles, stand_ins=stand_ins)
        return family.forward_8bit.attend(problem, True, quantised or quantise(problem, qk, interleave=True))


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
