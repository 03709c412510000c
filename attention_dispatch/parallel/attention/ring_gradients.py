"""One block's share of the gradients of attention that was merged from many."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import torch
from torch import Tensor

from attention_dispatch.dispatch import execution
from attention_dispatch.kernels.layout import empty_like_rows
from attention_dispatch.kernels.merge import share
from attention_dispatch.parallel.attention.masking import Masking
from attention_dispatch.parallel.attention.schedule import Piece, part
from attention_dispatch.parallel.comm.group import Transfer
from attention_dispatch.parallel.comm.wire import Bundle
from attention_dispatch.request import Request


@dataclass(frozen=True)
class Merged:
    """The result over all keys, and its gradients."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None

    @cached_property
    def delta(self) -> Tensor:
        delta = _row_dot(self.out, self.grad_out, self.lse.dtype)
        return delta if self.grad_lse is None else delta - self.grad_lse


class Sum:
    """Of gradients for a tensor or for some of its rows, rounded once."""

    def __init__(self, like: Tensor) -> None:
        self.like = like
        self.terms: list[Tensor] = []
        self.total: Tensor | None = None

    def add(self, grad: Tensor, rows: slice | None = None) -> None:
        if self.total is None:
            # torch adds two 16-bit terms in float32, which saves the passes over a wide sum.
            if grad.shape == self.like.shape and len(self.terms) < (2 if grad.itemsize == 2 else 1):
                return self.terms.append(grad)
            wide = torch.promote_types(self.like.dtype, torch.float32)
            if self.terms:
                self.total = self.terms.pop().to(wide, copy=True)
            else:
                self.total = torch.zeros_like(self.like, dtype=wide)
            if self.terms:
                self.total += self.terms.pop()
        (self.total if rows is None else part(self.total, rows)).add_(grad)

    def result(self) -> Tensor:
        if self.total is not None:
            return self.total.to(self.like.dtype)
        return reduce(torch.add, self.terms) if self.terms else torch.zeros_like(self.like)

    def move_into(self, total: Tensor) -> None:
        """Adds it to a wide `total`, and lets go of its own memory."""
        for term in self.terms if self.total is None else [self.total]:
            total.add_(term)
        self.terms, self.total = [], None


class OwnGradients:
    """Those of this rank's key and value: the `sums` of its own blocks, and then what other ranks send."""

    def __init__(self, key: Tensor, value: Tensor, bundles: list[Bundle]) -> None:
        self.sums, self.bundles = [Sum(key), Sum(value)], bundles
        self.total: Tensor | None = None  # Laid out as their bundle, so that an arrival is one addition.

    def receive(self, transfers: list[Transfer]) -> None:
        """Waits for each bundle, if any are on their way, and empties the list."""
        for index, bundle in enumerate(self.bundles if transfers else ()):
            if not (buffer := transfers.pop(0).wait()).numel():
                continue
            term = buffer.view(bundle.dtype)
            if self.total is not None:
                self.total.add_(term)
            elif len(self.bundles) > 1:  # Between two ranks, nothing else arrives.
                self.sums[index].add(bundle.views(term)[0])
            else:
                self.total = term.to(torch.promote_types(term.dtype, torch.float32))
                for own, place in zip(self.sums, bundle.views(self.total), strict=True):
                    own.move_into(place)

    def results(self) -> list[Tensor]:
        if self.total is None:
            return [own.result() for own in self.sums]
        totals = zip(self.sums, self.bundles[0].views(self.total), strict=True)
        return [empty_like_rows(own.like, total.shape[3]).copy_(total) for own, total in totals]


def block_gradients(
    piece: Piece, settings: Request, masking: Masking, qkv: Sequence[Tensor], whole: Merged, sm_margin: int
) -> Sequence[Tensor]:
    """The gradients of the block's query, key and value, then of the whole bias if it needs one."""
    task, provider, rows = piece.task, piece.provider, piece.task.block.rows
    trained = [masking.bias] if masking.bias is not None and masking.bias.requires_grad else []
    if not trained and (differentiate := piece.backward(settings, masking, *qkv, sm_margin=sm_margin)):
        # Given the whole row's LSE, a flash backward yields just the block's share, with no second forward.
        merged = [whole.out, whole.lse, whole.grad_out, whole.grad_lse]
        if rows.stop - rows.start < whole.out.shape[2]:
            merged = [x if x is None else x[:, :, rows] for x in merged]
        if (grads := differentiate(*task.tensors(*qkv), *merged)) is not None:
            return grads

    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in qkv]
        request = task.request(settings, masking, *leaves, sm_margin=sm_margin)
        out, lse = execution.run_step(provider, request)
    assert lse is not None
    # The whole is the sum of `weight * out` over blocks, and each weight depends on every block's LSE.
    weight = share(lse.detach(), part(whole.lse, rows))
    grad_out = part(whole.grad_out, rows)
    grad_lse = weight * (_row_dot(out.detach(), grad_out, weight.dtype) - part(whole.delta, rows))
    grad_out = torch.mul(grad_out, weight.unsqueeze(-1), out=torch.empty_like(out))
    return torch.autograd.grad((out, lse), (*request.qkv, *trained), (grad_out, grad_lse.to(lse.dtype)))


def _row_dot(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return (a.to(dtype) * b).sum(-1)
