"""Our kernels as a differentiable function of a request. Importing this registers the `torch.library` ops."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attention_dispatch.compat.guards import must_see_an_op
from attention_dispatch.compat.torch_names import current_device, is_deterministic
from attention_dispatch.compat.tracing import is_dynamic, is_exporting
from attention_dispatch.errors import KernelFailure
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.ops import eager, flops, library, programs
from attention_dispatch.kernels.ops.passes import Backward, Settings
from attention_dispatch.kernels.regimes import is_decoding, reads_masks_directly
from attention_dispatch.kernels.tiles.kept import tiles_of
from attention_dispatch.kernels.tiles.sequences import Geometry
from attention_dispatch.kernels.tiles.storage import tile_shape
from attention_dispatch.masks.varlen import Sequences
from attention_dispatch.request import Attend, Differentiate, Prepared, Request, Result, without_unused_keys

_STACKED_KEY_ELEMENTS = 2**22  # Under this, the views cost the host more than they save the GPU.


def plan(request: Request, qk: str | None = None, repair_tau: float = -1.0) -> Prepared | None:
    """Exact attention, or 8-bit with `qk` set. None where a tracer, a mode or a tensor must see an op."""
    query, key, value, sinks = request.query, request.key, request.value, request.sinks
    if torch.compiler.is_compiling() or must_see_an_op(query, key, value, request.bias, sinks):
        return None
    stacked, keep, bias = _stacks(request, qk), request.keep, request.bias
    fitted = stacked or sinks is not None or (query.shape[3] | value.shape[3]) & 7
    if fitted:
        query, key, value, sinks = _fit(stacked, query, key, value, sinks)
    shape = _tile_shape(request, qk, query)
    geometry = _geometry(request, qk)
    clears = _clears(request, geometry)
    if clears:
        key, value = (empty_like_rows(x, x.shape[3]) for x in (key, value))
    operands = query, key, value, bias, sinks, keep
    planned = eager.Plan(request, operands, _settings(request, shape, qk, repair_tau), geometry)
    run: Attend = partial(_with_clearing, planned.run) if clears else planned.run
    if fitted:
        return Prepared(partial(_with_fitting, run, stacked), planned.launches)
    return Prepared(run, planned.launches, planned.strides)


def attend(request: Request, qk: str | None = None, repair_tau: float = -1.0) -> Result:
    prepared = plan(request, qk, repair_tau)
    if prepared is not None:
        return Result(*prepared.attend(*request.tensors))
    if not torch.compiler.is_compiling():
        flops.teach_counters()
    stacked = _stacks(request, qk)
    shape = _tile_shape(request, qk, _stacked(request.query, request.key) if stacked else request.query)
    geometry = _geometry(request, qk)
    request = without_unused_keys(request) if _clears(request, geometry) else request
    settings = _settings(request, shape, qk, repair_tau)
    through_op = partial(library.attend, settings, _may_train(request), geometry, request.has_alibi)
    out, lse = _with_fitting(through_op, stacked, *request.tensors)
    return Result(out, lse if request.return_lse else None)


def plan_backward(request: Request) -> Differentiate | None:
    """For a request's exact share of dQ, dK and dV, from a result over more keys than its own.

    It has no sinks or trained bias. Nothing is traced or differentiated.
    """
    if request.score_mod is not None or request.dropout_p:
        return None
    keep, bias = request.keep, request.bias
    settings = _settings(request, tile_shape(keep, bias, request.q_len, request.k_len), None, -1.0)
    return partial(_share_of_gradients, settings, request.structure, keep, bias)


def _share_of_gradients(settings: Settings, mask: Any, keep: Any, bias: Any, *tensors: Any) -> Any:
    query, key, value, out, lse, grad_out, grad_lse = tensors
    if query.is_cuda and query.get_device() != current_device():
        with torch.cuda.device_of(query):
            return _share_of_gradients(settings, mask, keep, bias, *tensors)
    head_dim, value_dim = query.shape[3], value.shape[3]
    if pads := (head_dim | value_dim) & 7:
        query, key, value, out, grad_out = map(_padded, (query, key, value, out, grad_out))
    operands = query, key, value, bias, None, None, None, keep, out, lse, grad_out, grad_lse
    try:
        tiles = None if mask is None else tiles_of(mask, query, key.shape[2], keep is None and bias is None)
        grads: Any = programs.run(Backward(settings, False, False, is_deterministic()), operands, tiles)[:3]
    except KernelFailure:
        return None
    sizes = head_dim, head_dim, value_dim
    return [grad[..., :size] for grad, size in zip(grads, sizes, strict=True)] if pads else grads


def _settings(request: Request, shape: tuple[int, ...], qk: str | None, repair_tau: float) -> Settings:
    numbers = request.scale, request.softcap, request.dropout_p
    return Settings(
        shape, request.band, *numbers, qk, repair_tau, request.is_deterministic, request.sm_margin
    )


def _geometry(request: Request, qk: str | None) -> Geometry | None:
    """Of a `Sequences` mask. Only the decoding kernel does without its tiles."""
    mask, q_len, k_len = request.structure, request.q_len, request.k_len
    if type(mask) is not Sequences:
        return None
    if qk or request.dropout_p or request.keep is not None or request.bias is not None or _may_train(request):
        return Geometry.of(mask, k_len, True)
    if torch.compiler.is_compiling() and (is_dynamic(q_len) or (q_len > 1 and is_dynamic(k_len))):
        return Geometry.of(mask, k_len, True)  # Comparing the lengths would tie the graph to them.
    return Geometry.of(mask, k_len, not is_decoding(q_len, k_len))


def _clears(request: Request, geometry: Geometry | None) -> bool:
    """Whether the kernels would load unused keys. A decoding block loads from its first key to its last."""
    mask = request.structure
    if geometry is None or type(mask) is not Sequences or not mask.has_unused_keys:
        return False
    return geometry.tiled or mask.vectors.cu_seqlens is not None


def _with_clearing(attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Any, *rest: Any) -> Any:
    """The plan was made for the layout of `empty_like_rows`, which `torch.where` nearly always gives."""
    key, value = (
        library.laid_out(cleared, x)
        for cleared, x in zip(mask.cleared(key, value), (key, value), strict=True)
    )
    return attend(query, key, value, mask, *rest)


def _may_train(request: Request) -> bool:
    """An exported program may be trained, whatever it was traced with."""
    return request.needs_grad or is_exporting()


def _tile_shape(request: Request, qk: str | None, query: Tensor) -> tuple[int, ...]:
    """Of the mask tensors' analysis, or () to leave them to the pass."""
    keep, bias, q_len, k_len = request.keep, request.bias, query.shape[2], request.k_len
    if keep is None and bias is None:
        return ()
    if qk is not None or request.structure is not None:
        raw = False
    elif torch.compiler.is_compiling() and (is_dynamic(q_len) or is_dynamic(k_len)):
        raw = not _may_train(request)  # Comparing the lengths would tie the graph to them.
    else:
        raw = reads_masks_directly(query, k_len, keep, bias, _may_train(request))
    return () if raw else tile_shape(keep, bias, q_len, k_len)


def _stacks(request: Request, qk: str | None) -> bool:
    """With one query, a group's heads become the rows of one tile, as the decoding kernel does itself."""
    if not (request.needs_grad or request.dropout_p or qk):
        return False
    _, heads, q_len, _ = request.query.shape
    if q_len != 1 or heads == request.kv_heads or request.structure is not None or request.sinks is not None:
        return False
    if not (qk or torch.compiler.is_compiling()) and request.key.numel() < _STACKED_KEY_ELEMENTS:
        return False
    return request.band.is_open and all([x is None or x.shape[1] == 1 for x in (request.keep, request.bias)])


def _stacked(query: Tensor, key: Tensor) -> Tensor:
    batch, heads, _, head_dim = query.shape
    return query.view(batch, key.shape[1], heads // key.shape[1], head_dim)


def _fit(stacked: bool, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> tuple[Any, ...]:
    query = _stacked(query, key) if stacked else query
    return _padded(query), _padded(key), _padded(value), None if sinks is None else sinks.float().contiguous()


def _with_fitting(
    attend: Attend, stacked: bool, query: Tensor, key: Tensor, value: Tensor, *rest: Any
) -> Any:
    (batch, heads, _, _), value_dim, (*masks, sinks) = query.shape, value.shape[3], rest
    *qkv, sinks = _fit(stacked, query, key, value, sinks)
    out, lse = attend(*qkv, *masks, sinks)
    if value_dim % 8:
        out = out[..., :value_dim].clone()
    if stacked:
        return out.reshape(batch, heads, 1, value_dim), None if lse is None else lse.reshape(batch, heads, 1)
    return out, lse


def _padded(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[3] % 8)) if tensor.shape[3] % 8 else tensor
