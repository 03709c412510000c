"""Which block a program owns, and which it visits. The producer and each consumer work that out alike."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attention_dispatch.kernels.hopper.backward.layout import KEYS, ROWS, Shape, locate
from attention_dispatch.kernels.hopper.scores import BIASED
from attention_dispatch.kernels.hopper.tile_scheduler import Lists


class Config(NamedTuple):
    """A program owns keys if `keyed`, and else queries: 64 for each of its `groups`.

    Tensors come in parts of `part_width` columns. A program sums `held_parts` of a gradient of `dim` columns,
    from the gradient `of_scores`, or else from the weights.
    """

    keyed: bool
    of_scores: bool
    groups: int
    stages: int
    head_parts: int
    value_parts: int
    part_width: int
    held_parts: int
    dim: int
    unit: float


class Own(NamedTuple):
    """`first` is a row or a key, and `first_part` is that of the gradient's columns.

    Where a group of heads is cut into shares, each counts as a key head, and reads `source_head`.
    """

    batch: gl.tensor
    head: gl.tensor
    source_head: gl.tensor
    first: gl.tensor
    first_part: gl.tensor


class Walk(NamedTuple):
    """`count` steps, in which `heads` from `head` on take each block in turn.

    `origin` is a list's address, or else the index of the first block.
    """

    count: gl.tensor
    origin: gl.tensor
    head: gl.tensor
    heads: gl.tensor


@gluon.jit
def own_block(
    shape: Shape, lanes: gl.tensor, section: gl.tensor, shares: gl.tensor, CONFIG: gl.constexpr
) -> Own:
    """Under a causal mask the longest come first."""
    STRIPS: gl.constexpr = -(-CONFIG.dim // (CONFIG.held_parts * CONFIG.part_width))
    blocks = gl.num_programs(0) // lanes
    lane, block, _ = locate(gl.program_id(0), blocks, lanes, section)
    heads = shape.kv_heads if CONFIG.keyed else shape.kv_heads * shape.group
    first = (block if CONFIG.keyed else blocks - 1 - block) * (CONFIG.groups * ROWS)
    batch, head = lane // STRIPS // heads, lane // STRIPS % heads
    return Own(batch, head, head // shares, first, lane % STRIPS * CONFIG.held_parts)


@gluon.jit
def count_walks(shape: Shape, lists: Lists, CONFIG: gl.constexpr) -> gl.tensor:
    """Keys take a walk for each query head that has a list of its own."""
    if CONFIG.keyed and lists is not None:
        return gl.where(lists.head_stride == 0, 1, shape.group)
    else:
        return gl.to_tensor(1)


@gluon.jit
def begin_walk(own: Own, index: gl.tensor, shape: Shape, lists: Lists, CONFIG: gl.constexpr) -> Walk:
    last = own.first + CONFIG.groups * ROWS
    if CONFIG.keyed:
        head, heads = own.head * shape.group + index, shape.group // count_walks(shape, lists, CONFIG)
        begin, end = own.first - shape.upper, gl.minimum(last - shape.lower, shape.q_len)
    else:
        head, heads = own.head, gl.to_tensor(1)
        begin, end = own.first + shape.lower, gl.minimum(last + shape.upper, shape.k_len)
    if lists is None:
        origin = gl.maximum(begin, 0) // ROWS
        return Walk(gl.maximum(gl.cdiv(end, ROWS) - origin, 0) * heads, origin, head, heads)
    else:
        block = own.first // (KEYS if CONFIG.keyed else CONFIG.groups * ROWS)
        at = own.batch * lists.batch_stride + head * lists.head_stride + block * lists.block_stride
        entries = lists.entries + at.to(gl.int64) * lists.capacity * (
            2 if CONFIG.keyed else 1 + CONFIG.groups
        )
        return Walk(gl.load(lists.counts + at) * (heads if CONFIG.keyed else 2), entries, head, heads)


@gluon.jit
def stop_at(walk: Walk, step: gl.tensor, GROUP: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The query head, the block's first row or key, and the group's tile state.

    Keys go down from the last row, so that programs which start together share rows in L2.
    """
    head = walk.head + step % walk.heads
    at = (walk.count - 1 - step) // walk.heads if CONFIG.keyed else step
    if not walk.origin.dtype.is_ptr():
        return head, (walk.origin + at) * ROWS, gl.to_tensor(BIASED)
    elif CONFIG.keyed:
        return head, gl.load(walk.origin + 2 * at) * ROWS, gl.load(walk.origin + 2 * at + 1)
    else:
        entry = walk.origin + at // 2 * (1 + CONFIG.groups)
        return head, gl.load(entry) * KEYS + at % 2 * ROWS, gl.load(entry + 1 + GROUP)
