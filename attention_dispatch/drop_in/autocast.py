"""The libraries compute in their inputs' dtype, while SDPA, and so the dispatcher, obeys autocast."""

from torch import Tensor

from attention_dispatch.dispatch.normalise import autocast_dtype


def would_cast(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether autocast would change inputs that agree on a dtype. Mixed ones have only its to go by."""
    dtype = q.dtype
    return autocast_dtype(q) not in (None, dtype) and k.dtype == dtype and v.dtype == dtype
