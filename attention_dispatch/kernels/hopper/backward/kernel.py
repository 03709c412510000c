"""The persistent backward kernel: one producer warp feeds two consumer warpgroups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attention_dispatch.kernels.hopper.backward.consumer import Results, consume
from attention_dispatch.kernels.hopper.backward.layout import (
    KEYS,
    ROWS,
    Exchange,
    Item,
    Order,
    Shape,
    Steps,
)
from attention_dispatch.kernels.hopper.backward.passes import follow_previous_kernel
from attention_dispatch.kernels.hopper.backward.producer import Sources, produce
from attention_dispatch.kernels.hopper.backward.scores import Bias, Rules
from attention_dispatch.kernels.hopper.pipeline import barriers, buffers_for
from attention_dispatch.kernels.hopper.tile_scheduler import Lists
from attention_dispatch.kernels.views import Rows


@gluon.jit
def _notes(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.int32, [COUNT, 4], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def attention_backward(
    q_desc: tma.tensor_descriptor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    grad_desc: tma.tensor_descriptor,
    starts_desc: tma.tensor_descriptor,
    sums_desc: tma.tensor_descriptor,
    bias_desc: tma.tensor_descriptor,
    sums: gl.tensor,
    tickets: gl.tensor,
    scale: gl.tensor,
    softcap: gl.tensor,
    grad_gain: gl.tensor,
    lower: gl.int32,
    upper: gl.int32,
    places: gl.int64,
    order: Order,
    grad_key: Rows,
    grad_value: Rows,
    lists: Lists,
    bias: Bias,
    bias_row_stride: gl.int64,
    HEAD_DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = q_desc.block_shape[3]
    STAGES: gl.constexpr = 2 if WIDTH > 64 and bias_desc is not None else 3
    kv_heads = k_desc.shape[1]
    shape = Shape(kv_heads, q_desc.shape[1] // kv_heads, q_desc.shape[2], k_desc.shape[2], lower, upper)
    rules = Rules(
        shape, scale, None if lists is None else lists.bits, bias, bias_row_stride, softcap, grad_gain
    )
    sources = Sources(q_desc, k_desc, v_desc, grad_desc, starts_desc, bias_desc)
    results = Results(sums_desc, sums + places * (ROWS * WIDTH), grad_key, grad_value)

    item = Item(buffers_for(k_desc, 1), buffers_for(v_desc, 1), _notes(2), barriers(1, 1))
    steps = Steps(
        buffers_for(q_desc, STAGES),
        buffers_for(grad_desc, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 16, 8], starts_desc.layout),
        _notes(STAGES),
        barriers(STAGES, 1),
        None if bias_desc is None else buffers_for(bias_desc, STAGES),
    )
    exchange = Exchange(
        gl.allocate_shared_memory(q_desc.dtype, [2, KEYS, ROWS], gl.NVMMASharedLayout(128, 16)),
        gl.allocate_shared_memory(
            gl.float32, [2, sums_desc.block_shape[0], sums_desc.block_shape[1]], sums_desc.layout
        ),
    )
    fence_async_shared()
    follow_previous_kernel()
    gl.warp_specialize(
        [
            (consume, (item, steps, exchange, rules, results, gl.constexpr(0), HEAD_DIM, VALUE_DIM, UNIT)),
            (consume, (item, steps, exchange, rules, results, gl.constexpr(1), HEAD_DIM, VALUE_DIM, UNIT)),
            (produce, (sources, item, steps, shape, order, lists, tickets)),
        ],
        [4, 1],
        [240, 24],
    )
