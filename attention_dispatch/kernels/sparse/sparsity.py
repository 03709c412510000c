"""What the sparse kernels and their PyTorch twin share."""

from typing import NamedTuple

from attention_dispatch.kernels.problem import TILE_KEYS
from attention_dispatch.masks.band import Band

BLOCK = TILE_KEYS  # Of queries too: the rows that share one list of tiles on Hopper.
# So that a share which comes to a whole number of blocks is not rounded under it.
COUNT_SLACK = 1e-3


class Sparsity(NamedTuple):
    """Which blocks to keep. One of `top_p` and `density` is None. The dense spans count tokens."""

    top_p: float | None
    density: float | None
    dense_prefix: int = 0
    dense_suffix: int = 0

    def sparse_blocks(self, length: int) -> tuple[int, int]:
        """The first block with no dense token, and the one after the last."""
        end = (length - self.dense_suffix) // BLOCK if self.dense_suffix else count_blocks(length)
        return min(count_blocks(self.dense_prefix), count_blocks(length)), max(end, 0)


def has_stand_ins(band: Band) -> bool:
    """Whether a skipped block counts as its means, or is dropped. They gained a causal model nothing."""
    return band.is_open


def count_blocks(length: int) -> int:
    return -(-length // BLOCK)
