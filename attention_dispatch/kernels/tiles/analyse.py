"""Sorts a dense mask into tiles in one pass over its memory. It never waits for the GPU or keeps a result."""

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.launch import launch
from attention_dispatch.kernels.problem import TILE_KEYS, TILE_ROWS, TileMask
from attention_dispatch.kernels.tiles.storage import KeyTiles, empty_bits
from attention_dispatch.kernels.tiles.words import (
    KEYS,
    ROWS,
    WORDS,
    inside_words,
    key_offsets,
    pack,
    state_of,
    store_tile,
)

# A bias at or under these hides its key. Below -2e38 a kernel's product with log2(e) would overflow anyway.
_HIDING = {torch.float16: torch.finfo(torch.float16).min}
_HIDING_OTHERWISE = -2e38
_ABSENT = (0, 0, 0, 0), False


def tile_shape(keep: torch.Tensor | None, bias: torch.Tensor | None, q_len: int, k_len: int) -> list[int]:
    """The shape of `states`. A dimension that both masks broadcast, or expand, has size 1."""
    batch = heads = q_tiles = 1
    for mask in (keep, bias):
        if mask is not None:
            shape, strides = mask.shape, mask.stride()
            batch = shape[0] if shape[0] != 1 and strides[0] != 0 else batch
            heads = shape[1] if shape[1] != 1 and strides[1] != 0 else heads
            q_tiles = (q_len + TILE_ROWS - 1) // TILE_ROWS if shape[2] != 1 and strides[2] != 0 else q_tiles
    return [batch, heads, q_tiles, (k_len + TILE_KEYS - 1) // TILE_KEYS]


def from_dense(
    keep: torch.Tensor | None,
    bias: torch.Tensor | None,
    q_len: int,
    k_len: int,
    tiles: TileMask | None = None,
) -> TileMask:
    """`keep` (bool) and `bias` (float) are 4-D, with any strides; one at least is given. Fills `tiles`."""
    if tiles is None:
        source = bias if keep is None else keep
        assert source is not None
        states = source.new_empty(tile_shape(keep, bias, q_len, k_len), dtype=torch.int32)
        tiles = TileMask(states, empty_bits(states.numel(), source.device))
    states, bits = tiles
    keep_strides, keep_aligned = _ABSENT if keep is None else _walk(keep, k_len)
    bias_strides, bias_aligned = _ABSENT if bias is None else _walk(bias, k_len)
    _, heads, q_tiles, _ = states.shape
    by_row = q_tiles > 1 or (q_len <= TILE_ROWS and (keep_strides[2] or bias_strides[2]))
    launch(
        _analyse,
        (states.numel(),),
        keep,
        bias,
        states,
        bits,
        *keep_strides,
        *bias_strides,
        heads,
        q_len if by_row else TILE_ROWS,  # A key mask has one row tile, filled with its one row.
        k_len,
        KEEP_ALIGNED=keep_aligned,
        BIAS_ALIGNED=bias_aligned,
        HIDING=0.0 if bias is None else _HIDING.get(bias.dtype, _HIDING_OTHERWISE),
        num_warps=4,
    )
    if keep is not None and bias is None and heads == 1 and not by_row and keep_strides[3] == 1:
        tiles = KeyTiles(states, bits)
        tiles.keys = keep
    return tiles


def _walk(mask: torch.Tensor, k_len: int) -> tuple[tuple[int, ...], bool]:
    """Its strides, 0 where it broadcasts, and whether 16-byte loads fit."""
    shape, strides = mask.shape, mask.stride()
    batch, head = strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1)
    row, key = strides[2] * (shape[2] > 1), strides[3] * (shape[3] > 1)
    steps = (batch | head | row | k_len) * mask.itemsize | mask.data_ptr()
    return (batch, head, row, key), key == 1 and not steps & 15


@triton.jit
def _load_elements(
    start: tl.tensor,
    row_stride: tl.tensor,
    key_stride: tl.tensor,
    rows_left: tl.tensor,
    keys_left: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    rows, keys = tl.arange(0, ROWS)[:, None, None], key_offsets()
    if ALIGNED:
        width: tl.constexpr = 128 // max(start.dtype.element_ty.primitive_bitwidth, 8)
        pointers = tl.multiple_of(start + rows * row_stride + keys, (1, 1, 16))
        keys_left = keys_left // width * width
    else:
        pointers = start + rows * row_stride + keys * key_stride
    return tl.load(pointers, mask=(rows < rows_left) & (keys < keys_left), other=0)


@triton.jit
def _load_bools_as_words(
    start: tl.tensor, row_stride: tl.tensor, rows_left: tl.tensor, keys_left: tl.tensor
) -> tl.tensor:
    """Reads four bools at a time, and gathers their four bits with one product."""
    rows, nibbles = tl.arange(0, ROWS)[:, None, None], tl.arange(0, 8)[None, None, :]
    quads = tl.arange(0, WORDS)[None, :, None] * 8 + nibbles
    pointers = start.to(tl.pointer_type(tl.int32)) + rows * (row_stride >> 2) + quads
    within = (rows < rows_left) & (quads < (keys_left >> 4) * 4)
    four = tl.load(tl.multiple_of(pointers, (1, 1, 16)), mask=within, other=0, eviction_policy="evict_first")
    # Any byte but 0 is True, as it is to torch.
    ones = (((four & 0x7F7F7F7F) + 0x7F7F7F7F) | four) >> 7 & 0x01010101
    return tl.sum((ones * 0x01020408 >> 24) << (4 * nibbles), 2)


_STRIDES = [f"{mask}_{dim}" for mask in ("keep", "bias") for dim in ("batch", "head", "row", "key")]


@triton.jit(
    do_not_specialize=[*_STRIDES, "heads", "q_len", "k_len"], do_not_specialize_on_alignment=["keep", "bias"]
)
def _analyse(
    keep: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    bits: tl.tensor,
    keep_batch: tl.int64,
    keep_head: tl.int64,
    keep_row: tl.int64,
    keep_key: tl.int64,
    bias_batch: tl.int64,
    bias_head: tl.int64,
    bias_row: tl.int64,
    bias_key: tl.int64,
    heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    KEEP_ALIGNED: tl.constexpr,
    BIAS_ALIGNED: tl.constexpr,
    HIDING: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    q_tiles, k_tiles = tl.cdiv(q_len, ROWS), tl.cdiv(k_len, KEYS)
    strip = tile // k_tiles
    plane = strip // q_tiles
    b, h = (plane // heads).to(tl.int64), (plane % heads).to(tl.int64)
    row, key = strip % q_tiles * ROWS, tile % k_tiles * KEYS
    rows_left, keys_left = q_len - row, k_len - key
    row, key = row.to(tl.int64), key.to(tl.int64)

    inside = inside_words(rows_left, keys_left)
    words = inside
    biased = tl.zeros_like(inside)
    if keep is not None:
        start = keep.to(tl.pointer_type(tl.int8)) + b * keep_batch + h * keep_head
        start += row * keep_row + key * keep_key
        if KEEP_ALIGNED:
            words &= _load_bools_as_words(start, keep_row, rows_left, keys_left)
        else:
            words &= pack(_load_elements(start, keep_row, keep_key, rows_left, keys_left, False) != 0)
    if bias is not None:
        first = bias + b * bias_batch + h * bias_head + row * bias_row + key * bias_key
        values = _load_elements(first, bias_row, bias_key, rows_left, keys_left, BIAS_ALIGNED).to(tl.float32)
        # Both tests are true of a NaN, which must reach the output.
        words &= ~pack(values <= HIDING)
        biased = ~pack(values == 0)
    store_tile(words, state_of(words, inside, biased), tile, states, bits, None, tl.num_programs(0))
