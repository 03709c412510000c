"""The sizes at which a call has kernels of its own, and at which its masks are read with no analysis."""

from torch import Tensor

# Up to two tiles of keys, analysing a mask takes longer than the tiles that it could skip.
SHORT = 256
# So few rows leave most of a GPU idle, unless the keys are split.
FEW_QUERIES = 64
# From this many heads in all, tiles under 64 a side repay their compiles.
MANY_HEADS = 1024


def is_short(q_len: int, k_len: int) -> bool:
    return q_len <= SHORT and k_len <= SHORT


def is_decoding(q_len: int, k_len: int) -> bool:
    """One query counts at any length, so that a growing cache stays on one kernel."""
    return q_len == 1 or (q_len <= FEW_QUERIES and k_len > SHORT)


def reads_masks_directly(
    query: Tensor, k_len: int, keep: Tensor | None, bias: Tensor | None, trains: bool
) -> bool:
    """A long backward gains too much from tiles, and Hopper's needs them for a bool mask."""
    batch, heads, q_len, _ = query.shape
    if keep is not None and (keep.shape[3] == 1 or keep.stride(3) != 1):
        return False
    if is_short(q_len, k_len) or (not trains and (k_len <= SHORT or q_len <= FEW_QUERIES)):
        return True
    # Analysing a bias as large as the scores would read it twice. One that heads share is mostly a mask.
    return (
        keep is None
        and bias is not None
        and heads > 1
        and compact(bias).shape == (batch, heads, q_len, k_len)
    )


def compact(mask: Tensor) -> Tensor:
    """Without the batches, heads and rows that `expand` repeated."""
    for dim in range(3):
        if mask.stride(dim) == 0:
            mask = mask.narrow(dim, 0, 1)
    return mask
