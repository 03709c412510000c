"""Where rows differ, each 8-bit tile of keys was centred on its own mean, whose logits are added back here.

One 16-bit product gives them for a run of tiles. They wait in the output's staging buffer, since the main
loop has no registers for them, nor for the 16-bit queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma

from attention_dispatch.compat.gluon_names import reinterpret, sync_warps
from attention_dispatch.kernels.hopper.pipeline import (
    Pipeline,
    hidden_zero,
    matrix,
    release,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.producer import ends_run
from attention_dispatch.kernels.hopper.scores import Rules, accumulator_layout, quad_layout
from attention_dispatch.kernels.hopper.tile_scheduler import EMPTY, KEYS, ROWS, Queries, Work, list_entry

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def _logits(staging: gl.shared_memory_descriptor, HEIGHT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Four columns, one for each thread of a row, so that no two threads share a bank."""
    FLOATS: gl.constexpr = staging.shape[0] * staging.shape[3] * staging.shape[4] // 2
    return reinterpret(staging, gl.float32, [FLOATS // (4 * HEIGHT), HEIGHT, 4], _UNSWIZZLED)


@gluon.jit
def begin_run(
    tile: gl.tensor,
    step: gl.tensor,
    means: Pipeline,
    queries: Queries,
    staging: gl.shared_memory_descriptor,
    work: Work,
    rules: Rules,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Takes the means from `step`, which is ready. Returns the next step, once that is ready too."""
    RUN: gl.constexpr = means.buffers.shape[3]
    GROUPS: gl.constexpr = staging.shape[0]
    last_tile = list_entry(rules.lists, work, work.end - 1, GROUP, GROUPS)[0]
    q = matrix(queries.buffers, GROUP + hidden_zero(step))
    zeros = gl.zeros([ROWS, RUN], gl.float32, accumulator_layout(RUN, 16))
    products = warpgroup_mma(q, tile_of(means, step).permute([1, 0]), zeros, use_acc=False)
    release(means, step)
    if not ends_run(tile, last_tile, RUN):
        mbarrier.arrive(queries.free.index(0))
    tma.store_wait(0)
    sync_warps()
    by_thread = products.reshape([ROWS, RUN // 8, 4, 2]).permute([1, 3, 0, 2]).reshape([RUN // 4 * ROWS, 4])
    _logits(staging, RUN // 4 * ROWS).index(GROUP).store(by_thread)
    wait_ready(means, step + 1)
    sync_warps()
    return step + 1


@gluon.jit
def tile_offset(
    staging: gl.shared_memory_descriptor, entry: gl.tuple, rules: Rules, GROUP: gl.constexpr
) -> gl.tensor:
    """The logits of a tile's mean, which may be NaN in a tile that is here for another group's sake."""
    RUN: gl.constexpr = staging.shape[4] // 2
    column = entry[0] & RUN - 1
    fours = _logits(staging, ROWS).index(GROUP * RUN // 4 + (column >> 3 << 1 | column & 1))
    holder = gl.where(entry[1] == EMPTY, -1, column >> 1 & 3)
    own = gl.arange(0, 4, gl.SliceLayout(0, quad_layout()))[None, :] == holder
    offset = gl.sum(gl.where(own, fours.load(quad_layout()), 0.0), 1) * rules.scale
    return gl.convert_layout(offset, gl.SliceLayout(1, accumulator_layout(KEYS, 8)), assert_trivial=True)
