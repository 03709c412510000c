"""The kinds of structured mask. Adapters read their fields; `constructors` checks and copies the inputs."""

import torch
from torch import Tensor

from attention_dispatch.errors import InvalidArguments
from attention_dispatch.masks.band import Band
from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.tensors import Test, common_size, look_up, moved, table_test

_FAR = 1 << 60


class Window(Mask):
    """From `left` keys before the diagonal to `right` keys after it. None leaves that side open."""

    def __init__(self, left: int | None, right: int | None, bottom_right: bool = False) -> None:
        super().__init__()
        self.left = left
        self.right = right
        self.bottom_right = bottom_right

    def band(self, q_len: int, k_len: int) -> Band:
        shift = k_len - q_len if self.bottom_right else 0
        lower = None if self.left is None else shift - self.left
        return Band(lower, None if self.right is None else shift + self.right)

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return self.band(q_len, k_len).keeps(q_idx, k_idx)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        lower, upper = self.band(q_len, k_len)
        return q_idx + (-_FAR if lower is None else lower), q_idx + (_FAR if upper is None else upper), k_idx

    def __repr__(self) -> str:
        align = ["align='bottom_right'"] if self.bottom_right else []
        if self.left is None and self.right == 0:
            return f"causal({''.join(align)})"
        return f"sliding_window({', '.join([str(self.left), str(self.right), *align])})"


class KeyPadding(Mask):
    """`keep` is bool (batch, k_len)."""

    tensor_fields = ("keep",)

    def __init__(self, keep: Tensor) -> None:
        super().__init__(keep.shape[0], k_len=keep.shape[1])
        self.keep = keep

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return look_up(self.keep, b, k_idx)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        one = torch.ones_like(q_idx)
        return one, one, moved(self.keep, q_idx.device)[:, k_idx]

    def __repr__(self) -> str:
        return f"key_padding({tuple(self.keep.shape)})"


class Documents(Mask):
    """`ids` is int64 (batch or 1, q_len), and `key_ids` (batch or 1, k_len). Often they are one tensor."""

    tensor_fields = ("ids", "key_ids")

    def __init__(self, ids: Tensor, key_ids: Tensor) -> None:
        batch = common_size("batch sizes", [ids.shape[0], key_ids.shape[0]])
        super().__init__(batch, q_len=ids.shape[1], k_len=key_ids.shape[1])
        self.ids = ids
        self.key_ids = key_ids

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return look_up(self.ids, b, q_idx) == look_up(self.key_ids, b, k_idx)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        ids = moved(self.ids, q_idx.device)[:, None, q_idx]
        return ids, ids, moved(self.key_ids, q_idx.device)[:, k_idx]

    def __repr__(self) -> str:
        return f"documents({tuple(self.ids.shape)})"


class Packed(Mask):
    """Both offsets are int32 (runs + 1,), often one tensor, and hold for every row of the batch.

    A token past the last offset lies in no run. `ends` holds both last offsets if they came from the host.
    """

    tensor_fields = ("cu_seqlens", "key_cu_seqlens")

    def __init__(
        self, cu_seqlens: Tensor, key_cu_seqlens: Tensor, ends: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        self.cu_seqlens = cu_seqlens
        self.key_cu_seqlens = key_cu_seqlens
        self.ends = ends

    def check_lengths(self, q_len: int, k_len: int) -> None:
        check_ends(self.ends, q_len, k_len)

    def key_range(self, q_idx: Tensor) -> tuple[Tensor, Tensor]:
        """The first key of each query's run, and the one after its last."""
        offsets, key_offsets = moved(self.cu_seqlens, q_idx.device), moved(self.key_cu_seqlens, q_idx.device)
        after = torch.bucketize(q_idx.contiguous(), offsets.long(), right=True)
        return key_offsets[(after - 1).clamp(min=0)], key_offsets[after.clamp(max=key_offsets.shape[0] - 1)]

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        start, end = self.key_range(q_idx)
        return (k_idx >= start) & (k_idx < end)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        start, end = self.key_range(q_idx)
        return start, end - 1, k_idx

    def __repr__(self) -> str:
        return f"packed({self.cu_seqlens.shape[0] - 1} runs)"


def check_ends(ends: tuple[int, int] | None, q_len: int, k_len: int) -> None:
    # A compiled call would be specialised on the offsets.
    if torch.compiler.is_compiling() or ends is None:
        return
    if ends[0] > q_len or ends[1] > k_len:
        raise InvalidArguments(
            f"packed's offsets end at {ends[0]} queries and {ends[1]} keys, but the call has "
            f"{q_len} and {k_len}; pack the tokens along the length of one batch row"
        )


class PrefixLM(Mask):
    """`lengths` is int64 (batch or 1,)."""

    tensor_fields = ("lengths",)

    def __init__(self, lengths: Tensor) -> None:
        super().__init__(lengths.shape[0])
        self.lengths = lengths

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return (k_idx < look_up(self.lengths, b)) | (k_idx <= q_idx)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        last_of_prefix = moved(self.lengths, q_idx.device)[:, None, None] - 1
        return torch.zeros_like(q_idx), torch.maximum(q_idx, last_of_prefix), k_idx

    def __repr__(self) -> str:
        return f"prefix_lm({tuple(self.lengths.shape)})"


class BlockSparse(Mask):
    """`blocks` is bool (batch or 1, heads or 1, row blocks or 1, key blocks or 1)."""

    tensor_fields = ("blocks",)

    def __init__(self, blocks: Tensor, block_rows: int, block_keys: int) -> None:
        super().__init__(blocks.shape[0], blocks.shape[1])
        self.blocks = blocks
        self.block_rows = block_rows
        self.block_keys = block_keys

    def check_lengths(self, q_len: int, k_len: int) -> None:
        for name, count, size, length in (
            ("queries", self.blocks.shape[2], self.block_rows, q_len),
            ("keys", self.blocks.shape[3], self.block_keys, k_len),
        ):
            if count != 1 and count * size < length:
                raise InvalidArguments(
                    f"block_sparse has {count} blocks of {size} {name}, but the call has {length}; "
                    f"pass {-(-length // size)} blocks"
                )

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        return look_up(self.blocks, b, h, q_idx // self.block_rows, k_idx // self.block_keys)

    def as_test(self, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Test:
        return table_test(self.blocks, q_idx // self.block_rows, k_idx // self.block_keys)

    def __repr__(self) -> str:
        return f"block_sparse({tuple(self.blocks.shape)}, {(self.block_rows, self.block_keys)})"


class AtPositions(Mask):
    """`mask` as a shard sees it: row `i` is query `q_positions[i]` of `whole_q_len`, and keys likewise.

    Positions are int64 vectors that nobody changes afterwards. One outside its whole length is padding,
    which sees nothing and is not seen. `mask` holds no bias.
    """

    def __init__(
        self, mask: Mask, q_positions: Tensor, k_positions: Tensor, whole_q_len: int, whole_k_len: int
    ) -> None:
        mask.check_lengths(whole_q_len, whole_k_len)
        super().__init__(mask.batch, mask.heads, q_positions.shape[0], k_positions.shape[0])
        self.is_fixed = self.is_fixed and mask.is_fixed
        self.mask = mask
        self.q_positions = q_positions
        self.k_positions = k_positions
        self.whole_q_len = whole_q_len
        self.whole_k_len = whole_k_len

    def tensors(self) -> list[Tensor]:
        return [self.q_positions, self.k_positions, *self.mask.tensors()]

    def keeps(self, b: Tensor, h: Tensor, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Tensor:
        q_at, k_at = look_up(self.q_positions, q_idx), look_up(self.k_positions, k_idx)
        q_inside, k_inside = q_at.clamp(0, self.whole_q_len - 1), k_at.clamp(0, self.whole_k_len - 1)
        keep = self.mask.keeps(b, h, q_inside, k_inside, self.whole_q_len, self.whole_k_len)
        return keep & (q_at == q_inside) & (k_at == k_inside)

    def __repr__(self) -> str:
        return f"{self.mask!r}[{self.q_len} queries, {self.k_len} keys]"
