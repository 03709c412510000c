"""Causal masks and windows in one form: a range of diagonals."""

from typing import NamedTuple

import torch


class Band(NamedTuple):
    """Query `i` sees key `j` when `i + lower <= j <= i + upper`. `None` leaves that side open."""

    lower: int | None = None
    upper: int | None = None

    # Comparing bands with `==` would tie a graph of torch 2.11 to the present value of a dynamic side.
    @property
    def is_open(self) -> bool:
        return self.lower is None and self.upper is None

    @property
    def is_causal(self) -> bool:
        if self.lower is None and self.upper is not None and self.upper == 0:  # noqa: SIM103
            return True  # Only a branch turns a traced comparison into a real bool.
        return False

    @property
    def is_plain(self) -> bool:
        """SDPA needs no mask tensor for it."""
        return self.is_open or self.is_causal

    def keeps(self, q_index: torch.Tensor, k_index: torch.Tensor) -> torch.Tensor:
        diagonal = k_index - q_index
        keep = torch.ones_like(diagonal, dtype=torch.bool)
        if self.lower is not None:
            keep = keep & (diagonal >= self.lower)
        if self.upper is not None:
            keep = keep & (diagonal <= self.upper)
        return keep

    def bounds(self, q_len: int, k_len: int) -> tuple[int, int]:
        """Both sides as integers from `-q_len` to `k_len`, which is how kernels take them."""
        lower = -q_len if self.lower is None else min(max(self.lower, -q_len), k_len)
        upper = k_len if self.upper is None else min(max(self.upper, -q_len), k_len)
        return lower, upper


OPEN = Band()
CAUSAL = Band(upper=0)
