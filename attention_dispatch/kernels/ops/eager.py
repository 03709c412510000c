"""The kernels under autograd with no op in between, for calls that nothing is tracing."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from attention_dispatch.compat.guards import are_ordinary, guard_for
from attention_dispatch.compat.torch_names import current_device, dispatch_mode_count, is_deterministic
from attention_dispatch.kernels.ops import derivatives, flops, library, programs
from attention_dispatch.kernels.ops.passes import Backward, Forward, Operands, Settings, Tensors
from attention_dispatch.kernels.problem import SequenceTiles, Structure, TileMask
from attention_dispatch.kernels.runtime import compiler
from attention_dispatch.kernels.runtime.program import Program, draw_up, layouts_of
from attention_dispatch.kernels.tiles.kept import tiles_of
from attention_dispatch.kernels.tiles.sequences import Geometry, from_sequences
from attention_dispatch.kernels.tiles.storage import stand_in_layouts
from attention_dispatch.masks.base import Mask
from attention_dispatch.request import Request

_SEED = (1,), (1,), torch.int64, 0


class Plan:
    """Serves every call with the request's settings, and tensors laid out as `operands`. It holds neither.

    Those are query, key, value, bias, sinks and keep. `geometry` comes with a `Sequences` mask.
    Making it compiles all that the call needs, forward and backward side by side, or raises `KernelFailure`.
    """

    def __init__(
        self, request: Request, operands: Tensors, settings: Settings, geometry: Geometry | None = None
    ) -> None:
        device = request.query.device
        structure: Any = request.structure
        self.index, self.trains, self.returns_lse = device.index, request.needs_grad, request.return_lse
        self.forward = Forward(settings, self.trains or self.returns_lse, self.trains)
        query, key, value, bias, sinks, keep = layouts_of(operands)
        inputs = query, key, value, bias, sinks, _SEED if settings.dropout_p else None
        self.locate: Program | None = None
        self.has_alibi, self.drops, first = request.has_alibi, bool(settings.dropout_p), []
        kind: Any = None if structure is None else TileMask if geometry is None else SequenceTiles
        if geometry is None:
            tiles = () if structure is None else stand_in_layouts(structure, request.q_len, request.k_len)
        else:
            layouts = query, *layouts_of(self._inputs_of(structure, device))
            self.locate = Program(*draw_up(partial(from_sequences, geometry), layouts, device))
            tiles, first = tuple(self.locate.results), self.locate.binaries
        job = self.forward, (*inputs, None, keep, *tiles), device, kind
        program, self.launches = programs.drafted(job), []
        self.fits: Any = None
        if self.trains:
            out, lse, flat = program.results
            bias_grad, sinks_grad = (x is not None and x.requires_grad for x in (request.bias, request.sinks))
            # A gradient is most often laid out as its output. If not, that takes no other kernel.
            layouts = *inputs, flat, None, out, lse, out, lse if self.returns_lse else None, *tiles
            later = (
                Backward(settings, bias_grad, sinks_grad, is_deterministic()),
                layouts,
                device,
                kind,
            )
            backward = programs.drafted(later)
            compiler.prepare(first + program.binaries + backward.binaries)
            self.backward_job, self.backward = later, programs.ready(backward, later)
            self.launches = self.backward.binaries
        if first:
            compiler.prepare(first + program.binaries)
            compiler.require(first)
        self.program = programs.ready(program, job)
        self.launches = first + self.program.binaries + self.launches
        # Kept tiles bring a program of their own.
        self.strides = None if kind is TileMask else self.program.results[0][1]  # type: ignore[index]

    def _inputs_of(self, mask: Any, device: torch.device) -> list[Tensor | None]:
        slopes, *vectors = mask.inputs_on(device)
        return [slopes if self.has_alibi else None, *vectors]

    def run(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        structure: Mask | None,
        keep: Tensor | None,
        bias: Tensor | None,
        sinks: Tensor | None,
    ) -> Any:
        if self.index is not None and self.index != current_device():
            with torch.cuda.device(self.index):
                return self.run(query, key, value, structure, keep, bias, sinks)
        seed = torch.randint(2**62, (1,), device=query.device) if self.drops else None
        tiles: Structure | None = None
        if structure is not None and self.locate is not None:
            tiles = SequenceTiles(*self.locate(query, *self._inputs_of(structure, query.device)))
        elif structure is not None:
            tiles = tiles_of(structure, query, key.shape[2], keep is None and bias is None)
        if self.trains:
            found = _apply(query, key, value, bias, sinks, (seed, keep, tiles, self))
            return found if self.returns_lse else (found, None)
        out, lse, _ = self.attend((query, key, value, bias, sinks, seed, None, keep), tiles)
        return out, lse

    def attend(self, operands: Tensors, structure: Structure | None) -> Tensors:
        if structure is None:
            return self.program(*operands)
        if self.locate is not None:  # Its tiles are laid out alike on every call.
            return self.program(*operands, *structure)
        return programs.run(self.forward, operands, structure)

    def expects(self, tensors: Tensors) -> bool:
        """Whether these are what `backward` was made for. A hook may have laid out even saved ones anew."""
        work, layouts, _, _ = self.backward_job
        if torch.is_grad_enabled() or is_deterministic() != work.deterministic:
            return False
        present = [x for x in tensors if x is not None]
        if self.fits is not None and self.fits(*present):
            return not any([x.data_ptr() & 15 for x in present])
        if not are_ordinary(*present) or layouts_of(tensors) != layouts:
            return False
        self.fits = None if any([x.data_ptr() & 15 for x in present]) else guard_for(*present)
        return True


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Any, sinks: Any, rest: Any) -> Any:
        seed, keep, structure, plan = rest
        out, lse, tiles = plan.attend((query, key, value, bias, sinks, seed, None, keep), structure)
        # Whatever is this call's own goes through `save_for_backward`, so that checkpointing can drop it.
        ctx.save_for_backward(query, key, value, bias, sinks, seed, tiles, out, lse)
        ctx.rest = structure, plan
        ctx.set_materialize_grads(False)
        return (out, lse) if plan.returns_lse else out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Tensors:
        *saved, out, lse = ctx.saved_tensors
        structure, plan = ctx.rest
        tensors = *saved, None, out, lse, grad_out, grad_lse
        tensors += () if plan.locate is None else structure
        is_planned = structure is None or plan.locate is not None
        if is_planned and grad_lse is None and grad_out is not None and plan.expects(tensors):
            return *plan.backward(*tensors), None
        operands, results, settings = Operands(*saved), (out, lse, grad_out, grad_lse), plan.forward.settings
        *needed, _ = ctx.needs_input_grad

        def first() -> Tensors:
            *_, bias_grad, sinks_grad = needed
            if structure is None and dispatch_mode_count():  # A mode that began after the forward.
                flops.teach_counters()
                return library.gradients(library.Call.of(operands, settings), results, bias_grad, sinks_grad)
            return derivatives.by_kernels(operands, structure, settings, results, bias_grad, sinks_grad)

        if torch.is_grad_enabled() or derivatives.is_batched(grad_out) or derivatives.is_batched(grad_lse):
            return *derivatives.unusual(
                first, operands, structure, settings, grad_out, grad_lse, needed
            ), None
        return *first(), None


# `Function.apply` spends microseconds on torch.func, whose calls never come here.
_apply = super(torch.autograd.Function, _Attention).apply
