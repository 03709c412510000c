"""Structured masks for `attn_mask`. They combine with `&` and `|`."""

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
