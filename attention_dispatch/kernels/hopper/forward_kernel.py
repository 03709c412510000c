"""The persistent forward kernel, exact or 8-bit: one producer warp feeds two or three consumer warpgroups."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attention_dispatch.kernels.fp8.quantise import Quantised
from attention_dispatch.kernels.hopper.consumer_8bit import consume_8bit
from attention_dispatch.kernels.hopper.consumer_exact import consume_exact
from attention_dispatch.kernels.hopper.consumer_wide import consume_wide
from attention_dispatch.kernels.hopper.epilogue import Results, combine_kernel
from attention_dispatch.kernels.hopper.pipeline import (
    KEYS_FREE,
    VALUES_FREE,
    barriers,
    beside,
    buffers_for,
    make_pipeline,
    recast,
    within,
)
from attention_dispatch.kernels.hopper.producer import Tiles, produce
from attention_dispatch.kernels.hopper.rounding import Rounding, rounding_buffers
from attention_dispatch.kernels.hopper.scores import Bias, Rules
from attention_dispatch.kernels.hopper.tile_scheduler import (
    Lists,
    Order,
    Queries,
    Shape,
    Split,
    lists_of,
    make_notes,
    most_programs,
    split_last_wave,
)
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, Problem
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.signature import Address
from attention_dispatch.kernels.runtime.sizes import fixed
from attention_dispatch.kernels.runtime.tma import TmaDescriptor
from attention_dispatch.kernels.tiles.lists import by_query, partial_then_whole
from attention_dispatch.kernels.views import broadcast_strides, rows_of

# Of keys and values in use at once. The H100's 50 MB are two halves that mirror reads.
_L2_BUDGET = 16 * 2**20
_MERGE_STRIP = 16
_WIDE_SLOTS = 192  # 12 MiB.


class Config(NamedTuple):
    """`groups` warpgroups take 64 rows each. The last wave is split if that saves `min_saving` tiles.

    With `overlap`, a warpgroup starts the next tile's scores with this tile's output. That takes registers,
    and so does `query_in_registers`. With `stages_in_query`, the output leaves through the query's buffer.

    With a `part_width`, queries may be twice as wide as the output, and keys come in `key_parts` blocks of
    columns. With no `value_stages`, a stage holds one such block, or as many bytes of values.
    """

    width: int
    groups: int
    key_stages: int
    value_stages: int
    min_saving: int
    overlap: bool
    query_in_registers: bool = False
    stages_in_query: bool = False
    part_width: int = 0
    key_parts: int = 1


@gluon.jit
def consume(
    queries: Queries,
    pipelines: Tiles,
    rules: Rules,
    results: Results,
    rounding: Rounding,
    GROUP: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    if CONFIG.value_stages == 0:
        consume_wide(queries, pipelines.key, pipelines.value, rules, results, GROUP, CONFIG)
    elif pipelines.key.buffers.dtype == queries.buffers.dtype:
        consume_exact(queries, pipelines.key, pipelines.value, rules, results, GROUP, CONFIG)
    else:
        consume_8bit(queries, pipelines, rules, results, rounding, GROUP, CONFIG)


@gluon.jit
def attention_forward(
    q_desc: tma.tensor_descriptor,
    k_desc: tma.tensor_descriptor,
    v_desc: tma.tensor_descriptor,
    means_desc: tma.tensor_descriptor,
    k16_desc: tma.tensor_descriptor,
    v16_desc: tma.tensor_descriptor,
    k_stand_ins: tma.tensor_descriptor,
    v_stand_ins: tma.tensor_descriptor,
    out_desc: tma.tensor_descriptor,
    split_desc: tma.tensor_descriptor,
    lse: gl.int64,
    split_lse: gl.int64,
    sinks: gl.int64,
    k_len: gl.int32,
    lower: gl.int32,
    upper: gl.int32,
    order: Order,
    scale: gl.tensor,
    softcap: gl.tensor,
    lists: Lists,
    partial_counts: gl.tensor,
    bias: Bias,
    stats: gl.tensor,
    spoilt: gl.tensor,
    tau: gl.tensor,
    repairs: gl.tensor,
    log_counts: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = CONFIG.groups
    heads = q_desc.shape[1]
    shape = Shape(heads, heads // k_desc.shape[1], q_desc.shape[2], k_len, lower, upper)
    rules = Rules(shape, lists, bias, scale, softcap)

    queries = Queries(buffers_for(q_desc, GROUPS), barriers(1, 1), barriers(1, GROUPS), make_notes())
    descs = Tiles(k_desc, v_desc, means_desc, k16_desc, v16_desc, k_stand_ins, v_stand_ins)
    if k16_desc is None and k_stand_ins is None:
        wide: gl.constexpr = None
        if CONFIG.value_stages == 0:
            keys = make_pipeline(k_desc, CONFIG.key_stages, GROUPS, KEYS_FREE)
            values = within(keys, v_desc, 0)
        else:
            keys = make_pipeline(k_desc, CONFIG.key_stages, GROUPS, KEYS_FREE, CONFIG.key_parts)
            values = (
                make_pipeline(v_desc, CONFIG.value_stages, GROUPS, VALUES_FREE)
                if stats is None
                else beside(keys, v_desc)
            )
    else:
        wide = make_pipeline(
            k_stand_ins if k16_desc is None else k16_desc, CONFIG.key_stages, GROUPS, KEYS_FREE
        )
        keys, values = within(wide, k_desc, 0), within(wide, v_desc, 1)
    pipelines = Tiles(
        keys, values, None if means_desc is None else within(keys, means_desc, 0), wide, wide, None, None
    )
    if stats is None:
        rounding: gl.constexpr = None
    else:
        rounded_queries, ones = rounding_buffers(k_desc, GROUPS)
        rounding = Rounding(stats, spoilt, rounded_queries, ones, tau, repairs, log_counts)
    staging = recast(queries.buffers, out_desc) if CONFIG.stages_in_query else buffers_for(out_desc, GROUPS)
    results = Results(out_desc, split_desc, staging, lse, split_lse, sinks)
    fence_async_shared()
    # All above overlaps the end of the kernel before, and the merge may be queued behind this one at once.
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1
    )

    if GROUPS == 2:
        gl.warp_specialize(
            [
                (consume, (queries, pipelines, rules, results, rounding, gl.constexpr(0), CONFIG)),
                (consume, (queries, pipelines, rules, results, rounding, gl.constexpr(1), CONFIG)),
                (produce, (q_desc, descs, queries, pipelines, shape, lists, partial_counts, order, CONFIG)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (queries, pipelines, rules, results, rounding, gl.constexpr(0), CONFIG)),
                (consume, (queries, pipelines, rules, results, rounding, gl.constexpr(1), CONFIG)),
                (consume, (queries, pipelines, rules, results, rounding, gl.constexpr(2), CONFIG)),
                (produce, (q_desc, descs, queries, pipelines, shape, lists, partial_counts, order, CONFIG)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


def _list_arguments(problem: Problem, groups: int, rows_differ: bool) -> tuple:
    tiles = problem.tiles
    if rows_differ:
        lists = partial_then_whole(problem, groups)
    elif tiles is not None:
        lists = by_query(problem, groups)
    else:
        return None, None
    bits = lists.entries if tiles is None else tiles.bits  # Never read without tiles; None would recompile.
    return lists_of(lists, bits), lists.partial_counts


def _bias_argument(bias: torch.Tensor | None) -> Bias:
    if bias is None:
        return Bias(None, None, None, None, None)
    batch, head, row, key = broadcast_strides(bias)
    if key == 1 and not (batch | head | row | bias.shape[3]) & 1:
        return Bias(bias, batch // 2, head // 2, row // 2 or None, None)
    return Bias(bias, batch, head, row or None, key)


def run(
    problem: Problem,
    want_lse: bool,
    config: Config,
    quantised: Quantised | None = None,
    tau: float | None = None,
    repairs: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    key, value, stats, means, spoilt = quantised or (problem.key, problem.value, None, None, None)
    *stand_ins, log_counts = problem.stand_ins or (None, None, None)
    reads_16bit = means is not None and repairs is None
    query, tiles, width = problem.query, problem.tiles, config.width
    batch, heads, q_len, _ = query.shape
    _, kv_heads, k_len, value_dim = problem.value.shape
    block_rows = config.groups * TILE_ROWS
    items, k_tiles = batch * heads * -(-q_len // block_rows), -(-k_len // TILE_KEYS)
    programs = most_programs(problem)
    out = empty_like_rows(query, value_dim)
    lse = query.new_empty((batch, heads, q_len), dtype=torch.float32) if want_lse else None
    lse_at, sinks_at = Address(lse), Address(problem.sinks)

    # Registers hold `width` columns of the output. A launch for further ones computes the scores again.
    columns = range(0, fixed(value_dim), width)
    counter, section = None, 1
    one_list = problem.band.is_open and (tiles is None or tiles.states.numel() == k_tiles)
    if one_list and repairs is None and means is None and log_counts is None:
        # Splits may take under half the memory of keys and values, as their 8-bit forms take the other half.
        max_slots = 7 * batch * kv_heads * k_len // (8 * block_rows)
        if width * len(columns) > 256:  # Often one head, with too few blocks for the GPU.
            max_slots = max(max_slots, _WIDE_SLOTS)
        split = split_last_wave(items, k_tiles, programs, config.min_saving, max_slots)
    else:
        split = Split(min(items, programs), items, 0, 0)
        fitting = max(_L2_BUDGET // (2 * k_len * width * key.itemsize), 1)
        section = min(fitting * (heads // kv_heads), batch * heads)
        if items > programs:
            counter = query.new_full((len(columns),), 0, dtype=torch.int32)
    split_out, split_lse_at = out, Address(None)
    if split.slots:  # The float32 log-sum-exps follow the splits, to save an allocation.
        split_out = query.new_empty((1, split.slots + -(-4 * split.slots // width), block_rows, width))
        split_lse_at = Address(split_out, 2 * split.slots * block_rows * width)

    lists, part = _list_arguments(problem, config.groups, means is not None), config.part_width
    row_block, key_block = (1, 1, TILE_ROWS, width), (1, 1, TILE_KEYS, part or width)
    value_block = (1, 1, TILE_KEYS if config.value_stages else TILE_KEYS * part // width, width)
    for index, first in enumerate(columns):
        count = min(value_dim - first, width)
        own_out = out.narrow(3, first, count)
        launch(
            attention_forward,
            (split.programs,),
            TmaDescriptor(query, (1, 1, TILE_ROWS, 2 * width if part else width)),
            TmaDescriptor(key, key_block),
            TmaDescriptor(value.narrow(3, first, count), value_block)
            if stats is None
            else TmaDescriptor(value, (1, 1, width, TILE_KEYS)),
            None if means is None else TmaDescriptor(means, (1, 1, width // 2, width)),
            *(TmaDescriptor(x, key_block) if reads_16bit else None for x in (problem.key, problem.value)),
            *(None if x is None else TmaDescriptor(x, key_block) for x in stand_ins),
            TmaDescriptor(own_out, row_block),
            TmaDescriptor(split_out, row_block),
            *(lse_at, split_lse_at, sinks_at, k_len, *problem.band.bounds(q_len, k_len)),
            Order(Address(counter, 0 if counter is None else 4 * index), section, split.whole, split.share),
            float(problem.scale),
            None if problem.softcap is None else float(problem.softcap),
            *lists,
            _bias_argument(problem.bias),
            *(stats, spoilt, tau, repairs, log_counts),
            CONFIG=config,
            num_warps=4,
            maxnreg=168 if config.groups == 2 else 128,
            launch_pdl=True,
        )
        if split.slots:
            launch(
                combine_kernel,
                (items - split.whole, block_rows // _MERGE_STRIP),
                *(split_out, rows_of(own_out), split_lse_at, lse_at, sinks_at),
                *(heads, q_len, k_len, split.whole, split.share),
                BLOCK_ROWS=block_rows,
                STRIP=_MERGE_STRIP,
                WIDTH=width,
                DIM=count,
                launch_pdl=not problem.sm_margin,  # Set up early, it would fill the margin.
            )
    return out, lse
