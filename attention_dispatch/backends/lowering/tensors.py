"""Dtypes, head sizes and memory layouts that libraries accept."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.compat.tracing import is_exporting, starts_aligned

HALF = (torch.float16, torch.bfloat16)
MAX_GRID = 65535  # CUDA's limit on a grid's second and third sizes, where kernels put batch and heads.
ALIGNMENT = 16  # Bytes: kernels load rows with vector instructions or TMA.


def past_32_bits(tensors: Sequence[Tensor]) -> str | None:
    """For kernels whose offsets are int32: they read other memory past that, or fault."""
    if is_exporting():  # An exported graph may not branch on its sizes.
        return None
    for x in tensors:
        if sum([(size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True)]) >= 2**31:
            return "an input is too large for its 32-bit offsets; use provider 'triton'"
    return None


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def aligned(x: Tensor) -> Tensor:
    """`x` itself if kernels can read it in place, or else a copy."""
    step = ALIGNMENT // x.element_size()
    *outer, last = x.stride()
    readable = last == 1 and all(stride != 0 and stride % step == 0 for stride in outer)
    if readable and starts_aligned(x, step):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def to_library(x: Tensor, size: int) -> Tensor:
    """From (batch, heads, length, dim) to (batch, length, heads, size). Zeros change no score."""
    x_blhd = x.transpose(1, 2)
    return aligned(x_blhd if x.shape[3] == size else F.pad(x_blhd, (0, size - x.shape[3])))


def align_gradient(out: Tensor) -> None:
    """Backward kernels read the incoming gradient as it is, and it may be any view."""
    if out.requires_grad and not torch.compiler.is_compiling():
        out.register_hook(lambda grad: None if grad is None else aligned(grad))


def nothing_seen(call: LibraryCall) -> Answer:
    """The answer when no query sees a key. Inputs still get gradients, of zero."""
    zero = call.query[:0].sum() + call.key[:0].sum() + call.value[:0].sum()
    batch, q_len, heads, _ = call.query.shape
    out = call.query.new_zeros(batch, q_len, heads, call.value.shape[3]) + zero
    lse = torch.full((batch, heads, q_len), -math.inf, device=out.device) + zero
    return out, lse if call.want_lse else None


def with_positive_scale(query: Tensor, scale: float) -> tuple[Tensor, float]:
    """The same scores, for kernels that hide keys or take the top score before they scale."""
    if scale <= 0:
        return (-query, -scale) if scale < 0 else (query * 0, 1.0)
    return query, scale
