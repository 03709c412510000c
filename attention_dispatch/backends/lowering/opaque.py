"""Hides a library from `torch.compile` behind one operator, whose backward runs the forward again.

Most libraries break the graph, and packing depends on what the mask holds.
"""

from ast import literal_eval
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.packing import Labels
from attention_dispatch.compat.torch_names import with_autograd
from attention_dispatch.masks.band import Band
from attention_dispatch.request import Request, Result

# An operator takes no objects, so it finds the adapter by name.
runners: dict[str, Callable[[Request, Labels | None, dict[str, Any]], Result]] = {}

_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? keep, Tensor? bias, Tensor[] labels, "
    "str name, str options, float scale, SymInt? lower, SymInt? upper, float? softcap, bool return_lse"
)
_BACKWARD_SCHEMA = f"(Tensor grad_out, Tensor grad_lse, {_SCHEMA}) -> Tensor[]"
# Packing waits for the device, and Sage leaves the stream.
_operator = partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


def _run(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Result:
    sinks, keep, bias, labels, name, options, scale, lower, upper, softcap, return_lse = rest
    band = Band(lower, upper)
    request = Request(q, k, v, scale, band, None, keep, bias, 0.0, softcap, sinks, None, return_lse)
    return runners[name](request, Labels(*labels) if labels else None, literal_eval(options))


@_operator("attention_dispatch::library_forward", schema=f"({_SCHEMA}) -> (Tensor, Tensor)")
def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        out, lse = _run(*args)
    out_blhd = out.transpose(1, 2).contiguous()
    return out_blhd, out.new_empty(0, dtype=torch.float32) if lse is None else lse.contiguous()


@_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    batch, heads, q_len, _ = q.shape
    lse = q.new_empty((batch, heads, q_len) if rest[-1] else 0, dtype=torch.float32)
    return q.new_empty(batch, q_len, heads, v.shape[3]), lse


@_operator("attention_dispatch::library_backward", schema=_BACKWARD_SCHEMA)
def _backward(grad_out_blhd: Tensor, grad_lse: Tensor, *args: Any) -> list[Tensor]:
    with with_autograd(), torch.enable_grad():
        inputs = [None if x is None else x.detach().requires_grad_() for x in args[:4]]
        out, lse = _run(*inputs, *args[4:])  # type: ignore[arg-type]
        outputs, grads = [out] if lse is None else [out, lse], [grad_out_blhd.transpose(1, 2), grad_lse]
        leaves = [x for x in inputs if x is not None]
        found = torch.autograd.grad(outputs, leaves, grads[: len(outputs)], materialize_grads=True)
    return [grad.detach().clone(memory_format=torch.contiguous_format) for grad in found]


@_backward.register_fake
def _backward_shapes(grad_out_blhd: Tensor, grad_lse: Tensor, *args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in args[:4] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:6], *inputs[6])
    ctx.settings = inputs[7:]


def _differentiate(ctx: Any, grad_out_blhd: Tensor, grad_lse: Tensor) -> tuple[Any, ...]:
    tensors, labels = ctx.saved_tensors[:6], list(ctx.saved_tensors[6:])
    grads = _backward(grad_out_blhd, grad_lse, *tensors, labels, *ctx.settings)
    return *grads, *[None] * (6 - len(grads)), [None] * len(labels), *[None] * len(ctx.settings)


_forward.register_autograd(_differentiate, setup_context=_save)


def run(name: str, request: Request, labels: Labels | None, options: dict[str, Any]) -> Result:
    """The request has no `structure` and no dropout, and the options are plain values."""
    text = "{" + ", ".join([f"{key!r}: {value!r}" for key, value in options.items()]) + "}"
    tensors = *request.qkv, request.sinks, request.keep, request.bias, [] if labels is None else list(labels)
    settings = name, text, request.scale, *request.band, request.softcap, request.return_lse
    out_blhd, lse = _forward(*tensors, *settings)
    return Result(out_blhd.transpose(1, 2), lse if request.return_lse else None)
