"""How gradients leave the backward's registers: as rows of the result, or added to float32 sums."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attention_dispatch.compat.gluon_names import sync_warps, tma_add
from attention_dispatch.kernels.hopper.backward.layout import HALF, SUM_COLUMNS
from attention_dispatch.kernels.views import Rows

# Transposes a 4 x 4 matrix of registers among four neighbouring threads.
_TRADE = gl.constexpr("""{
.reg .b32 lane, a, b, c, d, x, y; .reg .pred odd, high;
mov.u32 lane, %laneid;
and.b32 x, lane, 1; setp.ne.u32 odd, x, 0; and.b32 x, lane, 2; setp.ne.u32 high, x, 0;
selp.b32 x, $4, $5, odd; selp.b32 y, $6, $7, odd;
shfl.sync.bfly.b32 x, x, 1, 31, -1; shfl.sync.bfly.b32 y, y, 1, 31, -1;
selp.b32 a, x, $4, odd; selp.b32 b, $5, x, odd; selp.b32 c, y, $6, odd; selp.b32 d, $7, y, odd;
selp.b32 x, a, c, high; selp.b32 y, b, d, high;
shfl.sync.bfly.b32 x, x, 2, 31, -1; shfl.sync.bfly.b32 y, y, 2, 31, -1;
selp.b32 $0, x, a, high; selp.b32 $2, c, x, high; selp.b32 $1, y, b, high; selp.b32 $3, d, y, high;
}""")


@gluon.jit
def _in_register_order(tile: gl.tensor) -> gl.tensor:
    """The sums keep an accumulator's own order, in which a warp writes 512 bytes in a row."""
    WIDTH: gl.constexpr = tile.shape[1]
    tile = tile.reshape([4, 2, 8, WIDTH // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    return tile.reshape([HALF * WIDTH // SUM_COLUMNS, SUM_COLUMNS])


@gluon.jit
def stage_sums(tile: gl.tensor, staging: gl.shared_memory_descriptor) -> None:
    staging.store(_in_register_order(tile))


@gluon.jit
def send_staged(sums: tma.tensor_descriptor, block: gl.tensor, staging: gl.shared_memory_descriptor) -> None:
    fence_async_shared()
    sync_warps()
    tma_add(sums, [block * staging.shape[0], 0], staging)


@gluon.jit
def add_from_registers(sums: gl.tensor, tile: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])
    tile = gl.convert_layout(_in_register_order(tile), LAYOUT, assert_trivial=True)
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    at = sums + rows * SUM_COLUMNS + gl.arange(0, SUM_COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    gl.inline_asm_elementwise(
        "red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};",
        "=r,=r,=r,=r,l,l,l,l,r,r,r,r",
        [at.to(gl.int64), tile],
        gl.int32,
        is_pure=False,
        pack=4,
    )


@gluon.constexpr_function
def _trading_layout(width: int, traded: bool) -> gl.DistributedLinearLayout:
    """An accumulator's layout, in which a thread holds columns in pairs; once traded, in eights."""
    near, far = [[0, 2], [0, 4]], [[0, 8], [0, 16]]
    own, neighbours = (near, far) if traded else (far, near)
    registers = [[0, 1], *own, [8, 0], *([0, column] for column in (32, 64) if column < width)]
    lanes = [*neighbours, [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def store_keys(
    result: Rows,
    tile: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    key: gl.tensor,
    k_len: gl.tensor,
    dim: gl.tensor,
) -> None:
    """Stores 16 bytes at a time without passing through shared memory, which is full."""
    WIDTH: gl.constexpr = tile.shape[1]
    TRADED: gl.constexpr = _trading_layout(WIDTH, True)
    tile = tile.to(result.start.dtype.element_ty)
    tile = gl.convert_layout(tile, _trading_layout(WIDTH, False), assert_trivial=True)
    tile = gl.inline_asm_elementwise(_TRADE, "=r,=r,=r,=r,r,r,r,r", [tile], tile.dtype, is_pure=False, pack=8)
    tile = tile.reshape([HALF, WIDTH // 32, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([HALF, WIDTH])
    tile = gl.convert_layout(tile, TRADED, assert_trivial=True)
    keys = key + gl.arange(0, HALF, gl.SliceLayout(1, TRADED))[:, None]
    dims = gl.arange(0, WIDTH, gl.SliceLayout(0, TRADED))[None, :]
    rows = batch * result.batch_stride + head * result.head_stride + keys * result.row_stride
    gl.store(result.start + rows * 8 + dims, tile, mask=(keys < k_len) & (dims < dim))
