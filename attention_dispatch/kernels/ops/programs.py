"""The program for a pass over tensors of given layouts: made once, on the best kernels that work here.

Programs are kept by the pass and its settings, the device, and each tensor's shape, strides, dtype and
alignment. A formula serves any sizes that answer its comparisons alike.
"""

from functools import partial
from typing import Any

import torch

from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.ops import families
from attention_dispatch.kernels.ops.passes import Backward, Forward, Tensors
from attention_dispatch.kernels.problem import Structure, TileMask
from attention_dispatch.kernels.runtime import compiler
from attention_dispatch.kernels.runtime.program import Program, draw_up, layouts_of
from attention_dispatch.kernels.runtime.sizes import generalised
from attention_dispatch.kernels.tiles.storage import derived_from
from attention_dispatch.utils.log import warn_once

_MOST_PROGRAMS, _MOST_WITH_A_MASK, _MOST_FORMULAS = 1024, 32, 24
_programs: dict[Any, Program] = {}
_formulas: dict[Any, tuple[Any, ...]] = {}


# The pass, its tensors' layouts, their device, and the type of any structure that the last ones make up.
Job = tuple[Forward | Backward, tuple[Any, ...], torch.device, Any]


def run(work: Forward | Backward, tensors: Any, structure: Structure | None) -> Tensors:
    """On the current device. Raises `KernelFailure` before it launches anything."""
    kept: Any = structure if isinstance(structure, TileMask) and derived_from(structure) is not None else None
    if structure is not kept:
        tensors = *tensors, *structure  # type: ignore[misc]
    job = work, layouts_of(tensors), tensors[0].device, None if structure is kept else _type_of(structure)
    # A program for kept tiles holds them, and stays with them.
    cache, most = (_programs, _MOST_PROGRAMS) if kept is None else (kept.programs, _MOST_WITH_A_MASK)
    program = cache.get(job)
    if program is None:
        if len(cache) >= most:
            cache.clear()
        program = cache[job] = ready(
            drafted(job) if kept is None else Program(*_draw_up(job, kept)), job, kept
        )
    return program(*tensors)


def _type_of(structure: Any) -> type:
    return TileMask if isinstance(structure, TileMask) else type(structure)


def drafted(job: Job) -> Program:
    """Its kernels may not be compiled yet. Their host code takes 100 µs, so a formula stands in for it."""
    work, ((shape, _, dtype, _), *others), _, structured = job
    kind = type(work), dtype, shape[3], work.settings.qk, others.count(None), structured
    formulas = _formulas.get(kind, ())
    arguments = None
    for index, formula in enumerate(formulas):
        if arguments := formula(job):
            if index:
                _formulas[kind] = formula, *formulas[:index], *formulas[index + 1 :]
            return Program(*arguments)
    if len(formulas) < _MOST_FORMULAS:  # Each takes milliseconds to derive.
        _formulas[kind] = generalised(_draw_up, job), *formulas
        arguments = _formulas[kind][0](job)
    return Program(*arguments or _draw_up(job))


def ready(program: Program, job: Job, kept: TileMask | None = None) -> Program:
    """The job's `program`, compiled, or else one on the portable kernels."""
    try:
        compiler.require(program.binaries)
    except KernelFailure as failure:
        program = Program(*_draw_up(job, kept, families.named("portable")))
        compiler.require(program.binaries)
        warn_once(f"{failure}, so the slower portable kernels run in its place")
    return program


def _draw_up(job: Job, kept: TileMask | None = None, family: families.Family | None = None) -> Any:
    work, layouts, device, structured = job
    family = family or families.best_for(-1 if device.index is None else device.index)

    def with_tiles(*tensors: Any) -> Tensors:
        count = len(structured._fields)
        return work.on(family, structured(*tensors[-count:]), *tensors[:-count])

    return draw_up(with_tiles if structured else partial(work.on, family, kept), layouts, device)
