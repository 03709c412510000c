"""Sorts a structured mask's rule into tiles, with no dense mask in between."""

import itertools

import torch
import triton
import triton.language as tl

from attention_dispatch.kernels.problem import TileMask
from attention_dispatch.kernels.runtime.launch import launch
from attention_dispatch.kernels.tiles.storage import SLOT_BYTES, count_tiles, current_queue, empty_bits
from attention_dispatch.kernels.tiles.words import (
    KEYS,
    ROWS,
    WORDS,
    inside_words,
    state_of,
    store_tile,
)
from attention_dispatch.masks.rule import Rule


def from_rule(rule: Rule, budget: int) -> TileMask:
    """If a slot for every tile would pass `budget` bytes, it waits for the GPU to count those that need one.

    A CUDA graph can't wait, and may be replayed on other contents, so there every tile has a slot.
    """
    by_row, by_key = rule.tensors[1:3]
    (batch, heads, q_len), k_len, device = by_row.shape, by_key.shape[1], by_row.device
    states = torch.empty((batch, heads, *count_tiles(q_len, k_len)), dtype=torch.int32, device=device)
    term_ends = sum(1 << end - 1 for end in itertools.accumulate(rule.term_sizes))

    def fill(slots: int, counter: torch.Tensor | None) -> TileMask:
        bits = empty_bits(max(slots, 1), states)
        arguments = tuple(rule.tensors), states, bits, counter, slots, heads, q_len, k_len
        launch(_apply_rule, (states.numel(),), *arguments, TERM_ENDS=term_ends, num_warps=1)
        return TileMask(states, bits)

    if states.numel() * SLOT_BYTES <= budget or current_queue(device) is None:
        return fill(states.numel(), None)
    counter = torch.zeros(1, dtype=torch.int32, device=device)
    fill(0, counter)
    return fill(int(counter), torch.zeros_like(counter))


@triton.jit
def _passes(
    first: tl.tensor,
    by_row: tl.tensor,
    by_key: tl.tensor,
    rows: tl.tensor,
    key_start: tl.tensor,
    keys_left: tl.tensor,
) -> tl.tensor:
    IS_RANGE: tl.constexpr = first.dtype.element_ty == tl.int64
    words = tl.zeros((ROWS, WORDS), tl.int32)
    high_or_start = tl.load(by_row + rows)[:, None]
    doubtful = True
    if IS_RANGE:
        # In nearly every tile each row takes all the keys or none, which the two ends show.
        low = tl.load(first + rows)[:, None]
        marks = tl.load(by_key + key_start + tl.minimum(tl.arange(0, KEYS), keys_left - 1))
        least, most = tl.min(marks), tl.max(marks)
        whole = (low <= least) & (most <= high_or_start)
        words |= tl.where(whole, -1, 0)
        doubtful = tl.max((~whole & (low <= most) & (least <= high_or_start)).to(tl.int32)) != 0
    if doubtful:
        for bit in range(32):  # All at once, this rare path would take the registers of the common one.
            keys = tl.minimum(32 * tl.arange(0, WORDS)[None, :] + bit, keys_left - 1)
            each = tl.load(by_key + key_start + keys)
            if IS_RANGE:
                passed = (low <= each) & (each <= high_or_start)
            else:
                passed = tl.load(first + high_or_start + each) != 0
            words |= passed.to(tl.int32) << bit
    return words


@triton.jit
def _apply_rule(
    tensors: tl.tuple,
    states: tl.tensor,
    bits: tl.tensor,
    counter: tl.tensor,
    slots: tl.int32,
    heads: tl.int32,
    q_len: tl.int32,
    k_len: tl.int32,
    TERM_ENDS: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    q_tiles, k_tiles = tl.cdiv(q_len, ROWS), tl.cdiv(k_len, KEYS)
    strip = tile // k_tiles
    plane = (strip // q_tiles).to(tl.int64)
    row, key = strip % q_tiles * ROWS, tile % k_tiles * KEYS
    rows = plane * q_len + tl.minimum(row + tl.arange(0, ROWS), q_len - 1)
    key_start = plane // heads * k_len + key

    inside = inside_words(q_len - row, k_len - key)
    words, term = tl.zeros_like(inside), inside
    for n in tl.static_range(len(tensors) // 3):
        term &= _passes(tensors[3 * n], tensors[3 * n + 1], tensors[3 * n + 2], rows, key_start, k_len - key)
        if TERM_ENDS >> n & 1:
            words, term = words | term, inside
    store_tile(words, state_of(words, inside, 0), tile, states, bits, counter, slots)
