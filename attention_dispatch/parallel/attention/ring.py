"""The ring: queries stay, each rank's keys come by in turn, and the blocks' results merge by their LSE.

A rank sends its keys straight to whichever rank needs them next, and their gradients come straight back. So
keys that a mask hides from a rank never travel to it, and gradients are summed in float32 where they belong.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attention_dispatch.compat.torch_names import may_have_tangents
from attention_dispatch.compat.tracing import in_torch_func
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.merge import MOST_PARTS, merge, share
from attention_dispatch.kernels.problem import Part
from attention_dispatch.parallel.attention.dropout import seeded
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.attention.ring_gradients import Merged, OwnGradients, Sum, block_gradients
from attention_dispatch.parallel.attention.schedule import Piece
from attention_dispatch.parallel.attention.traffic import Traffic, bundled
from attention_dispatch.parallel.comm.backward import outside_autocast
from attention_dispatch.parallel.comm.group import Group, Transfer
from attention_dispatch.parallel.comm.wire import pack
from attention_dispatch.request import Request, Result, make_request


class Ring(NamedTuple):
    """One call, with this rank's `pieces` by step."""

    group: Group
    pieces: Sequence[Sequence[Piece]]
    traffic: Traffic
    seed: int | None
    sm_margin: int

    def attend(self, request: Request, masking: Masking) -> Result:
        tensors = (*request.qkv, masking.keep, masking.bias, request.sinks)
        trains = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])
        if not (trains or in_torch_func() or may_have_tangents()):  # The function refuses those two.
            return _forward(self, request, masking, *request.qkv, request.sinks)
        # Tensors reach the backward through autograd alone, so that checkpointing can free them.
        nothing = dict.fromkeys(("query", "key", "value"), request.query.new_empty(0))
        settings = make_request({**vars(request), **nothing, "sinks": None})
        return Result(*_RingAttention.apply(self, settings, _holding(masking, None, None), *tensors))

    def rotate(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
        """Each step with its key and value. The next step's are on their way."""
        group, (steps, hops, _, _) = self.group, self.traffic
        buffers = [*map(pack, bundled(group, [key, value]))] if hops else []
        held = [key, value]
        for step, hop in zip(steps, hops.values(), strict=False):
            transfers = hop.start(group, buffers)
            yield step, held
            held.clear()  # In place, which frees the caller's too.
            for bundle in hop.incoming:
                held += bundle.unpack(transfers.pop(0).wait())
        del buffers
        yield steps[-1], held


def _forward(
    ring: Ring, settings: Request, masking: Masking, query: Tensor, key: Tensor, value: Tensor, sinks: Any
) -> Result:
    merged: list[Part] = []
    fresh: list[Part] = []
    number, device, last = 0, query.device, ring.traffic.steps[-1]
    for step, held in ring.rotate(key, value):
        sm_margin = 0 if step == last else ring.sm_margin
        for piece in ring.pieces[step]:
            if len(fresh) == MOST_PARTS - 1:
                merged, fresh = [_summed(merged, fresh, query)], []
            with seeded(device, ring.seed, number):
                out, lse = piece.forward(settings, masking, query, *held, sm_margin=sm_margin)
            fresh.append(Part(out, lse, piece.task.block.rows.start))
            number += 1
    if sinks is not None or not fresh:
        if len(merged + fresh) == MOST_PARTS:
            merged, fresh = [_summed(merged, fresh, query)], []
        fresh.append(_sinks_as_part(sinks, query, value.shape[3]))
    out = empty_like_rows(query, value.shape[3])
    return Result(out, merge(merged + fresh, out))


def _holding(masking: Masking, keep: Tensor | None, bias: Tensor | None) -> Masking:
    return (
        masking if masking.keep is keep and masking.bias is bias else replace(masking, keep=keep, bias=bias)
    )


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, settings: Request, masking: Masking, *tensors: Any) -> Any:
        query, key, value, keep, bias, sinks = tensors
        ctx.call = ring, settings, masking
        out, lse = _forward(ring, settings, _holding(masking, keep, bias), query, key, value, sinks)
        ctx.save_for_backward(*tensors, out, lse)
        ctx.set_materialize_grads(False)  # A backward is cheaper when it knows that the LSE was not used.
        return out, lse

    @staticmethod
    @once_differentiable
    @outside_autocast
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        ring, settings, masking = ctx.call
        query, key, value, keep, bias, sinks, out, lse = ctx.saved_tensors
        if bias is not None:
            bias = bias.detach().requires_grad_(ctx.needs_input_grad[7])
        masking = _holding(masking, keep, bias)
        whole = Merged(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        grad_query, own = Sum(query), OwnGradients(key, value, ring.traffic.own)
        grad_bias = torch.zeros_like(bias, dtype=lse.dtype) if ctx.needs_input_grad[7] else None
        returning: list[Transfer] = []
        number = 0

        def differentiate(step: int, held: list[Tensor], totals: list[Sum]) -> list[Sum]:
            """Adds this step's gradients to the query's and the bias's, and to `totals` those of `held`."""
            nonlocal number
            sm_margin = 0 if step == ring.traffic.steps[-1] and not returning else ring.sm_margin
            for piece in ring.pieces[step]:
                with seeded(query.device, ring.seed, number):
                    grads = block_gradients(piece, settings, masking, (query, *held), whole, sm_margin)
                number += 1
                grad_query.add(grads[0], piece.task.block.rows)
                if grad_bias is not None:
                    grad_bias.add_(grads[3])
                for total, grad in zip(totals, grads[1:3], strict=True):
                    total.add(grad, piece.task.block.keys)
            return totals

        for step, held in ring.rotate(key, value):
            if step == 0:
                differentiate(step, held, own.sums)
                continue
            theirs = [total.result() for total in differentiate(step, held, [*map(Sum, held)])]
            buffers = [*map(pack, bundled(ring.group, theirs))]
            del theirs
            own.receive(returning)
            returning = ring.traffic.gradients[step].start(ring.group, buffers)
            del buffers
        own.receive(returning)

        grad_sinks = None
        if ctx.needs_input_grad[8]:
            grad_sinks = -(share(sinks[:, None], lse) * whole.delta).sum((0, 2))
        grads = grad_query.result(), *own.results()
        return None, None, None, *grads, None, grad_bias, grad_sinks  # Autograd casts the last two.


def _summed(merged: list[Part], fresh: list[Part], query: Tensor) -> Part:
    wide = torch.promote_types(query.dtype, torch.float32)
    total = (
        merged[0].out if merged else query.new_empty((*query.shape[:3], fresh[0].out.shape[3]), dtype=wide)
    )
    return Part(total, merge(merged + fresh, total))


def _sinks_as_part(sinks: Tensor | None, query: Tensor, value_dim: int) -> Part:
    """A sink is a key whose value is zero. Without sinks, this is a part with no keys."""
    rows = query.shape[:3]
    logits = query.new_full((1,), -math.inf) if sinks is None else sinks
    return Part(query.new_zeros(value_dim).expand(*rows, -1), logits[:, None].expand(rows))
