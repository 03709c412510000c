"""Structured masks for `attn_mask`. They combine with `&` and `|`.

Their tensors may be on any device, also while a CUDA graph is captured. Each replay then copies those on the
CPU again, as they were at capture. A mask that a graph has captured is kept until the process ends.

Values are checked: integer flags other than 0 and 1, offsets that don't rise from 0, and negative lengths are
errors. On the CPU they raise `InvalidArguments`. On a GPU or in a compiled graph they fail an assertion with
the same words, so nothing waits.

An offset or a length may reach 2**31 - 1. A mask may join 1,024 terms, in 32 levels of `&` within `|`.
"""

from attention_dispatch.masks.base import Mask
from attention_dispatch.masks.constructors import (
    block_sparse,
    causal,
    documents,
    key_padding,
    packed,
    prefix_lm,
    sequences,
    sliding_window,
)

__all__ = [
    "Mask",
    "block_sparse",
    "causal",
    "documents",
    "key_padding",
    "packed",
    "prefix_lm",
    "sequences",
    "sliding_window",
]
