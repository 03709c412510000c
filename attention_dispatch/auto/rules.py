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
from attention_dispatch.kernels.regimes import FEW_QUERIES, MANY_HEADS, SHORT
from attention_dispatch.request import Request, is_transformed

FEATURES = native.FEATURES | {"softcap", "sinks", "score_mod", "lse"}
PLANNED = True

# Past this many scores a head, a structured mask is not made dense.
DENSE_MASK_SCORES = 2**26
# From these sizes on, our unmasked kernels beat cuDNN on an H100. Work is query elements times keys.
LONG_ROWS, LONG_WORK = 2048, 2**34
HOST_BOUND_WORK = 2**29  # Under this the host sets the pace, and SDPA takes longer there.
# From this length our kernels are about level with cuDNN on the GPU, so the host's time decides for longer.
LEVEL_ROWS, LEVEL_HOST_BOUND_WORK = 1024, 3 * 10**9
TINY = 32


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


def _widest(request: Request) -> int:
    return max(request.head_dim, request.value_dim)


def _is_wide(request: Request) -> bool:
    if request.dtype not in HALF or not CUDNN_WIDEST < _widest(request) <= 512:
        return False
    return trains(request) or _is_dynamic(request) or request.q_len <= FEW_QUERIES or request.k_len > 128


def _is_many_tiny(request: Request) -> bool:
    """As a video's frames at each pixel. torch's kernels pad each to a tile of 64 or 128."""
    if request.dtype not in HALF or _widest(request) > 128 or _is_dynamic(request):
        return False
    if torch.compiler.is_compiling() and is_dynamic(request.batch):
        return False
    return max(request.q_len, request.k_len) <= TINY and request.batch * request.heads >= MANY_HEADS


def _is_faster_on_cudnn(request: Request) -> bool:
    """A plan must be repaid. A batch that needs no padding suggests a fixed length."""
    widest, k_len = _widest(request), request.k_len
    repeats = torch.compiler.is_compiling() or request.batch > 1
    if request.q_len <= FEW_QUERIES or not (repeats or _is_long(request)):
        return False
    if widest > 128:
        if trains(request):
            return k_len > SHORT and request.value_dim <= 128
        return k_len < 1024 or (request.head_dim, request.value_dim) not in ((192, 128), (256, 256))
    work = request.query.numel() * k_len
    if trains(request) or not request.band.is_open or k_len <= 64:
        return False
    shorter = min(request.q_len, k_len)
    host_bound = LEVEL_HOST_BOUND_WORK if shorter >= LEVEL_ROWS else HOST_BOUND_WORK
    if not torch.compiler.is_compiling() and work < host_bound:  # It would tie a graph to the batch.
        return False
    if widest <= 64 and shorter >= 1280:
        return False
    return k_len < 512 if widest > 96 else work < 4 * LONG_WORK


def _is_unproven(request: Request) -> bool:
    """Masked calls on which the code for other GPUs is not clearly ahead of torch's."""
    if request.structure is not None or not request.band.is_plain or not is_masked(request):
        return False
    return request.dtype not in HALF or _widest(request) > (256 if request.needs_grad else 128)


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
    Row("has a drop-in's ALiBi", lambda r: r.has_alibi, ("triton",), "no dense bias is built"),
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
        f"has {MANY_HEADS:,} or more heads in all, of up to {TINY} tokens",
        _is_many_tiny,
        ("triton", "native"),
        "our tiles fit them",
    ),
)
_MASKED = Row(
    "has a mask other than is_causal",
    is_masked,
    ("triton", "native_efficient"),
    "hidden tiles are skipped, and cuDNN gets some masks wrong",
)
_UNPROVEN = Row(
    "has a mask tensor, and is in float32 or has heads over 128 (with gradients, over 256)",
    _is_unproven,
    ("native_efficient", "triton"),
    "our code for this GPU is not clearly ahead there",
)
_BEYOND_CUDNN = Row(
    "is not in 16 bits, or has heads over 256", _is_beyond_cudnn, _SDPA_FIRST, "SDPA won't pick cuDNN"
)
HOPPER = (
    _MASKED,
    Row(
        "has 16-bit heads over 256, up to 512, and is not a forward of many queries on up to 128 keys",
        _is_wide,
        ("triton", "native"),
        "SDPA has no fast kernel for them",
    ),
    _BEYOND_CUDNN,
    Row("is compiled with dynamic lengths", _is_dynamic, _OURS_FIRST, _NEW_SHAPES),
    Row(
        "is long, a batch or compiled, and of a kind that cuDNN runs faster",
        _is_faster_on_cudnn,
        ("native", "native_cudnn", *_OURS_FIRST),
        "we have no kernel as fast as cuDNN's",
    ),
    Row(
        "is compiled and not long, with no gradients or dropout",
        lambda r: torch.compiler.is_compiling() and not trains(r) and not _is_long(r),
        _SDPA_FIRST,
        "cuDNN is as fast, and plans the one shape once",
    ),
    Row("is any other", lambda r: True, _OURS_FIRST, f"they are as fast or faster, and {_NEW_SHAPES}"),
)
BLACKWELL = (
    _UNPROVEN,
    _MASKED,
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
OTHER_GPUS = _UNPROVEN, _MASKED, ELSEWHERE._replace(providers=_SDPA_FIRST)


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
