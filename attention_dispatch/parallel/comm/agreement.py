"""How ranks agree on a call without waiting for each other.

A rank can't tell from its own slice that a call is an earlier one, as only another's length may have changed.
So each sends a hash of its call ahead of the data, and all start on the call that their common history
predicts. They read the hashes once that work is queued. A rank that has another call sends zeros, so sizes
always match, and then all drop the result and start again.

A backward sends its call's number ahead in the same way. The numbers are read when the whole pass is queued.
"""

import hashlib
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from attention_dispatch.compat.autograd_engine import after_backward
from attention_dispatch.compat.distributed_names import saving_hook
from attention_dispatch.compat.torch_names import dispatch_mode_count
from attention_dispatch.parallel.comm.ranks import Ranks, attempted

Value = TypeVar("Value")
Outcome = TypeVar("Outcome")

_HASH_BYTES, _STATE_BYTES = 12, 4
_MOST_AGREEMENTS = 256  # A byte numbers each.
_LONGEST_MATCH = 512  # Calls: those of a deep model's training step.


@dataclass
class Agreement:
    """One call, by every rank's note. `kept` is for whatever follows from those.

    A call's transfers must follow from the notes too, unless it says that it `varies`. Only if it does, or
    `is_new`, may it wait for the other ranks.
    """

    hashes: tuple[bytes, ...]
    notes: list[Any]
    is_new: bool = True
    varies: bool = False
    transfers: list[tuple[Any, ...]] = field(default_factory=list)
    kept: dict[str, Any] = field(default_factory=dict)


class IgnoresOrder:
    """A hook on saved tensors that does not mind being shown some more."""


class History:
    """The same on every rank."""

    def __init__(self) -> None:
        self.agreements: list[Agreement] = []
        self.numbers: dict[tuple[bytes, ...], int] = {}
        self.calls = b""
        self.count = 0

    def add(self, agreement: Agreement) -> None:
        if agreement.hashes not in self.numbers:
            if len(self.agreements) == _MOST_AGREEMENTS:
                self.agreements, self.numbers, self.calls = [], {}, b""
            self.numbers[agreement.hashes] = len(self.agreements)
            self.agreements.append(agreement)
        self.calls = self.calls[-4 * _LONGEST_MATCH :] + bytes([self.numbers[agreement.hashes]])
        self.count += 1

    def predicted(self) -> Agreement | None:
        """What followed when the latest calls were last made, or else the latest again."""
        calls, size = self.calls, _LONGEST_MATCH
        while size:
            if (start := calls.rfind(calls[-size:], 0, len(calls) - 1)) >= 0 and size < len(calls):
                return self.agreements[calls[start + size]]
            size //= 2
        return self.agreements[calls[-1]] if calls else None


_histories: WeakKeyDictionary[Any, dict[str, History]] = WeakKeyDictionary()


def history_of(ranks: Ranks) -> History:
    by_mesh = _histories.setdefault(ranks.groups[0].process_group or ranks, {})
    return by_mesh.get(ranks.name) or by_mesh.setdefault(ranks.name, History())


def agreed(
    ranks: Ranks,
    device: torch.device | None,
    describe: Callable[[], tuple[Value, Any]],
    proceed: Callable[[Value, Agreement], Outcome],
    may_guess: Callable[[Agreement], bool] = lambda guess: True,
) -> Outcome:
    """`describe` gives a value and this rank's note. If it fails on one rank, this raises on all.

    `proceed` makes the call. It may first be run in vain, on zeros from other ranks, but only where
    `may_guess` allows: that run must not fail, though the other ranks' lengths may be wrong.
    """
    history, (value, report, error) = history_of(ranks), attempted(describe)
    own = hashlib.blake2b(repr(report).encode(), digest_size=_HASH_BYTES).digest()
    state = zlib.crc32(history.calls).to_bytes(_STATE_BYTES, "little")
    read = ranks.post(own + state, device)

    guess = history.predicted()
    if guess is not None and guess.varies:
        guess = None
    if guess and guess.hashes[ranks.rank] == own and _may_run_in_vain() and may_guess(guess):
        outcome = proceed(value, guess)
        if (hashes := _hashes(read(), state)) == guess.hashes:
            history.add(guess)
            return outcome
        del outcome
    else:
        hashes = _hashes(read(), state)
        if guess and hashes != guess.hashes and set(enumerate(hashes)) & set(enumerate(guess.hashes)):
            for index, where, sent, received in guess.transfers:
                zeros = torch.zeros(sum(sent), dtype=torch.uint8, device=where)
                ranks.groups[index].exchange(zeros, sent, received).wait()

    if hashes in history.numbers:
        history.add(agreement := history.agreements[history.numbers[hashes]])
        return proceed(value, agreement)
    agreement = Agreement(hashes, ranks.share_report(report, error, device))
    for index, group in enumerate(ranks.groups):
        group.on_start = partial(lambda *transfer: agreement.transfers.append(transfer), index)
    try:
        outcome = proceed(value, agreement)
    finally:
        for group in ranks.groups:
            group.on_start = None
    agreement.is_new = False
    history.add(agreement)
    return outcome


def agreed_backward(ranks: Ranks, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """The latest call's results, whose backward raises unless every rank is in that call's."""
    if not torch.is_grad_enabled() or not any([x.requires_grad for x in results]):
        return tuple(results)
    return _Announced.apply(ranks, history_of(ranks).count, *results)


class _Announced(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Ranks, number: int, *results: Tensor) -> Any:
        ctx.call = ranks, number, results[0].device
        ctx.save_for_backward(torch.empty(0))  # So that on every rank a checkpoint's recompute comes first.
        ctx.set_materialize_grads(False)
        outputs = tuple([x.detach() for x in results])  # Autograd lets nobody write to a view.
        ctx.mark_non_differentiable(
            *[y for x, y in zip(results, outputs, strict=True) if not x.requires_grad]
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        _, (ranks, number, device) = ctx.saved_tensors, ctx.call
        # As long as a forward's note, so that a rank which has left this backward out finds it out of step.
        note = number.to_bytes(_HASH_BYTES, "little") + b"back"
        read = ranks.post(note, device)

        def compare() -> None:
            if read() != note * ranks.size:
                raise dist.DistError(
                    "context parallelism: the ranks ran the backward of different calls, so these gradients "
                    "are wrong; on each rank, use every call's result and run backward passes in one order"
                )

        after_backward(compare)
        return None, None, *grads


def _may_run_in_vain() -> bool:
    """A checkpoint would take that run's tensors, or its operators, for the real ones."""
    hook = saving_hook()
    return (hook is None or isinstance(hook, IgnoresOrder)) and not dispatch_mode_count()


def _hashes(notes: bytes, state: bytes) -> tuple[bytes, ...]:
    step = _HASH_BYTES + _STATE_BYTES
    starts = range(0, len(notes), step)
    if any([notes[start + _HASH_BYTES : start + step] != state for start in starts]):
        raise dist.DistError(
            "context parallelism: the ranks are out of step, as after an error or a backward that only "
            "some of them met; start the job again"
        )
    return tuple([notes[start : start + _HASH_BYTES] for start in starts])
