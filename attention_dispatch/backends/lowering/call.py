"""One call to a library, in the layout and the conventions that most of them share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Window(NamedTuple):
    """The keys around the bottom-right diagonal, both ends included. `left` is None only if `right` is 0."""

    left: int | None
    right: int


class Sequences(NamedTuple):
    """Sequences laid end to end. None is empty. The offsets are int32, on the device."""

    q_lengths: list[int]
    k_lengths: list[int]
    q_offsets: Tensor
    k_offsets: Tensor


class LibraryCall(NamedTuple):
    """Tensors are (batch, length, heads, dim), or (tokens, heads, dim) with `sequences`.

    Their last stride is 1 and their rows are aligned to 16 bytes. `scale` is positive, and every query sees
    a key. `bias` is (batch or 1, heads or 1, q_len, k_len) in the query's dtype, with aligned rows, and never
    comes with `window` or `sequences`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: Window | None = None
    sequences: Sequences | None = None
    bias: Tensor | None = None
    dropout_p: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None
    want_lse: bool = False

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def causal(self) -> bool:
        return self.window is not None and self.window.right == 0


# The output in the query's layout, and a natural-log LSE: (batch, heads, q_len) or (heads, tokens).
Answer = tuple[Tensor, Tensor | None]
Attend = Callable[[LibraryCall], Answer]
