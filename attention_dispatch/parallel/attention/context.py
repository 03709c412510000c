"""`context_parallel`: the block inside which attention calls take and return slices."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from attention_dispatch.compat.torch_names import disable_dynamo
from attention_dispatch.dispatch import checks, execution
from attention_dispatch.errors import InvalidArguments
from attention_dispatch.parallel.attention import strategies
from attention_dispatch.parallel.attention.call import agree
from attention_dispatch.parallel.attention.marks import CPAttention
from attention_dispatch.parallel.comm.group import ALONE, Group
from attention_dispatch.parallel.comm.layout import LAYOUTS, even_lengths, even_ranges, joined, spans_of, take
from attention_dispatch.parallel.comm.ranks import Ranks, require_same
from attention_dispatch.request import Arguments, Request
from attention_dispatch.scope import checkpointing
from attention_dispatch.scope.blocks import bind_choice, is_routed
from attention_dispatch.scope.state import Choice, state
from attention_dispatch.utils.text import suggest

STRATEGIES = ("auto", "ring", "ulysses", "hybrid")


def context_parallel(
    mesh: DeviceMesh, *, strategy: str = "auto", layout: str = "contiguous"
) -> "ContextParallel":
    """In this block each rank passes attention its slice of the sequence, and gets its slice of the result.

    Masks and `score_mod` go by positions in the whole sequence. The block may be entered any number of times.

    Args:
        mesh: The ranks that share the sequence: one dimension, or (ring, ulysses) for the hybrid.
        strategy: `"ring"`, `"ulysses"`, `"hybrid"` or `"auto"`.
        layout: `"contiguous"`, or `"zigzag"`, which gives each rank the same work under a causal mask.
    """
    strategy, layout = _one_of("strategy", strategy, STRATEGIES), _one_of("layout", layout, LAYOUTS)
    ranks = Ranks.of(mesh)
    if mesh.ndim == 2 and strategy in ("ring", "ulysses"):
        raise InvalidArguments(f"strategy {strategy!r} takes a 1-D mesh; pass one, or use strategy 'hybrid'")
    if mesh.ndim == 1 and strategy == "hybrid":
        raise InvalidArguments(
            "strategy 'hybrid' takes a 2-D mesh; make one with the dimensions (ring, ulysses)"
        )
    names = mesh.mesh_dim_names or ("",)
    return ContextParallel(ranks, strategy, layout, ulysses_first="ulysses" in names[0].lower())


class ContextParallel:
    """What `context_parallel` returns. `split` and `gather` also work outside the block."""

    def __init__(self, ranks: Ranks, strategy: str, layout: str, ulysses_first: bool = False) -> None:
        self._ranks, self._strategy, self._layout = ranks, strategy, layout
        self._ulysses_first = ulysses_first

    def __enter__(self) -> "ContextParallel":
        state.interceptor = Sharding(self, outer=state.interceptor)
        checkpointing.enter_block(state.interceptor, bind_choice)
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        sharding: Any = state.interceptor
        state.interceptor = sharding.outer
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
        lengths = even_lengths(tensor.shape[dim], self._ranks.size, self._layout)
        return take(tensor, dim, spans_of(lengths, self._layout)[self._ranks.rank]).contiguous()

    @disable_dynamo
    def gather(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """The whole tensor, from each rank's slice. A slice's gradient is the sum of every rank's."""

        def describe() -> tuple[None, Any]:
            shape: list[Any] = list(tensor.shape)
            size, shape[dim] = shape[dim], "slice"
            trained = tensor.requires_grad and torch.is_grad_enabled()
            text = f"{tensor.dtype} ({', '.join(map(str, shape))}){' with a gradient' if trained else ''}"
            return None, [{"the set-up": f"a gather, {self._layout}", "the tensor to gather": text}, size]

        _, notes = self._ranks.together(describe)
        require_same([note[0] for note in notes])
        return self._ranks.gather(tensor, dim, spans_of([note[1] for note in notes], self._layout))

    def _attend(self, mark: CPAttention, arguments: Arguments, choice: Choice) -> Any:
        ranks = self._ranks
        call = agree(ranks, self._layout, mark, f"{self._strategy}, {self._layout}", arguments, choice)
        if mark.whole == "keys":
            result = strategies.attend_whole_keys(call, ranks, choice)
        else:
            result = strategies.attend(call, ranks, *self._groups(call.request, choice), choice)
        tensors: list[Any] = list(result if arguments.return_lse else result[:1])
        if isinstance(mark.whole_prefix, int) and mark.whole_prefix:
            tensors = [self._with_whole_prefix(x, mark.whole_prefix) for x in tensors]
        if choice.checks and checks.can_read_values(call.request):
            checks.check_output(tensors[0], execution.chain_of(choice).provider)
        if call.leading is not None:
            tensors = [x.reshape(*call.leading, *x.shape[2:]) for x in tensors]
        return tuple(tensors) if arguments.return_lse else tensors[0]

    def _groups(self, request: Request, choice: Choice) -> tuple[Group, Group]:
        """The ring's group and Ulysses'."""
        first, *rest = self._ranks.groups
        if rest:
            return (rest[0], first) if self._ulysses_first else (first, rest[0])
        auto = self._strategy == "auto"
        is_ring = strategies.prefers_ring(request, first.size, choice) if auto else self._strategy == "ring"
        return (first, ALONE) if is_ring else (ALONE, first)

    def _with_whole_prefix(self, result: torch.Tensor, prefix: int) -> torch.Tensor:
        """Each rank has attended for a share of the prefix, so that no work is repeated."""
        shares = even_ranges(prefix, self._ranks.size)
        share = len(shares[self._ranks.rank])
        own, rest = result.split([share, result.shape[2] - share], 2)
        return torch.cat([self._ranks.gather(own, 2, [joined([each]) for each in shares]), rest], 2)


@dataclass
class Tally:
    calls: int = 0


@dataclass(frozen=True, eq=False)
class Sharding:
    """The interceptor of one entry into a block. `outer` is the one to put back."""

    context: ContextParallel
    outer: Any = None
    mark: CPAttention = CPAttention()
    tally: Tally = field(default_factory=Tally)

    @disable_dynamo
    def __call__(self, arguments: Arguments, choice: Choice) -> Any:
        self.tally.calls += 1
        if self.mark.whole == "all" or self.context._ranks.size == 1:
            return execution.run(arguments, choice, execution.chain_of(choice))
        return self.context._attend(self.mark, arguments, choice)


def _one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    cleaned = str(value).strip().lower().replace("-", "").replace("_", "")
    if cleaned not in choices:
        raise InvalidArguments(f"{name}={value!r} is unknown; {suggest(cleaned, choices)}")
    return cleaned
