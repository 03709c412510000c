"""The ring: queries stay, each rank's keys come by in turn, and the blocks' results merge by their LSE.

A rank sends its keys straight to whichever rank needs them next, and their gradients come straight back. So
keys that a mask hides from a rank never travel to it, and gradients are summed in float32 where they belong.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attention_dispatch.dispatch import execution
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.merge import MOST_PARTS, merge, share
from attention_dispatch.kernels.problem import Part
from attention_dispatch.parallel.attention.dropout import seeded
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.attention.ring_gradients import Merged, block_gradients
from attention_dispatch.parallel.attention.schedule import Schedule, part
from attention_dispatch.parallel.comm.group import Form, Group, Transfer, pack, room_for, unpack
from attention_dispatch.request import Request, Result


@dataclass(frozen=True)
class Ring:
    """One call. `busy[rank][step]` says whether that rank has work at that step."""

    group: Group
    schedule: Schedule
    busy: Sequence[Sequence[bool]]
    k_lens: Sequence[int]
    seed: int | None

    def attend(self, request: Request, masking: Masking) -> Result:
        # Tensors reach the backward through autograd alone, so that checkpointing can free them.
        nothing = request.query.new_empty(0)
        settings = replace(request, query=nothing, key=nothing, value=nothing, sinks=None)
        tensors = (*request.qkv, masking.keep, masking.bias, request.sinks)
        return Result(*_RingAttention.apply(self, settings, replace(masking, keep=None, bias=None), *tensors))

    def source(self, step: int) -> int:
        """The rank whose keys this one has at a step."""
        return (self.group.rank - step) % self.group.size

    def reader(self, step: int) -> int:
        """The rank that has this one's keys at a step."""
        return (self.group.rank + step) % self.group.size

    def forms(self, key: Tensor, value: Tensor, owner: int, needed: bool) -> list[Form]:
        k_len = self.k_lens[owner] if needed else 0
        return [Form((*x.shape[:2], k_len, x.shape[3]), x.dtype) for x in (key, value)]

    def send(self, buffer: Tensor, to: int, sender: int, incoming: Sequence[Form]) -> Transfer:
        send_bytes, receive_bytes = [0] * self.group.size, [0] * self.group.size
        send_bytes[to], receive_bytes[sender] = len(buffer), room_for(incoming)
        return self.group.start(buffer, send_bytes, receive_bytes)

    def rotate(self, key: Tensor, value: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
        """Each step at which some rank works, with its key and value. The next step's are on their way."""
        buffer = pack([key, value], key.device)
        step, held = 0, [key, value]
        for following in range(1, self.group.size):
            if not any(steps[following] for steps in self.busy):
                continue
            reader, source = self.reader(following), self.source(following)
            forms = self.forms(key, value, source, self.busy[self.group.rank][following])
            is_wanted = self.busy[reader][following]
            transfer = self.send(buffer if is_wanted else buffer[:0], reader, source, forms)
            yield step, held
            step = following
            held[:] = unpack(transfer.wait(), forms)  # In place, which frees the caller's too.
        del buffer
        yield step, held


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring: Ring, settings: Request, masking: Masking, *tensors: Any) -> Any:
        query, key, value, keep, bias, sinks = tensors
        ctx.call = ring, settings, masking
        masking = replace(masking, keep=keep, bias=bias)
        merged: list[Part] = []
        fresh: list[Part] = []
        number = 0
        for step, held in ring.rotate(key, value):
            for task, provider in ring.schedule[step]:
                if len(fresh) == MOST_PARTS - 1:
                    merged, fresh = [_summed(merged, fresh, query)], []
                with seeded(query.device, ring.seed, number):
                    request, first_row = task.request(settings, masking, query, *held), task.block.rows.start
                    fresh.append(Part(*execution.run_step(provider, request), first_row))  # type: ignore[arg-type]
                number += 1
        if sinks is not None or not fresh:
            if len(merged + fresh) == MOST_PARTS:
                merged, fresh = [_summed(merged, fresh, query)], []
            fresh.append(_sinks_as_part(sinks, query, value.shape[3]))
        out = empty_like_rows(query, value.shape[3])
        lse = merge(merged + fresh, out)
        ctx.save_for_backward(*tensors, out, lse)
        ctx.set_materialize_grads(False)  # A backward is cheaper when it knows that the LSE was not used.
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        ring, settings, masking = ctx.call
        query, key, value, keep, bias, sinks, out, lse = ctx.saved_tensors
        if bias is not None:
            bias = bias.detach().requires_grad_(ctx.needs_input_grad[7])
        masking = replace(masking, keep=keep, bias=bias)
        whole = Merged(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        grad_query, grad_key, grad_value = (torch.zeros_like(x, dtype=lse.dtype) for x in (query, key, value))
        grad_bias = torch.zeros_like(bias, dtype=lse.dtype) if ctx.needs_input_grad[7] else None
        returning: list[tuple[Transfer, list[Form]]] = []
        number = 0

        def receive() -> None:
            transfer, forms = returning.pop()
            for total, grad in zip((grad_key, grad_value), unpack(transfer.wait(), forms), strict=True):
                if grad.numel():
                    total += grad

        def differentiate(step: int, held: list[Tensor]) -> list[Tensor]:
            """Adds this step's gradients to those that stay here, and returns those of `held`."""
            nonlocal number
            tasks = ring.schedule[step]
            whole_slice = len(tasks) == 1 and part(held[0], tasks[0][0].block.keys) is held[0]
            totals = (
                [grad_key, grad_value] if step == 0 else [] if whole_slice else [*map(torch.zeros_like, held)]
            )
            for task, provider in tasks:
                with seeded(query.device, ring.seed, number):
                    grads = block_gradients(task, provider, settings, masking, (query, *held), whole)
                number += 1
                part(grad_query, task.block.rows).add_(grads[0])
                if grad_bias is not None:
                    grad_bias.add_(grads[3])
                if not totals:
                    return [grads[1], grads[2]]
                for total, grad in zip(totals, grads[1:3], strict=True):
                    part(total, task.block.keys).add_(grad)
            return totals

        for step, held in ring.rotate(key, value):
            if step == 0:
                differentiate(step, held)
                continue
            buffer = pack(differentiate(step, held), key.device)
            if returning:
                receive()
            reader = ring.reader(step)
            forms = ring.forms(key, value, ring.group.rank, ring.busy[reader][step])
            returning.append((ring.send(buffer, ring.source(step), reader, forms), forms))
            del buffer
        if returning:
            receive()

        grad_sinks = None
        if ctx.needs_input_grad[8]:
            grad_sinks = -(share(sinks[:, None], lse) * whole.delta).sum((0, 2))
        # Autograd casts each gradient to its input's dtype.
        return None, None, None, grad_query, grad_key, grad_value, None, grad_bias, grad_sinks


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
