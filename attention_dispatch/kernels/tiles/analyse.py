"""Sorts a dense mask into tiles in one pass over its memory. It never waits for the GPU or keeps a result."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.problem import FAINT_BIAS, TILE_ROWS, TileMask
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.runtime.signature import Int64, Unaligned
from attention_dispatch.kernels.tiles.storage import KeyTiles, empty_bits, tile_shape
from attention_dispatch.kernels.tiles.words import (
    BIASED,
    EMPTY,
    KEYS,
    MASKED,
    ROWS,
    WORDS,
    inside_words,
    is_masked,
    key_offsets,
    pack,
    slot_start,
    state_of,
    store_tile,
    word_offsets,
)
from attention_dispatch.kernels.views import broadcast_strides
from attention_dispatch.masks.tensors import hiding_bias

_FAINT = tl.constexpr(FAINT_BIAS)
_HIDDEN = tl.constexpr(-math.inf)


class Strides(NamedTuple):
    batch: Int64
    head: Int64
    row: Int64
    key: Int64


_ABSENT = Strides(0, 0, 0, 0), False


def from_dense(
    keep: torch.Tensor | None,
    bias: torch.Tensor | None,
    q_len: int,
    k_len: int,
    tiles: TileMask | None = None,
    *,
    alone: bool = False,
) -> TileMask:
    """`keep` (bool) and `bias` (float) are 4-D, with any strides; one at least is given. Fills `tiles`.

    A bias at its dtype's minimum hides its key, as in SDPA's kernels. But float16's is an ordinary number to
    them, so it hides a key only from a row whose first other key has a bias over half of it. That can be
    told only if these masks are `alone`, with no band or structure to hide the higher one.
    """
    if tiles is None:
        source = bias if keep is None else keep
        assert source is not None
        states = source.new_empty(tile_shape(keep, bias, q_len, k_len), dtype=torch.int32)
        tiles = TileMask(states, empty_bits(states.numel(), source))
    states, bits = tiles
    keep_strides, keep_aligned = _ABSENT if keep is None else _walk(keep, k_len)
    bias_strides, bias_aligned = _ABSENT if bias is None else _walk(bias, k_len)
    _, heads, q_tiles, _ = states.shape
    by_row = q_tiles > 1 or (q_len <= TILE_ROWS and (keep_strides.row or bias_strides.row))
    hiding = -math.inf if bias is None else hiding_bias(bias.dtype)
    revives = alone and bias is not None and bias.dtype == torch.float16

    def analyse(programs: int, revive: bool) -> None:
        launch(
            _analyse,
            (programs,),
            *(keep, bias, states, bits, keep_strides, bias_strides, heads),
            q_len if by_row else TILE_ROWS,  # A key mask has one row tile, filled with its one row.
            k_len,
            torch.finfo(torch.float16).min if revives else hiding,
            KEEP_ALIGNED=keep_aligned,
            BIAS_ALIGNED=bias_aligned,
            REVIVE=revive,
            num_warps=4,
        )

    analyse(states.numel(), revive=False)
    if revives:
        analyse(states.numel() // states.shape[3], revive=True)
    if keep is not None and bias is None and heads == 1 and not by_row and keep_strides.key == 1:
        tiles = KeyTiles(states, bits)
        tiles.keys = keep
    return tiles


def _walk(mask: torch.Tensor, k_len: int) -> tuple[Strides, bool]:
    """Its strides, and whether 16-byte loads fit."""
    batch, head, row, key = strides = Strides(*broadcast_strides(mask))
    return strides, key == 1 and not ((batch | head | row | k_len) * mask.itemsize | mask.data_ptr()) & 15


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


@triton.jit
def _first_keys(states: tl.tensor, bits: tl.tensor, k_tiles: tl.tensor) -> tl.tensor:
    """Each row's first key, or -1, in the row tile whose states these are."""
    STEP: tl.constexpr = 16
    none = k_tiles * WORDS
    places = tl.zeros((STEP, ROWS, WORDS), tl.int32) + none
    for start in range(0, k_tiles, STEP):
        tiles = start + tl.arange(0, STEP)[:, None, None]
        state = tl.load(states + tiles, tiles < k_tiles, EMPTY)
        words = tl.load(bits + slot_start(state) + word_offsets()[None], is_masked(state), -1)
        own = tiles * WORDS + tl.arange(0, WORDS)[None, None, :]
        places = tl.minimum(places, tl.where((state != EMPTY) & (words != 0), own, none))
    place = tl.min(tl.min(places, 2), 0)
    own_state = tl.load(states + place // WORDS, place < none, EMPTY)
    within = tl.arange(0, ROWS) * WORDS + place % WORDS
    word = tl.load(bits + slot_start(own_state) + within, is_masked(own_state), -1)
    lowest_bit = ((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
    return tl.where(place < none, 32 * place + lowest_bit, -1)


@triton.jit
def _sort_tile(
    keep: tl.tuple,
    bias: tl.tuple,
    key: tl.tensor,
    rows_left: tl.tensor,
    k_len: tl.tensor,
    hiding: tl.tensor,
    KEEP_ALIGNED: tl.constexpr,
    BIAS_ALIGNED: tl.constexpr,
) -> tl.tuple:
    """A tile's words and state. A mask is its row tile's address, and its strides by row and by key."""
    keys_left, key = k_len - key, key.to(tl.int64)
    inside = inside_words(rows_left, keys_left)
    words = inside
    if keep[0] is not None:
        start = keep[0].to(tl.pointer_type(tl.int8)) + key * keep[2]
        if KEEP_ALIGNED:
            words &= _load_bools_as_words(start, keep[1], rows_left, keys_left)
        else:
            words &= pack(_load_elements(start, keep[1], keep[2], rows_left, keys_left, False) != 0)
    if bias[0] is None:
        state = state_of(words, inside, tl.zeros_like(inside))
    else:
        first = bias[0] + key * bias[2]
        values = _load_elements(first, bias[1], bias[2], rows_left, keys_left, BIAS_ALIGNED).to(tl.float32)
        # No test is true of a NaN, which must reach the output.
        words &= ~pack(values <= hiding)
        state = state_of(words, inside, ~pack(values == 0))
        if state & (MASKED | BIASED) == BIASED:
            faint = pack(values <= _FAINT)
            if (tl.max((words & faint != 0).to(tl.int32)) & tl.max((words & ~faint != 0).to(tl.int32))) != 0:
                state |= MASKED
    return words, state


@triton.jit
def _analyse(
    keep: "Unaligned",
    bias: "Unaligned",
    states: tl.tensor,
    bits: tl.tensor,
    keep_steps: Strides,
    bias_steps: Strides,
    heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    hiding: tl.tensor,
    KEEP_ALIGNED: tl.constexpr,
    BIAS_ALIGNED: tl.constexpr,
    REVIVE: tl.constexpr,
) -> None:
    """A program for each tile. To `REVIVE` the rows left with no high bias, one for each row tile."""
    q_tiles, k_tiles = tl.cdiv(q_len, ROWS), tl.cdiv(k_len, KEYS)
    strip = tl.program_id(0) if REVIVE else tl.program_id(0) // k_tiles
    plane, row = strip // q_tiles, strip % q_tiles * ROWS
    b, h, rows_left = (plane // heads).to(tl.int64), (plane % heads).to(tl.int64), q_len - row
    if keep is not None:
        keep += b * keep_steps.batch + h * keep_steps.head + row * keep_steps.row
    if bias is not None:
        bias += b * bias_steps.batch + h * bias_steps.head + row * bias_steps.row
    keeps, biases = (keep, keep_steps.row, keep_steps.key), (bias, bias_steps.row, bias_steps.key)
    if REVIVE:
        rows, firsts = tl.arange(0, ROWS), _first_keys(states + strip * k_tiles, bits, k_tiles)
        addresses = bias + rows * bias_steps.row + firsts * bias_steps.key
        first_bias = tl.load(addresses, (firsts >= 0) & (rows < rows_left), _HIDDEN).to(tl.float32)
        alive = (first_bias > hiding / 2) | (rows >= rows_left)
        if tl.min(alive.to(tl.int32)) == 0:
            by_row = tl.where(alive, hiding, _HIDDEN)[:, None, None]
            for index in range(strip * k_tiles, (strip + 1) * k_tiles):
                words, state = _sort_tile(
                    keeps,
                    biases,
                    index % k_tiles * KEYS,
                    rows_left,
                    k_len,
                    by_row,
                    KEEP_ALIGNED,
                    BIAS_ALIGNED,
                )
                store_tile(words, state, index, states, bits, None, (strip + 1) * k_tiles)
    else:
        tile = tl.program_id(0)
        words, state = _sort_tile(
            keeps, biases, tile % k_tiles * KEYS, rows_left, k_len, hiding, KEEP_ALIGNED, BIAS_ALIGNED
        )
        store_tile(words, state, tile, states, bits, None, tl.num_programs(0))
