"""A call on slices as one operator, for `torch.compile`.

A trace knows only its own rank's lengths, so it can't hold the whole sequence's tensors. The operator runs
the eager call and keeps its autograd graph, for as long as the compiler keeps a ticket for it.
"""

import functools
import itertools
import weakref
from ast import literal_eval
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from attention_dispatch.compat.distributed_names import group_named
from attention_dispatch.compat.torch_names import assert_async, may_have_tangents, with_autograd
from attention_dispatch.compat.tracing import constant, fixed
from attention_dispatch.dispatch import execution
from attention_dispatch.dispatch.normalise import autocast_dtype, autocast_to
from attention_dispatch.dispatch.selection import sdpa_only_kind
from attention_dispatch.errors import AttentionError, UnsupportedCall
from attention_dispatch.parallel.attention import flat_masks, sharded
from attention_dispatch.parallel.attention.dropout import draw_seed
from attention_dispatch.parallel.attention.marks import CPAttention
from attention_dispatch.parallel.attention.sharded import Setup
from attention_dispatch.parallel.comm.agreement import IgnoresOrder
from attention_dispatch.parallel.comm.all_to_all import has_tokens_first
from attention_dispatch.parallel.comm.ranks import Ranks
from attention_dispatch.request import Arguments, has_tangent
from attention_dispatch.scope.chains import publish, published, resolve
from attention_dispatch.scope.state import Choice, state

_CAN_FIND_GROUPS = group_named is not None
_operator = functools.partial(torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
_graphs: dict[int, tuple[list[Any], list[Any]]] = {}  # By ticket: the edges of outputs, and of inputs.
_tickets = itertools.count(1)


class _Constants(NamedTuple):
    """They reach the operator as text. `trained` are places in its list of tensors."""

    chain: str
    ranks: str
    setup: tuple[Any, ...]
    whole: Any
    fallback: str
    checks: bool
    is_causal: bool
    enable_gqa: bool
    has_sinks: bool
    return_lse: bool
    mask_kinds: tuple[str, ...]
    trained: tuple[int, ...]


def can_trace(arguments: Arguments) -> bool:
    """An operator takes no function, and the result must have the query's leading dimensions."""
    query, key, value = arguments.query, arguments.key, arguments.value
    if not _CAN_FIND_GROUPS or arguments.score_mod is not None or sdpa_only_kind(arguments) is not None:
        return False
    numbers = arguments.dropout_p, arguments.scale, arguments.softcap
    if not all([x is None or isinstance(x, (int, float)) for x in numbers]):
        return False
    if not query.dim() == key.dim() == value.dim() >= 2 or not flat_masks.can_flatten(arguments.attn_mask):
        return False
    return all([query.shape[dim] >= x.shape[dim] for x in (key, value) for dim in range(query.dim() - 2)])


def attend(ranks: Ranks, setup: Setup, mark: CPAttention, arguments: Arguments, choice: Choice) -> Any:
    kinds: list[str]
    has_sinks, kinds, numbers = arguments.sinks is not None, [], [*mark.prefixes]
    tensors: list[Any] = [arguments.query, arguments.key, arguments.value]
    if (dtype := autocast_dtype(arguments.query)) is not None:
        tensors = [autocast_to(x, dtype) for x in tensors]
    tensors += [arguments.sinks] if has_sinks else []
    flat_masks.flatten(arguments.attn_mask, kinds, numbers, tensors)
    trained = [n for n, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled()]
    chain = execution.chain_of(choice)
    text = _as_text(
        chain.provider,
        tuple([(name, fixed(value)) for name, value in chain.options]),
        ranks.name,
        (setup.strategy, setup.layout, fixed(setup.sm_margin), setup.ulysses_first),
        *(mark.whole, choice.fallback, choice.checks, bool(arguments.is_causal), bool(arguments.enable_gqa)),
        *(has_sinks, bool(arguments.return_lse), tuple(kinds), tuple(trained)),
    )
    # Drawn in the graph, so that a recompute repeats it.
    seed = draw_seed(arguments.query.device) if arguments.dropout_p else None
    out, lse, ticket = _forward(
        tensors, seed, numbers, arguments.dropout_p, arguments.scale, arguments.softcap, text
    )
    if out.numel() == 0:  # The compiler would drop the call, for which the other ranks wait.
        assert_async(ticket, "a ticket is never 0")
    return (out, lse) if arguments.return_lse else out


@constant
def _as_text(provider: str, options: Any, *others: Any) -> str:
    return repr((publish(resolve(provider, dict(options))), *others))


@functools.lru_cache(256)
def _parsed(text: str) -> _Constants:
    return _Constants(*literal_eval(text))


def _run(tensors: list[Tensor], seed: Any, numbers: list[int], floats: Any, call: _Constants) -> list[Tensor]:
    rest, (whole_prefix, split_prefix, *of_mask) = iter(tensors[3:]), numbers
    (dropout_p, scale, softcap), sinks = floats, next(rest) if call.has_sinks else None
    mask = flat_masks.rebuilt(iter(call.mask_kinds), iter(of_mask), rest)
    settings = dropout_p, call.is_causal, scale, call.enable_gqa, softcap
    arguments = Arguments(tensors[0], tensors[1], tensors[2], mask, *settings, sinks, None, call.return_lse)
    chain = published(call.chain)
    choice = Choice(resolve(chain.provider, dict(chain.options)), call.fallback, call.checks)
    mark = CPAttention(whole=call.whole, whole_prefix=whole_prefix, split_prefix=split_prefix)
    if (tally := getattr(state.interceptor, "tally", None)) is not None:
        tally.calls += 1
    found = sharded.attend(Ranks.named(call.ranks), Setup(*call.setup), mark, arguments, choice, seed)
    return list(found) if call.return_lse else [found]


class _Saver(IgnoresOrder):
    """The compiler reuses the memory of an operator's inputs and outputs, so the graph may keep neither."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.lent, self.kept = {*map(_memory, inputs)}, set[int]()

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        tensor = tensor.clone() if _memory(tensor) in self.lent else tensor
        self.kept.add(_memory(tensor))
        return tensor


class _Entry(torch.autograd.Function):
    """Where the graph starts. Unlike a leaf, it does not hold the tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, needs_grad: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, None


@_operator("attention_dispatch::on_slices")
def _forward(
    tensors: list[Tensor],
    seed: Tensor | None,
    numbers: list[int],
    dropout_p: float,
    scale: float | None,
    softcap: float | None,
    text: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE or nothing, and the ticket."""
    call, inputs, saver = _parsed(text), [x.detach() for x in tensors], _Saver(tensors)
    ticket = torch.full((1,), number := next(_tickets), device="cpu")
    with with_autograd(), torch.set_grad_enabled(bool(call.trained)), saved_tensors_hooks(saver, lambda x: x):
        if may_have_tangents() and has_tangent(*tensors):  # torch would drop it without a word.
            raise UnsupportedCall("context parallelism has no forward-mode derivative; use a backward pass")
        for place in call.trained:
            inputs[place] = _Entry.apply(inputs[place], torch.empty(0, requires_grad=True))
        results = _run(inputs, seed, numbers, (dropout_p, scale, softcap), call)
        if call.trained:
            ends = [get_gradient_edge(x) if x.requires_grad else None for x in results]
            _graphs[number] = ends, [get_gradient_edge(inputs[place]) for place in call.trained]
            weakref.finalize(ticket.untyped_storage(), _graphs.pop, number)
    out, lse = _empty_results(tensors, call, "meta")
    taken = saver.lent | saver.kept
    lse = _as(lse, results[1], taken) if call.return_lse else torch.empty_like(lse, device=tensors[0].device)
    return _as(out, results[0], taken), lse, ticket


@_forward.register_fake
def _(tensors: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    ticket = torch.empty(1, dtype=torch.int64, device="cpu")
    return *_empty_results(tensors, _parsed(rest[-1]), tensors[0].device), ticket


@_operator("attention_dispatch::on_slices_backward")
def _backward(ticket: Tensor, grads: list[Tensor], sizes: list[int], forms: str) -> list[Tensor]:
    if int(ticket) not in _graphs:
        raise AttentionError("a compiled context-parallel call was moved by a hook on saved tensors; drop it")
    ends, starts = _graphs[int(ticket)]
    outputs, weights = zip(*[pair for pair in zip(ends, grads, strict=False) if pair[0]], strict=True)
    with with_autograd():
        found = torch.autograd.grad(outputs, starts, weights, retain_graph=True, allow_unused=True)
    taken, device = {*map(_memory, grads)}, grads[0].device
    return [
        torch.zeros_like(like, device=device) if grad is None else _as(like, grad, taken)
        for like, grad in zip(_empty_grads(sizes, forms, "meta"), found, strict=True)
    ]


# Other ranks wait for it, even where this one's gradients are empty.
torch.fx.has_side_effect(torch.ops.attention_dispatch.on_slices_backward.default)


@_backward.register_fake
def _(ticket: Tensor, grads: list[Tensor], sizes: list[int], forms: str) -> list[Tensor]:
    return _empty_grads(sizes, forms, grads[0].device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.trained = inputs[0], _parsed(inputs[-1]).trained
    trained = [tensors[place] for place in ctx.trained]
    ctx.count, ctx.sizes = len(tensors), [size for x in trained for size in x.shape]
    ctx.forms = repr(
        [(x.dim(), str(x.dtype).removeprefix("torch."), bool(has_tokens_first(x))) for x in trained]
    )
    ctx.save_for_backward(output[2])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> tuple[Any, ...]:
    found = _backward(ctx.saved_tensors[0], [grad_out, grad_lse], ctx.sizes, ctx.forms)
    grads = dict(zip(ctx.trained, found, strict=True))
    return [grads.get(place) for place in range(ctx.count)], None, None, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


def _empty_results(tensors: list[Tensor], call: _Constants, device: Any) -> tuple[Tensor, Tensor]:
    query, _, value, *_ = tensors
    rows, wide = query.shape[:-1], torch.promote_types(query.dtype, torch.float32)
    out = _empty((*rows, value.shape[-1]), query.dtype, has_tokens_first(query), device)
    return out, torch.empty(rows if call.return_lse else (0,), dtype=wide, device=device)


def _empty_grads(sizes: list[int], forms: str, device: Any) -> list[Tensor]:
    """`sizes` are their shapes end to end. `forms` has each one's rank, dtype and order."""
    rest = iter(sizes)
    return [
        _empty([*itertools.islice(rest, dims)], getattr(torch, dtype), tokens_first, device)
        for dims, dtype, tokens_first in _parsed_forms(forms)
    ]


_parsed_forms = functools.lru_cache(256)(literal_eval)


def _empty(shape: Any, dtype: torch.dtype, tokens_first: bool, device: Any) -> Tensor:
    order = (0, 2, 1, 3) if tokens_first else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype, device=device)


def _as(like: Tensor, tensor: Tensor, taken: set[int]) -> Tensor:
    """With the layout that the compiler was promised, in memory that is not `taken` and then is."""
    tensor, steps = tensor.detach(), zip(like.shape, like.stride(), tensor.stride(), strict=True)
    fits = tensor.dtype == like.dtype and all(size == 1 or wanted == own for size, wanted, own in steps)
    if not fits or tensor.storage_offset() or _memory(tensor) in taken:
        return torch.empty_like(like, device=tensor.device).copy_(tensor)
    taken.add(_memory(tensor))
    return tensor.as_strided(like.shape, like.stride())


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
