"""The lengths of packed sequences, as a block-diagonal bias holds them in `q_seqinfo` and `k_seqinfo`."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.tensors import MAX_LENGTH, moved

Device = torch.device | str | None


@dataclass(eq=False)
class SeqLenInfo:
    """`seqstart` is `seqstart_py` on the device. With `padding`, each starts that far after the last."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]
    seqlen_py: list[int]
    seqlen: Tensor | None = None
    padding: int | None = None

    @classmethod
    def from_seqlens(
        cls, seqlens: Iterable[int], *, device: Device = None, padding: int | None = None
    ) -> "SeqLenInfo":
        try:
            lengths = [length if type(length) is int else operator.index(length) for length in seqlens]
        except TypeError:
            raise InvalidArguments(f"the lengths are {seqlens!r}; pass a list of integers") from None
        if not lengths or min(lengths) < 0:
            raise InvalidArguments(f"the lengths are {lengths}; pass at least one, and none below 0")
        if padding is not None and max(lengths) > padding:
            raise InvalidArguments(f"kv_seqlen holds {max(lengths)}; pass at most kv_padding, {padding}")
        starts = [0]
        for length in lengths:
            starts.append(starts[-1] + (length if padding is None else padding))
        if starts[-1] > MAX_LENGTH:
            raise InvalidArguments(f"the lengths add up to {starts[-1]}; pack at most {MAX_LENGTH} tokens")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        used = None if padding is None else _uploaded(lengths, device)
        return cls(_uploaded(starts, device), max(lengths), min(lengths), starts, lengths, used, padding)

    def to(self, device: Device) -> "SeqLenInfo":
        """From the tensors, which may have been edited since the lists were made."""
        target = self.seqstart.device if device is None else torch.device(device)
        used = None if self.seqlen is None else moved(self.seqlen, target)
        return replace(self, seqstart=moved(self.seqstart, target), seqlen=used)

    def intervals(self) -> Iterator[tuple[int, int]]:
        for start, length in zip(self.seqstart_py[:-1], self.seqlen_py, strict=True):
            yield start, start + length

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """(1, tokens, ...) as a (batch, length, ...) tensor for each batch, or else for each sequence."""
        starts = self.seqstart_py
        if x.ndim < 2 or x.shape[0] != 1 or x.shape[1] != starts[-1]:
            raise InvalidArguments(f"can't split {tuple(x.shape)}; pass the shape (1, {starts[-1]}, ...)")
        counts, first, sizes = [1] * len(self.seqlen_py) if batch_sizes is None else batch_sizes, 0, []
        for count in counts:
            sizes.append(starts[first + count] - starts[first])
            first += count
        parts = zip(counts, x.split(sizes, 1), strict=True)
        return [part.reshape(count, part.shape[1] // max(count, 1), *x.shape[2:]) for count, part in parts]


def _uploaded(numbers: list[int], device: Device) -> Tensor:
    if torch.compiler.is_compiling() or torch.device(device).type != "cuda":  # type: ignore[arg-type]
        return torch.tensor(numbers, dtype=torch.int32, device=device)
    # A copy from ordinary memory would wait for the GPU.
    return torch.tensor(numbers, dtype=torch.int32, device="cpu").pin_memory().to(device, non_blocking=True)
