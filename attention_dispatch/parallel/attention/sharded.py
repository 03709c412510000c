"""One attention call on this rank's slices, from its arguments to its result."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.dispatch import checks, execution
from attention_dispatch.parallel.attention import strategies
from attention_dispatch.parallel.attention.call import can_change, note_on, own_request, split_call, suits
from attention_dispatch.parallel.attention.dropout import own_seed
from attention_dispatch.parallel.attention.marks import CPAttention
from attention_dispatch.parallel.attention.same_mask import require_same_mask
from attention_dispatch.parallel.comm.agreement import Agreement, agreed, agreed_backward
from attention_dispatch.parallel.comm.group import ALONE, Group
from attention_dispatch.parallel.comm.layout import even_ranges, joined
from attention_dispatch.parallel.comm.ranks import Ranks
from attention_dispatch.request import Arguments, Request
from attention_dispatch.scope import recording
from attention_dispatch.scope.state import Choice


class Setup(NamedTuple):
    """`context_parallel`'s settings. With `ulysses_first`, a 2-D mesh is (ulysses, ring)."""

    strategy: str
    layout: str
    sm_margin: int
    ulysses_first: bool = False


def attend(
    ranks: Ranks,
    setup: Setup,
    mark: CPAttention,
    arguments: Arguments,
    choice: Choice,
    seed: Tensor | None = None,
) -> Any:
    """What `attention_dispatch` returns. `seed` is dropout's, if it is already drawn."""
    if mark.whole == "all" or ranks.size == 1:
        return execution.run(arguments, choice, execution.chain_of(choice))

    def describe() -> tuple[Any, Any]:
        request, leading = own_request(mark, arguments, choice)
        ring, ulysses = (ALONE, ALONE) if mark.whole else groups_for(ranks, setup, request, choice)
        text = f"{setup.strategy}, {setup.layout}, sm_margin={setup.sm_margin}"
        text += ", Ulysses first" if setup.ulysses_first else ""
        settings = strategies.Settings(
            choice._replace(checks=False) if choice.checks else choice,
            own_seed(seed, ranks.rank) if request.dropout_p else None,
            setup.sm_margin,
            not can_change(arguments.attn_mask),
        )
        note = note_on(request, arguments, choice, mark, text, ring.size)
        return (request, leading, ring, ulysses, settings), note

    def proceed(described: Any, agreement: Agreement) -> Any:
        request, leading, ring, ulysses, settings = described
        call = split_call(ranks, setup.layout, mark, request, arguments, agreement)
        if mark.whole == "keys":
            result = strategies.attend_whole_keys(call, ranks, settings)
        else:
            result = strategies.attend(call, ranks, ring, ulysses, settings)
        tensors: list[Any] = list(result if arguments.return_lse else result[:1])
        if mark.whole_prefix:
            tensors = [_with_whole_prefix(ranks, x, mark.prefixes[0]) for x in tensors]
        return tensors, request, leading, call.mask_is_split

    def may_guess(guess: Agreement) -> bool:
        return not recording.active and suits(arguments, guess)  # Observers would see a run in vain.

    device = getattr(arguments.query, "device", None)
    tensors, request, leading, mask_is_split = agreed(ranks, device, describe, proceed, may_guess)
    if arguments.attn_mask is not None and not mask_is_split:
        require_same_mask(ranks, arguments.attn_mask, request.device)
    tensors = agreed_backward(ranks, tensors)
    if choice.checks and checks.can_read_values(request):
        checks.check_output(tensors[0], execution.chain_of(choice).provider)
    if leading is not None:
        tensors = [x.reshape(*leading, *x.shape[2:]) for x in tensors]
    return tuple(tensors) if arguments.return_lse else tensors[0]


def groups_for(ranks: Ranks, setup: Setup, request: Request, choice: Choice) -> tuple[Group, Group]:
    """The ring's group and Ulysses'."""
    first, *rest = ranks.groups
    if rest:
        return (rest[0], first) if setup.ulysses_first else (first, rest[0])
    if setup.strategy == "auto":
        ring_size = strategies.ring_size_for_auto(request, first.size, choice)
    else:
        ring_size = first.size if setup.strategy == "ring" else 1
    if ring_size == 1:
        return ALONE, first
    return (first, ALONE) if ring_size == first.size else first.divided(first.size // ring_size)


def _with_whole_prefix(ranks: Ranks, result: Tensor, prefix: int) -> Tensor:
    """Each rank has attended for a share of the prefix, so that no work is repeated."""
    shares = even_ranges(prefix, ranks.size)
    share = len(shares[ranks.rank])
    own, rest = result.split([share, result.shape[2] - share], 2)
    return torch.cat([ranks.gather(own, 2, [joined([each]) for each in shares]), rest], 2)
