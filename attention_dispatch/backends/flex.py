"""torch's FlexAttention, compiled."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import count
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from attention_dispatch.backends import native
from attention_dispatch.backends.lowering import flex_blocks, flex_mods
from attention_dispatch.backends.lowering.features import in_words, wrong_dtype
from attention_dispatch.backends.lowering.lse import fold_sinks
from attention_dispatch.backends.lowering.sequences import lowered
from attention_dispatch.backends.lowering.tensors import HALF, MAX_GRID, aligned, past_32_bits
from attention_dispatch.compat.dynamo_names import CompileError, RecompileLimit
from attention_dispatch.errors import KernelFailure
from attention_dispatch.request import Request, Result
from attention_dispatch.utils.text import cause_of

FEATURES = (native.FEATURES - {"dropout"}) | {"softcap", "sinks", "score_mod", "lse"}
DTYPES = (*HALF, torch.float32)
MAX_HEAD_DIM = 256
version = native.version

# Up to here a CPU call takes under a second and 64 MiB unfused, and building its C++ kernel takes over ten.
UNFUSED_CPU_SCORES = 2**24
# A kernel for any length runs about 30% longer than one for a single shape, but each takes seconds to build.
# So a kind of call gets a kernel for each of its first few long shapes, and one for all the rest.
LONG_ROWS, MOST_SHAPES = 1024, 8
_LEAST_HEAD_DIM = 16
_FIX = "use provider 'auto'"


def decline(request: Request, options: None) -> str | None:
    if extra := request.features - FEATURES:
        return f"can't honour {in_words(extra)}; {_FIX}"
    if reason := wrong_dtype(request.dtype, DTYPES):
        return reason
    if not torch.compiler.is_compiling() and _failures and (failure := _failures.get(_kind(request))):
        return failure
    if request.query.is_cpu:
        if request.needs_grad or flex_mods.holds_parameters(request):
            return f"it has no backward on the CPU; {_FIX}"
        if (request.return_lse or request.sinks is not None) and _is_fused(request):
            return f"its CPU kernel has no log-sum-exp, which sinks need too; {_FIX}"
        return None
    if request.capability < (8, 0):
        return f"query is on {request.device}; use the CPU, or an Ampere or newer NVIDIA GPU"
    if request.head_dim > MAX_HEAD_DIM or request.value_dim > MAX_HEAD_DIM:
        return f"the head size is over {MAX_HEAD_DIM}; {_FIX}"
    if request.batch > MAX_GRID or request.heads > MAX_GRID:
        return f"the batch or the number of heads is over {MAX_GRID}; {_FIX}"
    return past_32_bits(request.qkv)


def _is_fused(request: Request) -> bool:
    if torch.compiler.is_compiling() or not request.query.is_cpu:
        return True
    return request.batch * request.heads * request.q_len * request.k_len > UNFUSED_CPU_SCORES


def run(request: Request, options: None) -> Result:
    request = lowered(request)
    fused = _is_fused(request)
    query, key, value = (_prepared(x, fused) for x in request.qkv)
    want_lse = request.return_lse or request.sinks is not None
    shift = flex_mods.row_shift(request)
    score_mod, scale = flex_mods.score_mod(request, shift), request.scale
    if request.dtype == torch.float16 and request.needs_grad:
        score_mod, scale = flex_mods.scaling(score_mod, scale, request.device), 1.0
    mods = score_mod, flex_blocks.block_mask(request, fused)
    arguments = query, key, value, *mods, scale, want_lse, _kernel_options(request)
    out, lse = _flex(*arguments) if torch.compiler.is_compiling() else _compiled(request, fused, arguments)
    if out.shape[3] != request.value_dim:
        out = out[..., : request.value_dim].contiguous()
    if want_lse and shift is not None:
        lse = lse + shift[..., 0]
    if request.sinks is not None:
        out_blhd, lse = fold_sinks(out.transpose(1, 2), lse, request.sinks)
        out = out_blhd.transpose(1, 2)
    return Result(out.to(request.dtype), lse if request.return_lse else None)


def _prepared(x: Tensor, fused: bool) -> Tensor:
    if not x.is_cpu:
        return aligned(F.pad(x, (0, _LEAST_HEAD_DIM - x.shape[3])) if x.shape[3] < _LEAST_HEAD_DIM else x)
    # The CPU kernel refuses one tensor in two roles, and `requires_grad` even where gradients are off.
    return x.detach().clone(memory_format=torch.contiguous_format) if fused else x.detach().float()


def _kernel_options(request: Request) -> dict[str, Any] | None:
    if request.query.is_cpu:
        return None
    if request.dtype == torch.float32:  # Or it would follow torch's matmul setting to TF32, as SDPA does not.
        return {"FLOAT32_PRECISION": "'ieee'"}
    # Hopper's three stages leave too little shared memory for a float32 bias, or a score_mod's tables.
    reads_more = request.score_mod is not None or (request.bias is not None and request.bias.itemsize > 2)
    return {"bwd_num_stages": 2} if reads_more and request.capability == (9, 0) else None


def _flex(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: Any, scale: float, lse: bool, options: Any
) -> Any:
    grouped = bool(q.shape[1] != k.shape[1])
    out, aux = flex_attention(
        q, k, v, score_mod, block_mask, scale, grouped, kernel_options=options, return_aux=AuxRequest(lse=lse)
    )
    return out, aux.lse


def _compiled(request: Request, fused: bool, arguments: tuple[Any, ...]) -> Any:
    slot = _slot(request)
    try:
        if slot:
            with suppress(RecompileLimit):
                return slot[0](*arguments)
        # Dynamo learns which sizes vary by the function's name.
        code = _flex.__code__.replace(co_name=f"flex_{next(_numbers)}")
        backend, dynamic = ("inductor", False if request.query.is_cpu else None) if fused else ("eager", None)
        function = FunctionType(code, globals())
        slot[:] = [torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)]
        return slot[0](*arguments)
    except CompileError as error:  # As with no C compiler, or a score_mod that it can't trace.
        reason = _failures[_kind(request)] = f"flex can't compile this call ({cause_of(error)})"
        raise KernelFailure(reason) from None


def _kind(request: Request) -> tuple[Any, ...]:
    sizes = request.heads, request.kv_heads, request.head_dim, request.value_dim
    mods = type(request.structure), getattr(request.score_mod, "__code__", None), request.softcap
    return _is_fused(request), request.device, request.dtype, request.features, request.scale, sizes, mods


_failures: dict[tuple[Any, ...], str] = {}
_numbers = count()

# Holds a compiled function once there is one.
Slot = list[Callable[..., Any]]


def _slot(request: Request) -> Slot:
    """Dynamo keeps eight graphs for a function, so each kind of call gets functions of its own."""
    shared, by_shape = _slots(*_kind(request))
    if min(request.q_len, request.k_len) < LONG_ROWS:
        return shared
    shape = request.batch, request.q_len, request.k_len
    return by_shape.setdefault(shape, []) if len(by_shape) < MOST_SHAPES else by_shape.get(shape, shared)


@lru_cache(maxsize=256)
def _slots(*kind: object) -> tuple[Slot, dict[tuple[int, int, int], Slot]]:
    return [], {}
