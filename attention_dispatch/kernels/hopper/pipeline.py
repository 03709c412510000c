"""How warps hand tiles to one another: rings of shared-memory buffers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Renamed in triton 3.7.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


# Hardware barriers, of which there are 16. Triton takes the first five.
KEYS_FREE = gl.constexpr(8)
VALUES_FREE = gl.constexpr(12)


class Ring(NamedTuple):
    """Step `n` uses buffer `n % stages`. The producer fills it once it is free; consumers wait until ready.

    A stage is freed on hardware barrier `free + stage`, where `threads` meet. An mbarrier would do, but
    Triton makes a whole warpgroup wait before and after each arrival on one.

    Rings may share their barriers. Two may share memory too, each with one `half` of every stage.
    """

    buffers: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.tensor
    threads: gl.tensor
    half: gl.tensor


class Copy(NamedTuple):
    ring: Ring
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
def matrix(buffers: gl.shared_memory_descriptor, index: gl.tensor) -> gl.shared_memory_descriptor:
    return buffers.index(index).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def hidden_zero(step: gl.tensor) -> gl.tensor:
    """As an index in a loop, it keeps LLVM from holding dozens of constant descriptors in registers."""
    return step >> 31


@gluon.jit
def make_ring(
    desc: tma.tensor_descriptor, STAGES: gl.constexpr, GROUPS: gl.constexpr, FREE: gl.constexpr
) -> Ring:
    return Ring(buffers_for(desc, STAGES), barriers(STAGES, 1), FREE, 128 * GROUPS + 32, 0)


@gluon.jit
def beside(ring: Ring, desc: tma.tensor_descriptor) -> Ring:
    """A ring with buffers of its own, on the barriers of another."""
    return Ring(buffers_for(desc, ring.ready.shape[0]), ring.ready, ring.free, ring.threads, 0)


@gluon.jit
def within(ring: Ring, desc: tma.tensor_descriptor, HALF: gl.constexpr) -> Ring:
    """A ring in half of each buffer of another, whose tiles are twice as large."""
    SHAPE: gl.constexpr = [2 * ring.ready.shape[0], 1, 1, desc.block_shape[2], desc.block_shape[3]]
    buffers = ring.buffers._reinterpret(desc.dtype, SHAPE, desc.layout)
    return Ring(buffers, ring.ready, ring.free, ring.threads, HALF)


@gluon.jit
def position(ring: Ring, step: gl.tensor) -> gl.tuple:
    """The stage of a step, and the phase of its barriers."""
    STAGES: gl.constexpr = ring.ready.shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % STAGES).to(gl.int32), (step // STAGES & 1).to(gl.int32)


@gluon.jit
def _slot(ring: Ring, stage: gl.tensor) -> gl.tensor:
    return stage if ring.buffers.shape[0] == ring.ready.shape[0] else 2 * stage + ring.half


@gluon.jit
def _start(copy: Copy | None, stage: gl.tensor) -> None:
    if copy is not None:
        ring = copy.ring
        buffer = ring.buffers.index(_slot(ring, stage))
        tma.async_copy_global_to_shared(copy.source, copy.coordinates, ring.ready.index(stage), buffer)


@gluon.jit
def fill(step: gl.tensor, first: Copy, second: Copy | None = None, third: Copy | None = None) -> None:
    """The copies' rings share their barriers."""
    ring = first.ring
    stage = position(ring, step)[0]
    if step >= ring.ready.shape[0]:
        _meet(ring.free + stage, ring.threads)
    SECOND: gl.constexpr = 0 if second is None else second.source.block_type.nbytes
    THIRD: gl.constexpr = 0 if third is None else third.source.block_type.nbytes
    mbarrier.expect(ring.ready.index(stage), first.source.block_type.nbytes + SECOND + THIRD)
    _start(first, stage)
    _start(second, stage)
    _start(third, stage)


@gluon.jit
def wait_ready(ring: Ring, step: gl.tensor, pred: gl.tensor = True) -> None:
    stage, phase = position(ring, step)
    mbarrier.wait(ring.ready.index(stage), phase, pred)


@gluon.jit
def tile_of(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    if ring.ready.shape[0] == 1:
        return matrix(ring.buffers, hidden_zero(step))
    else:
        return matrix(ring.buffers, _slot(ring, position(ring, step)[0]))


@gluon.jit
def release(ring: Ring, step: gl.tensor) -> None:
    _arrive(ring.free + position(ring, step)[0], ring.threads)


@gluon.jit
def _meet(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, $2; // $0", "=r,r,r", [barrier, threads], gl.int32, False, 1)


@gluon.jit
def _arrive(barrier: gl.tensor, threads: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.arrive $1, $2; // $0", "=r,r,r", [barrier, threads], gl.int32, False, 1)
