"""The names for what a call may need and a kernel may have, with the words for declining each."""

from collections.abc import Iterable, Sequence

import torch

WORDS = {
    # Those of `Request.features`.
    "causal": "causal attention",
    "band": "a window, or a causal mask that is not top-left",
    "structure": "a structured mask",
    "keep": "a mask of this form",
    "bias": "a float mask",
    "bias_grad": "a gradient for the mask",
    "dropout": "dropout",
    "softcap": "softcap",
    "sinks": "sinks",
    "score_mod": "score_mod",
    "lse": "return_lse",
    "gqa": "shared key heads",
    "grad": "gradients",
    "deterministic": "a drop-in's deterministic=True",
    # Finer ones, which a call needs once its mask is lowered for a library.
    "open": "attention that is not causal",
    "offset": "a causal mask or window over unequal numbers of queries and keys",
    "window": "a sliding window",
    "two_sided": "a window that reaches past the diagonal",
    "varlen": "sequences laid end to end",
    "lse_grad": "a gradient through the log-sum-exp",
}


def in_words(features: Iterable[str]) -> str:
    return ", ".join([WORDS.get(name, name) for name in sorted(features)])


def wrong_dtype(dtype: torch.dtype, dtypes: Sequence[torch.dtype]) -> str | None:
    if dtype in dtypes:
        return None
    return f"query is {dtype}; cast to {' or '.join([str(one).removeprefix('torch.') for one in dtypes])}"
