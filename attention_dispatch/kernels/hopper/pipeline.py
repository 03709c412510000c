"""How warps hand tiles to one another: pipelines of shared-memory buffers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from attention_dispatch.compat.gluon_names import reinterpret, tma_load

# Hardware barriers, of which there are 16. Triton takes the first five.
KEYS_FREE = gl.constexpr(8)
VALUES_FREE = gl.constexpr(12)


class Pipeline(NamedTuple):
    """Step `n` uses buffer `n % stages`. The producer fills it once it is free; consumers wait until ready.

    A stage is freed on hardware barrier `free + stage`, where `threads` meet. An mbarrier would do, but
    Triton makes a whole warpgroup wait before and after each arrival on one.

    Pipelines may share their barriers. They may share memory too, each with one `part` of every stage.
    """

    buffers: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.tensor
    threads: gl.tensor
    part: gl.tensor


class Copy(NamedTuple):
    pipeline: Pipeline
    source: tma.tensor_descriptor
    coordinates: gl.tuple


@gluon.jit
def barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    bars = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(bars.index(stage), count=ARRIVALS)
    return bars


@gluon.jit
def buffers_for(desc: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for `COUNT` blocks of a (1, 1, rows, columns) descriptor."""
    return gl.allocate_shared_memory(
        desc.dtype, [COUNT, 1, 1, desc.block_shape[2], desc.block_shape[3]], desc.layout
    )


@gluon.jit
def recast(buffers: gl.shared_memory_descriptor, desc: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """The same memory, as blocks of another descriptor."""
    BITS: gl.constexpr = buffers.shape[3] * buffers.shape[4] * buffers.dtype.primitive_bitwidth
    COUNT: gl.constexpr = buffers.shape[0] * BITS // (8 * desc.block_type.nbytes)
    return reinterpret(
        buffers, desc.dtype, [COUNT, 1, 1, desc.block_shape[2], desc.block_shape[3]], desc.layout
    )


@gluon.jit
def matrix(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return buffers.index(index).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def hidden_zero(step: gl.tensor) -> gl.tensor:
    """As an index in a loop, it keeps LLVM from holding dozens of constant descriptors in registers."""
    return step >> 31


@gluon.jit
def make_pipeline(
    desc: tma.tensor_descriptor,
    STAGES: gl.constexpr,
    GROUPS: gl.constexpr,
    FREE: gl.constexpr,
    PARTS: gl.constexpr = 1,
) -> Pipeline:
    return Pipeline(buffers_for(desc, STAGES * PARTS), barriers(STAGES, 1), FREE, 128 * GROUPS + 32, 0)


@gluon.jit
def part_of(pipeline: Pipeline, PART: gl.constexpr) -> Pipeline:
    return Pipeline(pipeline.buffers, pipeline.ready, pipeline.free, pipeline.threads, PART)


@gluon.jit
def beside(pipeline: Pipeline, desc: tma.tensor_descriptor) -> Pipeline:
    """A pipeline with buffers of its own, on the barriers of another."""
    return Pipeline(
        buffers_for(desc, pipeline.ready.shape[0]), pipeline.ready, pipeline.free, pipeline.threads, 0
    )


@gluon.jit
def within(pipeline: Pipeline, desc: tma.tensor_descriptor, PART: gl.constexpr) -> Pipeline:
    """A pipeline in the buffers of another, or in a part of each if its blocks are smaller."""
    return Pipeline(recast(pipeline.buffers, desc), pipeline.ready, pipeline.free, pipeline.threads, PART)


@gluon.jit
def position(pipeline: Pipeline, step: gl.tensor) -> gl.tuple:
    """The stage of a step, and the phase of its barriers."""
    STAGES: gl.constexpr = pipeline.ready.shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % STAGES).to(gl.int32), (step // STAGES & 1).to(gl.int32)


@gluon.jit
def _slot(pipeline: Pipeline, stage: gl.tensor) -> gl.tensor:
    PARTS: gl.constexpr = pipeline.buffers.shape[0] // pipeline.ready.shape[0]
    return stage if PARTS == 1 else PARTS * stage + pipeline.part


@gluon.jit
def _start(copy: Copy | None, stage: gl.tensor) -> None:
    if copy is not None:
        pipeline = copy.pipeline
        buffer = pipeline.buffers.index(_slot(pipeline, stage))
        tma_load(copy.source, copy.coordinates, pipeline.ready.index(stage), buffer)


@gluon.jit
def fill(step: gl.tensor, first: Copy, second: Copy | None = None, third: Copy | None = None) -> None:
    """The copies' pipelines share their barriers."""
    pipeline = first.pipeline
    stage = position(pipeline, step)[0]
    if step >= pipeline.ready.shape[0]:
        _meet(pipeline.free + stage, pipeline.threads)
    SECOND: gl.constexpr = 0 if second is None else second.source.block_type.nbytes
    THIRD: gl.constexpr = 0 if third is None else third.source.block_type.nbytes
    mbarrier.expect(pipeline.ready.index(stage), first.source.block_type.nbytes + SECOND + THIRD)
    _start(first, stage)
    _start(second, stage)
    _start(third, stage)


@gluon.jit
def wait_ready(pipeline: Pipeline, step: gl.tensor, pred: gl.tensor = True) -> None:
    stage, phase = position(pipeline, step)
    mbarrier.wait(pipeline.ready.index(stage), phase, pred)


@gluon.jit
def tile_of(pipeline: Pipeline, step: gl.tensor) -> gl.shared_memory_descriptor:
    if pipeline.ready.shape[0] == 1:
        return matrix(pipeline.buffers, _slot(pipeline, hidden_zero(step)))
    else:
        return matrix(pipeline.buffers, _slot(pipeline, position(pipeline, step)[0]))


@gluon.jit
def release(pipeline: Pipeline, step: gl.tensor) -> None:
    _arrive(pipeline.free + position(pipeline, step)[0], pipeline.threads)


@gluon.jit
def _meet(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, $2; // $0", "=r,r,r", [barrier, threads], gl.int32, False, 1)


@gluon.jit
def _arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, $2; // $0", "=r,r,r", [barrier, threads], gl.int32, False, 1)
