"""Skips the blocks that carry little weight: lossy, for inference. On a CPU it runs in plain PyTorch."""

from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

from attention_dispatch.backends import native_math
from attention_dispatch.backends.lowering import own_kernels
from attention_dispatch.backends.lowering.features import in_words, wrong_dtype
from attention_dispatch.compat.tracing import is_jit_tracing
from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.sparse import plain
from attention_dispatch.kernels.sparse.sparsity import Sparsity
from attention_dispatch.masks.band import Band
from attention_dispatch.masks.tensors import MAX_LENGTH
from attention_dispatch.request import DEFERRED, Prepared, Request, Result
from attention_dispatch.utils.log import warn_once

FEATURES = frozenset({"causal", "band", "keep", "gqa", "lse"})
DTYPES = (torch.float16, torch.bfloat16)
INSTALL = own_kernels.INSTALL
LOSSY = True
PLANNED = True
BUNDLED = True

TOP_P = 0.97  # See docs/sparse.md for what it costs on real weights.


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    top_p: float | None = Field(
        None, gt=0, le=1, description=f"The share of the estimated weight to keep. By default {TOP_P}."
    )
    density: float | None = Field(None, gt=0, le=1, description="Keeps this share of the blocks instead.")
    precision: Literal["fp8", "exact"] = Field("fp8", description="How the kept blocks are computed.")
    dense_prefix: int = Field(
        0, ge=0, le=MAX_LENGTH, description="So many first tokens see, and are seen by, every block."
    )
    dense_suffix: int = Field(0, ge=0, le=MAX_LENGTH, description="The same for the last tokens.")
    min_seq: int = Field(8192, ge=0, description="Calls with fewer queries or keys move on, with no warning.")

    @model_validator(mode="after")
    def _has_one_budget(self) -> "Options":
        if self.top_p is not None and self.density is not None:
            raise ValueError("top_p and density are both set; pass only one")
        return self


def version() -> str:
    return own_kernels.version() if torch.cuda.is_available() else native_math.version()


def decline(request: Request, options: Options) -> str | None:
    if request.q_len < options.min_seq or request.k_len < options.min_seq:
        return DEFERRED
    if lacking := request.features - FEATURES:
        fix = "run under torch.no_grad(), or use" if "grad" in lacking else "use"
        return f"can't honour {in_words(lacking)}; {fix} provider 'auto'"
    if request.keep is not None and request.keep.shape[2] != 1:
        return "can't honour a mask that differs by query; pass a key mask, or use provider 'auto'"
    if not request.query.is_cpu:
        if options.precision == "fp8" and (8, 0) <= request.capability < (8, 9):
            return "8 bits need an Ada, Hopper or newer GPU; pass precision='exact'"
        return own_kernels.decline(request, (8, 0), "Ampere", DTYPES, "auto")
    if is_jit_tracing():
        return "torch.jit.trace can't record its choice of blocks; use torch.export, or provider 'auto'"
    return wrong_dtype(request.dtype, (*DTYPES, torch.float32))


def plan(request: Request, options: Options) -> Prepared | None:
    if not _has_kernels(request.query):
        return None
    import attention_dispatch.kernels.ops.sparse as kernels  # Late: the package works without triton.

    return kernels.plan(request, _sparsity(options), _qk(options))


def run(request: Request, options: Options) -> Result:
    qkv = (x.detach() for x in request.qkv)
    settings = request.scale, *request.band, *_sparsity(options), _qk(options)
    out, lse = torch.ops.attention_dispatch.sparse_attention(*qkv, request.keep, *settings)
    return Result(out, lse if request.return_lse else None)


def share_skipped(request: Request, options: Options) -> float:
    """Of the blocks that the masks leave, for `audit`. It waits for the GPU."""
    call = plain.Call(*request.qkv, request.keep, request.scale, request.band)
    visible, skipped = plain.select(call, plain.pool(call), _sparsity(options))
    return int(skipped.sum()) / max(int(visible.sum()), 1)


def _sparsity(options: Options) -> Sparsity:
    top_p = TOP_P if options.top_p is None and options.density is None else options.top_p
    return Sparsity(top_p, options.density, options.dense_prefix, options.dense_suffix)


def _qk(options: Options) -> str | None:
    return "int8" if options.precision == "fp8" else None


def _has_kernels(query: Tensor) -> bool:
    if query.is_cuda:
        return True
    return own_kernels.INTERPRETED and query.dtype in DTYPES and query.shape[3] <= own_kernels.MAX_DIM


# An op, so that a trace holds neither the kernels' program nor the twin's loops. Exported programs name it.
@torch.library.custom_op("attention_dispatch::sparse_attention", mutates_args=())
def _sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor | None,
    scale: float,
    lower: int | None,
    upper: int | None,
    top_p: float | None,
    density: float | None,
    dense_prefix: int,
    dense_suffix: int,
    qk: str | None,
) -> tuple[Tensor, Tensor]:
    call = plain.Call(query, key, value, keep, scale, Band(lower, upper))
    sparsity = Sparsity(top_p, density, dense_prefix, dense_suffix)
    if _has_kernels(query):
        import attention_dispatch.kernels.ops.sparse as kernels

        try:
            return kernels.attend(call, sparsity, qk)
        except KernelFailure as failure:
            warn_once(f"{failure}, so plain PyTorch runs in its place, slowly; use provider 'native'")
    out, lse = plain.attend(call, sparsity, qk)
    return empty_like_rows(query, value.shape[3]).copy_(out), lse


@_sparse_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return empty_like_rows(query, value.shape[3]), query.new_empty(query.shape[:3], dtype=torch.float32)
