"""A stand-in for GPU memory, which notes what a kernel reads and writes."""

from typing import NamedTuple

import torch


class Access(NamedTuple):
    name: str
    is_write: bool
    start: int
    stop: int


class Memory:
    """A tensor of shape (..., length, dim), reached only in blocks of rows."""

    def __init__(self, tensor: torch.Tensor, name: str = "", log: list[Access] | None = None) -> None:
        self._tensor, self._name, self._log = tensor, name, log

    def __len__(self) -> int:
        return self._tensor.shape[-2]

    def load(self, start: int, count: int) -> torch.Tensor:
        """A copy of `count` rows from `start`, or of fewer at the end."""
        if not 0 <= start < len(self):
            raise IndexError(f"row {start} is outside {self._name or 'a tensor'} of {len(self)} rows")
        rows = self._tensor[..., start : start + count, :].clone()
        self._note(False, start, rows)
        return rows

    def store(self, start: int, rows: torch.Tensor) -> None:
        if rows.dim() != self._tensor.dim():
            shape = tuple(self._tensor.shape)
            raise ValueError(f"can't store {tuple(rows.shape)} in {shape}; reduce with keepdim=True")
        self._tensor[..., start : start + rows.shape[-2], :] = rows
        self._note(True, start, rows)

    def _note(self, is_write: bool, start: int, rows: torch.Tensor) -> None:
        if self._log is not None:
            self._log.append(Access(self._name, is_write, start, start + rows.shape[-2]))
