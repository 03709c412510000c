"""Sequences of their own lengths, each with its own diagonal: FlashAttention's varlen calls and KV caches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.kinds import check_ends
from attention_dispatch.masks.tensors import Test, moved


class Vectors(NamedTuple):
    """Contiguous int32, with one number for each sequence. Offsets have one more, and come both or neither.

    With offsets, sequences lie end to end in every row of the batch. Without, each row is one. Counted from a
    sequence's own start, its queries end at `lengths`, and its keys run from `key_starts` to `key_lengths`.
    """

    cu_seqlens: Tensor | None = None
    key_cu_seqlens: Tensor | None = None
    lengths: Tensor | None = None
    key_lengths: Tensor | None = None
    key_starts: Tensor | None = None


class Span(NamedTuple):
    """A query of this `sequence` sees the keys from `first` to before `end`. One lies on its `diagonal`."""

    first: Tensor
    end: Tensor
    diagonal: Tensor
    sequence: Tensor


class Sequences(Mask):
    """A query sees its own sequence's keys, from `left` before its diagonal to `right` after. None is open.

    Keys that `key_lengths` or `key_starts` leave unused may hold anything, even NaN.

    Two things that a drop-in asks of a call travel with its mask, and change nothing that it keeps. `slopes`,
    float32 (heads,) or (sequences, heads), are read by an `Alibi`. `deterministic` is for the backward.
    A mask that `borrows` holds the caller's own tensors, and serves one call.
    """

    batch = heads = 1
    q_len = k_len = None
    ends: tuple[int, int] | None = None  # As in `Packed`.

    def __init__(
        self,
        vectors: Vectors,
        left: int | None = None,
        right: int | None = None,
        bottom_right: bool = False,
        slopes: Tensor | None = None,
        deterministic: bool = False,
        borrows: bool = False,
    ) -> None:
        if borrows:  # A drop-in makes one on every call, and has no microsecond to spare.
            self.is_fixed, self.cache = False, {}
        else:
            super().__init__()
        self.vectors, self.left, self.right, self.bottom_right = vectors, left, right, bottom_right
        self.slopes, self.deterministic, self.borrows = slopes, deterministic, borrows
        if vectors.cu_seqlens is None:
            for vector in (*vectors, slopes if slopes is not None and slopes.dim() == 2 else None):
                if vector is not None:
                    self.batch = vector.shape[0]

    @property
    def form(self) -> tuple[Any, ...]:
        """All but the contents of its tensors."""
        shapes = [x if x is None else x.shape for x in (*self.vectors, self.slopes)]
        return self.left, self.right, self.bottom_right, self.deterministic, *shapes

    @property
    def has_unused_keys(self) -> bool:
        return self.vectors.key_lengths is not None or self.vectors.key_starts is not None

    def check_lengths(self, q_len: int, k_len: int) -> None:
        check_ends(self.ends, q_len, k_len)

    def tensors(self) -> list[Tensor]:
        return [x for x in self.vectors if x is not None]

    def inputs_on(self, device: torch.device) -> list[Tensor | None]:
        """The slopes and the vectors."""
        return [
            x if x is None or x.device == device else moved(x, device) for x in (self.slopes, *self.vectors)
        ]

    def copied(self) -> "Sequences":
        """With tensors of its own. Offsets that were one tensor stay one."""
        offsets, key_offsets, *others = self.vectors
        own = None if offsets is None else offsets.clone()
        own_keys = own if key_offsets is None or key_offsets is offsets else key_offsets.clone()
        lengths, key_lengths, key_starts, slopes = [
            x if x is None else x.clone() for x in (*others, self.slopes)
        ]
        vectors = Vectors(own, own_keys, lengths, key_lengths, key_starts)
        return Sequences(vectors, self.left, self.right, self.bottom_right, slopes, self.deterministic)

    def span(self, b: Tensor, q_idx: Tensor, q_len: int, k_len: int) -> Span:
        """`kernels/tiles/sequences.py` does the same."""
        index, start, end = self._place(self.vectors.cu_seqlens, b, q_idx, q_len)
        if self.vectors.lengths is not None:
            end = torch.minimum(end, start + _read(self.vectors.lengths, index))
        key_start, key_end = self._keys_of(index, k_len)
        diagonal = q_idx + (key_end - end if self.bottom_right else key_start - start)
        first = key_start if self.left is None else torch.maximum(key_start, diagonal - self.left)
        last = key_end if self.right is None else torch.minimum(key_end, diagonal + self.right + 1)
        return Span(first, torch.where((q_idx >= start) & (q_idx < end), last, first), diagonal, index)

    def cleared(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Copies, with zeros for the unused tokens."""
        used = self._key_ids(key.shape[2], key.device)[:, None, :, None] >= 0
        return torch.where(used, key, 0), torch.where(used, value, 0)

    def ids(self, q_len: int, k_len: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """With no window, this mask is `documents` of these."""
        b, q_idx = torch.arange(self.batch, device=device)[:, None], torch.arange(q_len, device=device)[None]
        first, end, _, index = self.span(b, q_idx, q_len, k_len)
        return torch.where(first < end, index, -2), self._key_ids(k_len, device)

    def _key_ids(self, k_len: int, device: torch.device) -> Tensor:
        """(batch or 1, k_len): each key's sequence, or -1 if it is unused."""
        b, k_idx = torch.arange(self.batch, device=device)[:, None], torch.arange(k_len, device=device)[None]
        index, _, _ = self._place(self.vectors.key_cu_seqlens, b, k_idx, k_len)
        start, end = self._keys_of(index, k_len)
        return torch.where((k_idx >= start) & (k_idx < end), index, -1)

    def _place(self, offsets: Tensor | None, b: Tensor, tokens: Tensor, length: int) -> tuple[Tensor, ...]:
        """Each token's sequence, which is the first to end after it or else the last, and its bounds."""
        if offsets is None:
            index = b if self.batch != 1 else torch.zeros_like(tokens)
            return index, torch.zeros_like(index), torch.full_like(index, length)
        # Callers pad their offsets to a fixed count, some with zeros.
        ends = moved(offsets, tokens.device)[1:].long().cummax(0).values
        index = torch.searchsorted(ends, tokens.contiguous(), right=True).clamp(max=ends.shape[0] - 1)
        return index, _read(offsets, index), _read(offsets, index + 1)

    def _keys_of(self, index: Tensor, k_len: int) -> tuple[Tensor, Tensor]:
        _, offsets, _, lengths, starts = self.vectors
        origin = torch.zeros_like(index) if offsets is None else _read(offsets, index).clamp(0, k_len)
        end = torch.full_like(index, k_len) if offsets is None else _read(offsets, index + 1).clamp(max=k_len)
        if lengths is not None:
            end = torch.minimum(end, origin + _read(lengths, index))
        end = torch.maximum(end, origin)
        return origin if starts is None else torch.minimum(
            origin + _read(starts, index).clamp(min=0), end
        ), end

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        first, end, _, _ = self.span(b, q_idx, q_len, k_len)
        return (k_idx >= first) & (k_idx < end)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        b = torch.arange(self.batch, device=q_idx.device)[:, None, None]
        first, end, _, _ = self.span(b, q_idx, q_len, k_len)
        return first, end - 1, k_idx

    def __repr__(self) -> str:
        offsets = self.vectors.cu_seqlens
        count = f"{self.batch} rows" if offsets is None else f"{offsets.shape[0] - 1} packed"
        align = ", align='bottom_right'" if self.bottom_right else ""
        return f"sequences({count}, window={(self.left, self.right)}{align})"


class Alibi:
    """The `score_mod` of a mask with slopes: each score falls by slope times its distance from the diagonal.

    Our kernels compute it themselves when that same mask is the call's structure.
    """

    def __init__(self, sequences: Sequences, q_len: int, k_len: int) -> None:
        self.sequences, self.q_len, self.k_len = sequences, q_len, k_len

    def bias(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, dtype: torch.dtype) -> Tensor:
        _, _, diagonal, index = self.sequences.span(b, q_idx, self.q_len, self.k_len)
        slopes = self.sequences.slopes
        assert slopes is not None
        flat = h if slopes.dim() == 1 else index * slopes.shape[1] + h
        return -_taken(slopes.flatten(), flat).to(dtype) * (k_idx - diagonal).abs()

    def __call__(self, score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor) -> Tensor:
        return score + self.bias(b, h, q_idx, k_idx, score.dtype)


def _taken(vector: Tensor, index: Tensor) -> Tensor:
    """`vector[index]`, which under vmap would take a lone index for a number."""
    return moved(vector, index.device).index_select(0, index.reshape(-1)).view(index.shape)


def _read(vector: Tensor, index: Tensor) -> Tensor:
    return _taken(vector, index).long()
