"""A warpgroup's share of the exact forward for heads over 256.

The queries take over half of shared memory, and a whole tile of keys would not fit beside them. So keys and
values pass in parts through one pipeline: the keys by columns, then the values by keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attention_dispatch.kernels.hopper.consumer_exact import begin_softmax, end_block, rescale, softmax_step
from attention_dispatch.kernels.hopper.epilogue import Results
from attention_dispatch.kernels.hopper.pipeline import (
    Pipeline,
    hidden_zero,
    matrix,
    release,
    tile_of,
    wait_ready,
)
from attention_dispatch.kernels.hopper.scores import Rules, accumulator_layout, finish_scores
from attention_dispatch.kernels.hopper.tile_scheduler import (
    KEYS,
    ROWS,
    Queries,
    await_work,
    list_entry,
    read_work,
)


@gluon.jit
def _columns(block: gl.tensor, INDEX: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    """Part `INDEX` of `COUNT`. It only renames registers."""
    if COUNT == 1:
        return block
    else:
        halves = gl.split(block.reshape([ROWS, 2, block.shape[1] // 2]).permute([0, 2, 1]))
        return _columns(halves[INDEX // (COUNT // 2)], INDEX % (COUNT // 2), COUNT // 2)


@gluon.jit
def consume_wide(
    queries: Queries,
    keys: Pipeline,
    values: Pipeline,
    rules: Rules,
    results: Results,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = accumulator_layout(KEYS, 16)
    WIDTH: gl.constexpr = CONFIG.width
    OUT: gl.constexpr = accumulator_layout(WIDTH, 16)
    PART: gl.constexpr = CONFIG.part_width
    KEY_PARTS: gl.constexpr = CONFIG.key_parts
    VALUE_PARTS: gl.constexpr = KEYS // values.buffers.shape[3]

    scale = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES)) + rules.scale
    turn, step = 0, 0
    while await_work(queries, turn):
        work = read_work(queries, turn)
        entry = list_entry(rules.lists, work, work.begin, GROUP, CONFIG.groups)
        running = begin_softmax(rules)
        acc = gl.zeros([ROWS, WIDTH], gl.float32, OUT)
        for position in range(work.begin, gl.maximum(work.end, work.begin + 1)):
            q = matrix(queries.buffers, GROUP + hidden_zero(step))
            products = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
            for part in gl.static_range(KEY_PARTS):
                wait_ready(keys, step)
                k = tile_of(keys, step).permute([1, 0])
                products = warpgroup_mma(
                    q.slice(part * PART, PART, 1), k, products, use_acc=part > 0, is_async=True
                )
                if part > 0:
                    warpgroup_mma_wait(1, deps=[scale])
                    release(keys, step - 1)
                step += 1
            next_entry = list_entry(rules.lists, work, position + 1, GROUP, CONFIG.groups)
            products = warpgroup_mma_wait(0, deps=[products])
            release(keys, step - 1)

            scored = finish_scores(products, scale, work, entry, rules, GROUP)
            weights, row_scale, running = softmax_step(scored, running, rules)
            weights = weights.to(queries.buffers.dtype)
            summed = rescale(acc, row_scale)
            for part in gl.static_range(VALUE_PARTS):
                p = _columns(weights, part, VALUE_PARTS)
                p = gl.convert_layout(p, gl.DotOperandLayout(0, OUT, 2), assert_trivial=True)
                wait_ready(values, step)
                v = tile_of(values, step)
                summed = warpgroup_mma(p, v, summed, is_async=True)
                if part > 0:
                    warpgroup_mma_wait(1, deps=[scale])
                    release(values, step - 1)
                step += 1
            acc = warpgroup_mma_wait(0, deps=[summed])
            release(values, step - 1)
            entry = next_entry
        end_block(acc, running, queries, turn, rules, results, GROUP, CONFIG)
        turn += 1
