"""A consumer warpgroup of the backward. With keys as rows, P and dS come out ready to be register operands:

    S = K Q'        P = exp(S - lse)            dV += P dO
    dP = V dO'      dS = P (dP - delta)      dK += dS Q      dQ += dS' K

dQ needs the dS of both warpgroups, and each computes half of its columns. It runs one step late, so that the
warpgroups need not keep pace, and one's pointwise work falls under the other's products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attention_dispatch.compat.gluon_names import sync_warps
from attention_dispatch.kernels.hopper.backward.epilogue import (
    add_from_registers,
    send_staged,
    stage_sums,
    store_keys,
)
from attention_dispatch.kernels.hopper.backward.layout import (
    HALF,
    HALF_READY,
    ITEM_FREE,
    KEYS,
    ROWS,
    SPILL_TILES,
    STEP_FREE,
    Exchange,
    Item,
    Steps,
    advance,
    arrive,
    meet,
    read_note,
)
from attention_dispatch.kernels.hopper.backward.scores import Rules, weights_of
from attention_dispatch.kernels.hopper.pipeline import matrix
from attention_dispatch.kernels.hopper.scores import accumulator_layout
from attention_dispatch.kernels.views import Rows


class Results(NamedTuple):
    query_sums: tma.tensor_descriptor
    spills: gl.tensor
    key: Rows
    value: Rows


@gluon.jit
def _start(steps: Steps, stage: gl.tensor, WHICH: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 1], [1, 0], [2, 0], [4, 0]],
        [[0, 2], [0, 4], [0, 0], [0, 0], [0, 0]],
        [[0, 0], [0, 0]],
        [],
        [8, 8],
    )
    row = steps.starts.index(stage).slice(WHICH * 8, 8).load(LAYOUT).reshape([ROWS])
    row = gl.convert_layout(row, gl.SliceLayout(0, accumulator_layout(ROWS, 16)), assert_trivial=True)
    # Read now: while products run, they take all of shared memory's bandwidth.
    return (_pinned(row) if WHICH == 0 else row)[None, :].broadcast_to([HALF, ROWS])


@gluon.jit
def _pinned(tile: gl.tensor) -> gl.tensor:
    """Keeps an accumulator's copies ahead of the products' fence. Behind it, the products would wait."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, is_pure=False, pack=1)


@gluon.jit
def _read_item(item: Item, turn: gl.tensor) -> gl.tuple:
    mbarrier.wait(item.ready.index(0), turn & 1)
    count, key, _, _ = read_note(item.notes.index(0))
    # A shuffle tells ptxas that all threads agree, so it keeps the loop's addresses in uniform registers.
    shuffle: gl.constexpr = "shfl.sync.idx.b32 $0, $1, 0, 31, -1;"
    return gl.inline_asm_elementwise(shuffle, "=r,r", [count], gl.int32, is_pure=False, pack=1), key


@gluon.jit
def _start_grad_query(
    exchange: Exchange, step: gl.tensor, keys: gl.shared_memory_descriptor, GROUP: gl.constexpr
) -> gl.tensor:
    COLUMNS: gl.constexpr = keys.shape[1] // 2
    meet(HALF_READY + 2 * (1 - GROUP) + (step & 1), 256, step >= 0)
    return warpgroup_mma(
        exchange.grad_scores.index(step & 1).permute([1, 0]),
        keys.slice(GROUP * COLUMNS, COLUMNS, 1),
        gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS, 16)),
        use_acc=False,
        is_async=True,
    )


@gluon.jit
def _start_product(
    keyed: gl.shared_memory_descriptor,
    rows: gl.shared_memory_descriptor,
    start: gl.tensor,
    GROUP: gl.constexpr,
    ADD: gl.constexpr,
) -> gl.tensor:
    own = keyed.slice(GROUP * HALF, HALF)
    return warpgroup_mma(own, rows.permute([1, 0]), start, use_acc=ADD, is_async=True)


@gluon.jit
def consume(
    item: Item,
    steps: Steps,
    exchange: Exchange,
    rules: Rules,
    results: Results,
    GROUP: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    VALUE_DIM: gl.constexpr,
    UNIT: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = item.key.shape[4]
    STAGES: gl.constexpr = steps.ready.shape[0]
    DTYPE: gl.constexpr = item.key.dtype
    SUMS: gl.constexpr = accumulator_layout(WIDTH, 16)
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    staging = exchange.grad_query.index(GROUP)
    nowhere = results.query_sums.shape[0] // (2 * WIDTH)
    for unused in gl.static_range(STAGES):
        arrive(STEP_FREE + unused, 288, True)
    arrive(ITEM_FREE, 288, True)
    turn, stage, phase = 0, 0, 0
    count, key = _read_item(item, turn)
    while count >= 0:
        key += GROUP * HALF
        batch = read_note(item.notes.index(1))[0]
        grad_key = gl.zeros([HALF, WIDTH], gl.float32, SUMS)
        grad_value = gl.zeros([HALF, WIDTH], gl.float32, SUMS)
        last_place = nowhere
        for step in range(count):
            # Zero, but LLVM cannot tell: it would keep two dozen constant matrix descriptors in registers.
            keys, values = matrix(item.key, stage >> 2), matrix(item.value, stage >> 2)
            queries, grad_out = matrix(steps.query, stage), matrix(steps.grad_out, stage)
            mbarrier.wait(steps.ready.index(stage), phase)
            note = read_note(steps.notes.index(stage))

            start, grad_weights = _start(steps, stage, 0), _pinned(_start(steps, stage, 1))
            # Tensor cores truncate as they add, so only scores that start from zero repeat the forward's.
            scores = _start_product(keys, queries, gl.zeros_like(grad_weights), GROUP, False)
            grad_weights = _start_product(values, grad_out, grad_weights, GROUP, True)
            scores = warpgroup_mma_wait(1, deps=[scores])
            weights, slopes = weights_of(
                scores,
                start,
                rules,
                batch,
                key,
                note,
                GROUP,
                UNIT,
                0,
                None if steps.bias is None else matrix(steps.bias, stage),
            )
            weights = gl.convert_layout(weights.to(DTYPE), OPERAND, assert_trivial=True)
            new_value = warpgroup_mma(weights, grad_out, grad_value, is_async=True)
            grad_scores = (slopes * warpgroup_mma_wait(1, deps=[grad_weights])).to(DTYPE)

            # An item's first step has no dQ to catch up on. A branch here would serialise the products.
            grad_query = _start_grad_query(exchange, step - 1, keys, GROUP)
            operand = gl.convert_layout(grad_scores, OPERAND, assert_trivial=True)
            new_key = warpgroup_mma(operand, queries, grad_key, is_async=True)
            tma.store_wait(0)
            sync_warps()
            exchange.grad_scores.index(step & 1).slice(GROUP * HALF, HALF).store(grad_scores)
            fence_async_shared()
            grad_query = warpgroup_mma_wait(1, deps=[grad_query])
            arrive(HALF_READY + 2 * GROUP + (step & 1), 256, True)
            stage_sums(grad_query, staging)
            send_staged(results.query_sums, 2 * last_place + GROUP, staging)
            grad_key, grad_value = warpgroup_mma_wait(0, deps=[new_key, new_value])
            arrive(STEP_FREE + stage, 288, True)
            last_place = note[2]
            stage, phase = advance(steps, stage, phase)

        batch, kv_head, spill, _ = read_note(item.notes.index(1))
        grad_query = _start_grad_query(exchange, count - 1, matrix(item.key, stage >> 2), GROUP)
        grad_query = warpgroup_mma_wait(0, deps=[grad_query])
        arrive(ITEM_FREE, 288, True)
        if count > 0:
            tma.store_wait(0)
            sync_warps()
            stage_sums(grad_query, staging)
            send_staged(results.query_sums, 2 * last_place + GROUP, staging)
        if spill >= 0:
            sums = results.spills + (spill * SPILL_TILES + GROUP) * (HALF * WIDTH)
            add_from_registers(sums, grad_key)
            add_from_registers(sums + KEYS * WIDTH, grad_value)
        else:
            scale = rules.scale if rules.grad_gain is None else rules.scale / rules.grad_gain
            store_keys(results.key, grad_key * scale, batch, kv_head, key, rules.shape.k_len, HEAD_DIM)
            store_keys(results.value, grad_value, batch, kv_head, key, rules.shape.k_len, VALUE_DIM)
        turn += 1
        count, key = _read_item(item, turn)
    tma.store_wait(0)
