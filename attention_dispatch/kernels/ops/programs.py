"""The program for a pass over tensors of given layouts: made once, on the best kernels that work here."""

from functools import partial
from typing import Any, NamedTuple

import torch

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.ops import families
from attention_dispatch.kernels.ops.passes import Backward, Forward, Tensors
from attention_dispatch.kernels.problem import TileMask
from attention_dispatch.kernels.runtime import compiler
from attention_dispatch.kernels.runtime.program import Layout, Program, draw_up, layouts_of
from attention_dispatch.kernels.runtime.sizes import generalised
from attention_dispatch.kernels.tiles.storage import derived_from
from attention_dispatch.utils.log import warn_once

_MOST_PROGRAMS, _MOST_WITH_A_MASK, _MOST_FORMULAS = 1024, 32, 24
_programs: dict[Any, Program] = {}
_formulas: dict[Any, list[Any]] = {}


class Job(NamedTuple):
    """With `structured`, the last two layouts are those of a structured mask's tiles."""

    work: Forward | Backward
    layouts: tuple[Layout | None, ...]
    device: torch.device
    structured: bool = False


def run(work: Forward | Backward, tensors: Any, structure: TileMask | None) -> Tensors:
    """On the current device. Raises `KernelFailure` before it launches anything."""
    kept = structure if structure is not None and derived_from(structure) is not None else None
    if structure is not kept:
        tensors = *tensors, *structure  # type: ignore[misc]
    return ready(Job(work, layouts_of(tensors), tensors[0].device, structure is not kept), kept)(*tensors)


def drafted(job: Job, kept: Any = None) -> Program:
    """Its kernels may not be compiled yet. One for `kept` tiles holds them, and stays with them."""
    cache, most = (_programs, _MOST_PROGRAMS) if kept is None else (kept.programs, _MOST_WITH_A_MASK)
    program = cache.get(job)
    if program is None:
        if len(cache) >= most:
            cache.clear()
        program = cache[job] = Program(*(_by_formula(job) if kept is None else _draw_up(job, kept)))
    return program


def ready(job: Job, kept: Any = None) -> Program:
    program = drafted(job, kept)
    try:
        compiler.require(program.binaries)
    except KernelFailure as failure:
        program = Program(*_draw_up(job, kept, families.named("portable")))
        compiler.require(program.binaries)
        (_programs if kept is None else kept.programs)[job] = program
        warn_once(f"{failure}, so the slower portable kernels run in its place")
    return program


def _by_formula(job: Job) -> Any:
    """Kernels' host code takes a tenth of a millisecond, which a call at a new length can't spare."""
    work, ((shape, _, dtype, _), *_), _, structured = job  # type: ignore[misc]
    kind = type(work), dtype, shape[3], work.settings.qk, not work.settings.tile_shape, structured
    formulas = _formulas.setdefault(kind, [])
    for formula in formulas:
        if arguments := formula(job):
            return arguments
    if len(formulas) >= _MOST_FORMULAS:  # Each takes milliseconds to derive.
        return _draw_up(job)
    formulas.insert(0, formula := generalised(_draw_up, job))
    return formula(job) or _draw_up(job)  # A NaN among its settings equals nothing.


def _draw_up(job: Job, kept: TileMask | None = None, family: families.Family | None = None) -> Any:
    family = family or families.best_for(-1 if job.device.index is None else job.device.index)

    def with_tiles(*tensors: Any) -> Tensors:
        *others, states, bits = tensors
        return job.work.on(family, TileMask(states, bits), *others)

    return draw_up(
        with_tiles if job.structured else partial(job.work.on, family, kept), job.layouts, job.device
    )
