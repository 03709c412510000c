"""The rules of `auto`: for each family of devices, rows of which the first that fits a call applies.

They are about speed. torch's faults are apart, and pass a provider over whichever row names it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from attention_dispatch.auto.faults import only_math_is_on
from attention_dispatch.backends import native
from attention_dispatch.backends.lowering.faults import CUDNN_GENERATIONS, CUDNN_WIDEST, is_masked, trains
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.compat.tracing import is_dynamic, is_exporting, is_jit_tracing
from attention_dispatch.request import Request, is_transformed

FEATURES = native.FEATURES | {"softcap", "sinks", "score_mod", "lse"}
DTYPES = native.DTYPES
PLANNED = True

# Past this many scores a head, a structured mask is not made dense.
DENSE_MASK_SCORES = 2**26
# From these sizes on, our unmasked kernels beat cuDNN on an H100. Work is query elements times keys.
LONG_ROWS, LONG_WORK = 2048, 2**34


class Row(NamedTuple):
    """The first of `providers` that takes the call with no known fault runs it, or else `native_math`."""

    call: str
    fits: Callable[[Request], bool]
    providers: tuple[str, ...]
    reason: str


def _needs_large_mask(request: Request) -> bool:
    structured = request.structure is not None or not request.band.is_plain
    made_dense = structured or (is_masked(request) and request.band.is_causal)
    return made_dense and request.q_len * request.k_len > DENSE_MASK_SCORES


def _is_beyond_cudnn(request: Request) -> bool:
    return request.dtype not in HALF or request.head_dim > CUDNN_WIDEST


def _is_slow_on_ours(request: Request) -> bool:
    widths = request.head_dim, request.value_dim
    return max(widths) > 128 and (request.needs_grad or min(widths) < 256)


def _is_dynamic(request: Request) -> bool:
    """Rows that compare lengths come after one that asks this, or they would tie a graph to a range."""
    return torch.compiler.is_compiling() and (is_dynamic(request.q_len) or is_dynamic(request.k_len))


def _is_long(request: Request) -> bool:
    return (
        min(request.q_len, request.k_len) >= LONG_ROWS and request.query.numel() * request.k_len >= LONG_WORK
    )


_TORCH = "native", "native_flash", "native_efficient"
_SDPA_FIRST = "native", "triton", "native_flash", "native_efficient"
_OURS_FIRST = "triton", "flash_3", "flash_4", "native_flash", "native_efficient"
_FLASH_FIRST = "native_flash", "triton", "native_efficient"
_NEW_SHAPES = "cuDNN takes 50 ms to plan each new shape"

TRACED = Row("is under torch.jit.trace", lambda r: is_jit_tracing(), ("native",), "the trace then holds SDPA")
ELSEWHERE = Row("is any other", lambda r: True, ("native", "native_flash"), "SDPA has the least host time")

# These come before a tuning file.
FIRST = (
    TRACED,
    Row("is under sdpa_kernel(MATH)", lambda r: only_math_is_on(), ("native",), "that asks for torch's math"),
    Row(
        "is under torch.func or forward-mode differentiation",
        is_transformed,
        _TORCH,
        "ours can't be transformed",
    ),
)
_NO_SCALE = Row(
    "has a scale of zero or less", lambda r: r.scale <= 0, (), "fused kernels need a positive one"
)
NOT_NVIDIA = (
    _NO_SCALE,
    Row("would need a dense mask of over 2²⁶ scores a head", _needs_large_mask, (), "memory stays linear"),
    ELSEWHERE,
)
EVERY_GPU = (
    _NO_SCALE,
    Row(
        "has a score_mod",
        lambda r: r.score_mod is not None and not is_exporting(),
        ("flex",),
        "no other kernel takes one",
    ),
    Row(
        "would need a dense mask of over 2²⁶ scores a head",
        _needs_large_mask,
        ("triton",),
        "memory stays linear",
    ),
    Row(
        "is being exported", lambda r: is_exporting(), ("native", "triton"), "the program then loads anywhere"
    ),
    Row(
        "has a mask other than is_causal",
        is_masked,
        ("triton", "native_efficient"),
        "hidden tiles are skipped, and cuDNN gets some masks wrong",
    ),
)
_BEYOND_CUDNN = Row(
    "is not in 16 bits, or has heads over 256", _is_beyond_cudnn, _SDPA_FIRST, "SDPA won't pick cuDNN"
)
HOPPER = (
    _BEYOND_CUDNN,
    Row("is compiled with dynamic lengths", _is_dynamic, _OURS_FIRST, _NEW_SHAPES),
    Row(
        "is long, with heads over 128, and is not a forward at 256",
        lambda r: _is_slow_on_ours(r) and _is_long(r),
        ("native", "native_cudnn", *_OURS_FIRST),
        "we have no kernel as fast as cuDNN's",
    ),
    Row(
        "is compiled and not long, with no gradients or dropout",
        lambda r: torch.compiler.is_compiling() and not trains(r) and not _is_long(r),
        _SDPA_FIRST,
        "cuDNN is as fast, and plans the one shape once",
    ),
    Row("has one query", lambda r: r.q_len == 1, _FLASH_FIRST, _NEW_SHAPES),
    Row("is any other", lambda r: True, _OURS_FIRST, f"they are as fast or faster, and {_NEW_SHAPES}"),
)
BLACKWELL = (
    _BEYOND_CUDNN,
    Row("is compiled with dynamic lengths", _is_dynamic, ("flash_4", *_FLASH_FIRST), _NEW_SHAPES),
    Row(
        "is long, or compiled",
        lambda r: torch.compiler.is_compiling() or _is_long(r),
        ("flash_4", "native", "native_cudnn", *_FLASH_FIRST),
        "only FlashAttention 4 and cuDNN use its tensor cores in full",
    ),
    Row("is any other", lambda r: True, ("flash_4", *_FLASH_FIRST), _NEW_SHAPES),
)
OTHER_GPUS = (ELSEWHERE._replace(providers=_SDPA_FIRST),)


def rows_for(generation: int) -> tuple[Row, ...]:
    """By the first number of an NVIDIA GPU's compute capability, which is 0 for any other device."""
    if generation == 0:
        return NOT_NVIDIA
    if generation not in CUDNN_GENERATIONS:
        return EVERY_GPU + OTHER_GPUS
    return EVERY_GPU + (HOPPER if generation == 9 else BLACKWELL)


def first_fitting(rows: tuple[Row, ...], request: Request) -> Row | None:
    for row in rows:
        if row.fits(request):
            return row
    return None
