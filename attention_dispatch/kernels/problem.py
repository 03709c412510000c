"""What every attention kernel takes: tensors, and masks sorted into tiles."""

from typing import NamedTuple

import torch

from attention_dispatch.masks.band import OPEN, Band

# One Hopper warpgroup multiplies 64 query rows by 128 keys at a time.
TILE_ROWS = 64
TILE_KEYS = 128

# A tile's state is EMPTY, FULL, or `slot << SLOT_SHIFT` with MASKED, BIASED or both added.
EMPTY = -1
FULL = 0
MASKED = 1  # `bits[slot]` says which of its scores count.
BIASED = 2  # The bias is not all zero on the scores that count.
SLOT_SHIFT = 2

# A bias this low is a mask in all but name. A tile with it and higher ones is MASKED, with its bits set.
FAINT_BIAS = -100.0


class TileMask(NamedTuple):
    """A mask, tile by tile. It knows nothing of the band, nor of rows and keys past the lengths.

    `states` is contiguous int32 (batch or 1, heads or 1, q_tiles or 1, k_tiles).
    `bits` is contiguous int32 (slots, TILE_ROWS, TILE_KEYS // 32), with at least one slot. Within a tile,
    row `r` sees key `c` when `bits[slot, r, c // 32] >> (c % 32) & 1`.
    """

    states: torch.Tensor
    bits: torch.Tensor


class SequenceTiles(NamedTuple):
    """What the kernels read of a `Sequences` mask: a `TileMask`'s tensors, and a `Problem`'s own two.

    No tile has the first slot of `bits`. It holds `ends`, which so cost the host no allocation.
    """

    states: torch.Tensor | None
    bits: torch.Tensor | None
    spans: torch.Tensor | None
    slopes: torch.Tensor | None

    @property
    def tiles(self) -> TileMask | None:
        return None if self.states is None or self.bits is None else TileMask(self.states, self.bits)

    @property
    def ends(self) -> torch.Tensor | None:
        return None if self.bits is None else self.bits.select(0, 0).select(0, 0).narrow(0, 0, 2)


Structure = TileMask | SequenceTiles


class TileLists(NamedTuple):
    """The tiles that each block of work visits, in rising order: those that mask and band leave alive.

    `counts` is contiguous int32 (batch or 1, heads or 1, blocks or 1).
    `entries` is contiguous int32 (*counts.shape, capacity, 1 + group); only the first `count` are written.

    By query, a block is `group` row tiles, and an entry is a key tile's index, then its state in each of
    those row tiles (some may be EMPTY). By key, a block is one key tile, `group` is 1, and an entry is a row
    tile's index and its state.

    With `partial_counts`, shaped as `counts`, a list by query rises twice: through that many tiles which a
    row tile sees in part, then through those which one sees whole. Each run has EMPTY for the other kind.
    """

    counts: torch.Tensor
    entries: torch.Tensor
    partial_counts: torch.Tensor | None = None


class StandIns(NamedTuple):
    """What counts for the blocks that sparse attention skips. A block is TILE_KEYS queries or keys.

    `key` and `value` are each block's means, contiguous (batch, heads or kv_heads, blocks, padded head size).
    `log_counts` is contiguous float32 (batch, heads, row blocks, key blocks padded to a multiple of
    TILE_KEYS): the logarithm of a skipped block's number of keys, and else -inf.
    """

    key: torch.Tensor
    value: torch.Tensor
    log_counts: torch.Tensor


class Problem(NamedTuple):
    """Attention as the kernels see it; shapes are those of `Request`.

    The last stride of query, key and value is 1. Their other strides and their addresses are multiples of
    16 bytes, and a stride is 0 only where the size is 1. Head sizes are multiples of 8.

    Kernels apply `band` and the lengths themselves, on top of `tiles`. `bias` is 4-D, with any strides and
    sizes of 1 that broadcast. With `tiles`, it is read only in BIASED ones. Without, it and the bool `keep`,
    which has adjacent keys, are read as they are. `sinks` is float32 (heads,). `seed` is one int64 on the
    device, present with dropout.

    `spans` is contiguous int32 (batch or 1, 3, q_len): each query's first key, the one after its last, and
    the one on its diagonal. Without `tiles` they are the mask, and the call decodes. `slopes` is float32
    (batch or 1, heads, q_len), for ALiBi about those diagonals. Only the exact portable kernels take either.

    `ends` is two int32: where the last sequence's queries end, and its keys. `tiles` hide all later tokens,
    which may hold NaN. The exact portable kernels load none of them.
    """

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scale: float
    band: Band = OPEN
    tiles: TileMask | None = None
    bias: torch.Tensor | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    dropout_p: float = 0.0
    seed: torch.Tensor | None = None
    keep: torch.Tensor | None = None
    spans: torch.Tensor | None = None
    slopes: torch.Tensor | None = None
    sm_margin: int = 0  # Multiprocessors that a persistent kernel leaves free.
    ends: torch.Tensor | None = None
    stand_ins: StandIns | None = None  # Only Hopper's 8-bit forward takes them.

    @property
    def widest(self) -> int:
        """The larger of the head size and the value size."""
        return max(self.key.shape[3], self.value.shape[3])

    @property
    def has_raw_mask(self) -> bool:
        return self.tiles is None and (self.keep is not None or self.bias is not None)

    @property
    def unmasked(self) -> bool:
        return self.tiles is None and self.band.is_open and not self.has_raw_mask


class Gradients(NamedTuple):
    """`delta` is float32 (batch, heads, q_len): `sum(out * grad_out) - grad_lse`, which sinks need."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    delta: torch.Tensor
    bias: torch.Tensor | None = None


class Part(NamedTuple):
    """Attention of the rows from `start` on over some keys. `lse` is -inf where a row saw none of them."""

    out: torch.Tensor
    lse: torch.Tensor
    start: int = 0
