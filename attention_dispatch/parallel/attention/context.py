"""`context_parallel`: the block inside which attention calls take and return slices."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh

from attention_dispatch.compat.torch_names import disable_dynamo
from attention_dispatch.compat.tracing import assign, constant
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.parallel.attention import compiled
from attention_dispatch.parallel.attention.marks import CPAttention
from attention_dispatch.parallel.attention.sharded import Setup, attend
from attention_dispatch.parallel.comm.agreement import Agreement, agreed, agreed_backward
from attention_dispatch.parallel.comm.layout import LAYOUTS, even_lengths, spans_of, take
from attention_dispatch.parallel.comm.ranks import Ranks, require_same
from attention_dispatch.request import Arguments
from attention_dispatch.scope import checkpointing
from attention_dispatch.scope.blocks import capture_choice, is_routed
from attention_dispatch.scope.state import Choice, state
from attention_dispatch.utils.text import suggest

STRATEGIES = ("auto", "ring", "ulysses", "hybrid")
# Two of the clusters of four blocks in which NCCL launches on Hopper. Its best value depends on the links.
SM_MARGIN = 8


def context_parallel(
    mesh: DeviceMesh, *, strategy: str = "auto", layout: str = "contiguous", sm_margin: int = SM_MARGIN
) -> "ContextParallel":
    """In this block each rank passes attention its slice of the sequence, and gets its slice of the result.

    Masks and `score_mod` go by positions in the whole sequence. The block may be entered any number of times.
    It yields an object whose `split(tensor, dim)` gives this rank's slice of a whole tensor, and whose
    `gather(tensor, dim)` undoes that.

    Args:
        mesh: The ranks that share the sequence: one dimension, or (ring, ulysses) for the hybrid. That order
            is reversed if the first dimension's name holds `ulysses`.
        strategy: `"ring"`, `"ulysses"`, `"hybrid"` or `"auto"`.
        layout: Under `"contiguous"`, rank `r` of `n` holds the `r`th run of tokens, of any length, even 0.
            Under `"zigzag"` it holds chunks `r` and `2n - 1 - r` of `2n`, which evens out causal work. In a
            slice that you cut yourself, the first half, rounded up, is the early chunk.
        sm_margin: The multiprocessors that our kernels leave to NCCL while the ring has a transfer in flight.
    """
    strategy, layout = _one_of("strategy", strategy, STRATEGIES), _one_of("layout", layout, LAYOUTS)
    if type(sm_margin) is not int or sm_margin < 0:
        raise InvalidArguments(f"sm_margin={sm_margin!r} is not a count of multiprocessors; pass 0 or more")
    ranks = Ranks.of(mesh)
    if mesh.ndim == 2 and strategy in ("ring", "ulysses"):
        raise InvalidArguments(f"strategy {strategy!r} takes a 1-D mesh; pass one, or use strategy 'hybrid'")
    if mesh.ndim == 1 and strategy == "hybrid":
        raise InvalidArguments(
            "strategy 'hybrid' takes a 2-D mesh; make one with the dimensions (ring, ulysses)"
        )
    names = mesh.mesh_dim_names or ("",)
    return ContextParallel(ranks, Setup(strategy, layout, sm_margin, "ulysses" in names[0].lower()))


class ContextParallel:
    """What `context_parallel` returns. `split` and `gather` also work outside the block."""

    def __init__(self, ranks: Ranks, setup: Setup) -> None:
        self._ranks, self._setup = ranks, setup

    def __enter__(self) -> "ContextParallel":
        sharding = Sharding(self, state.interceptor, CPAttention(), Tally())
        assign(state, "interceptor", sharding)
        if is_dynamo_compiling():
            _keep_through_checkpoints()
        else:
            checkpointing.enter_block(sharding, capture_choice)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        sharding: Any = state.interceptor
        assign(state, "interceptor", sharding.outer)
        if is_dynamo_compiling():
            return
        checkpointing.leave_block(sharding)
        if error_type is None and not sharding.tally.calls and not is_routed():
            warnings.warn(
                "no attention call reached context_parallel, so any SDPA call saw only its own slice; "
                "call attention_dispatch.install() first",
                stacklevel=2,
            )

    @disable_dynamo
    def split(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """This rank's slice of a tensor that every rank holds whole. The length need not divide."""
        lengths = even_lengths(tensor.shape[dim], self._ranks.size, self._setup.layout)
        return take(tensor, dim, spans_of(lengths, self._setup.layout)[self._ranks.rank]).contiguous()

    @disable_dynamo
    def gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """The whole tensor, from each rank's slice. A slice's gradient is the sum of every rank's."""
        ranks, layout = self._ranks, self._setup.layout

        def describe() -> tuple[None, Any]:
            shape: list[Any] = list(tensor.shape)
            size, shape[dim] = shape[dim], "slice"
            trained = tensor.requires_grad and torch.is_grad_enabled()
            text = f"{tensor.dtype} ({', '.join(map(str, shape))}){' with a gradient' if trained else ''}"
            return None, [{"the set-up": f"a gather, {layout}", "the tensor to gather": text}, size]

        def proceed(_: None, agreement: Agreement) -> torch.Tensor:
            require_same([note[0] for note in agreement.notes])
            return ranks.gather(tensor, dim, spans_of([note[1] for note in agreement.notes], layout))

        whole = agreed(ranks, getattr(tensor, "device", None), describe, proceed)
        return whole if ranks.size == 1 else agreed_backward(ranks, [whole])[0]


@constant
def _keep_through_checkpoints() -> None:
    checkpointing.bind_recomputes(capture_choice)


@dataclass
class Tally:
    calls: int = 0


@dataclass(frozen=True, eq=False)
class Sharding:
    """The interceptor of one entry into a block. `outer` is the one to put back."""

    context: ContextParallel
    outer: Any
    mark: CPAttention
    tally: Tally

    def __call__(self, arguments: Arguments, choice: Choice) -> Any:
        ranks, setup = self.context._ranks, self.context._setup
        if is_dynamo_compiling() and compiled.can_trace(arguments):
            return compiled.attend(ranks, setup, self.mark, arguments, choice)
        return self._eager(arguments, choice)

    @disable_dynamo
    def _eager(self, arguments: Arguments, choice: Choice) -> Any:
        self.tally.calls += 1
        return attend(self.context._ranks, self.context._setup, self.mark, arguments, choice)


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    cleaned = str(value).strip().lower().replace("-", "").replace("_", "")
    if cleaned not in choices:
        raise InvalidArguments(f"{name}={value!r} is unknown; {suggest(cleaned, choices)}")
    return cleaned
