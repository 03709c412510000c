"""What a ring rank computes at each step, and on which provider. At step `s`, rank `r` has `r - s`'s keys.

Its providers and prepared kernels are kept with the agreement, by the plan of an ordinary call on the same
tensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.flex_mods import holds_parameters, one_score
from attention_dispatch.compat.torch_names import may_have_tangents
from attention_dispatch.dispatch import execution
from attention_dispatch.dispatch.selection import Selection
from attention_dispatch.dispatch.signature import find_plan
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.masks.band import CAUSAL
from attention_dispatch.parallel.attention.blocks import Block, visible_blocks
from attention_dispatch.parallel.attention.masking import Masking, shows_anything
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, length, narrowed
from attention_dispatch.request import Arguments, Attend, Differentiate, Request, has_tangent
from attention_dispatch.scope import recording
from attention_dispatch.scope.chains import Step
from attention_dispatch.scope.state import Choice


class Task(NamedTuple):
    """A block with its global positions."""

    block: Block
    rows: Spans
    keys: Spans

    def tensors(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, keys, _ = self.block
        if keys.stop - keys.start < key.shape[2]:
            key, value = key[:, :, keys], value[:, :, keys]
        return part(query, rows), key, value

    def request(self, whole: Request, masking: Masking, *qkv: Tensor, sm_margin: int = 0) -> Request:
        query, key, value = self.tensors(*qkv)
        own = {"query": query, "key": key, "value": value, "sinks": None, "sm_margin": sm_margin}
        return masking.applied(whole, self.rows, self.keys, self.block.band, **own, return_lse=True)


@dataclass
class Piece:
    """A task on its provider. If it `lasts`, later calls bring the same layouts, and no mask but the band."""

    task: Task
    provider: Step
    lasts: bool = False
    attend: Attend | None = None
    differentiate: Differentiate | None = None
    takes_all: bool = False  # Of the queries and keys, so that `attend` needs no slices.

    def forward(self, whole: Request, masking: Masking, *qkv: Tensor, sm_margin: int) -> Any:
        if self.attend is not None:
            return self.attend(*(qkv if self.takes_all else self.task.tensors(*qkv)), None, None, None, None)
        request = self.task.request(whole, masking, *qkv, sm_margin=sm_margin)
        if not self.lasts or (prepared := self.provider.prepare(request)) is None:
            return execution.run_step(self.provider, request)
        self.attend, self.takes_all = prepared.attend, request.query is qkv[0] and request.key is qkv[1]
        return prepared.attend(*request.tensors)

    def backward(
        self, whole: Request, masking: Masking, *qkv: Tensor, sm_margin: int
    ) -> Differentiate | None:
        """The provider's backward alone, if it has one."""
        if self.differentiate is not None:
            return self.differentiate
        prepare = getattr(self.provider.adapter, "plan_backward", None)
        if prepare is None:
            return None
        found = prepare(self.task.request(whole, masking, *qkv, sm_margin=sm_margin), self.provider.options)
        self.differentiate = found if self.lasts else None
        return found


class Schedule(NamedTuple):
    """`tasks` are those that the mask shows, by step. `steps` hold for as long as `selection` is found."""

    tasks: list[tuple[int, Task]]
    steps: list[list[Piece]]
    selection: Selection | None = None


def part(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows.stop - rows.start == tensor.shape[2] else tensor[:, :, rows]


def as_arguments(request: Request) -> Arguments:
    """Of a request whose only mask, if any, is the causal one."""
    is_causal, has_groups = request.band == CAUSAL, request.heads != request.kv_heads
    settings = request.dropout_p, is_causal, request.scale, has_groups, request.softcap
    return Arguments._make(
        (*request.qkv, None, *settings, request.sinks, request.score_mod, request.return_lse)
    )


def plan(
    group: Group,
    request: Request,
    masking: Masking,
    rows: Spans,
    k_spans: Sequence[Spans],
    choice: Choice,
    earlier: Schedule | None,
) -> Schedule:
    """Providers are chosen here, while they can still see that gradients will be asked of them.

    `earlier` is that of a call with the same sizes and mask.
    """
    steps: list[list[Piece]] = [[] for _ in range(group.size)]
    if request.heads == 0:
        return Schedule([], steps)
    if masking.score_mod and holds_parameters(replace(request, score_mod=masking.score_mod)):
        raise UnsupportedCall(
            "the ring can't give gradients to tensors that score_mod captures; "
            "use strategy='ulysses', or pass them as a float attn_mask"
        )
    # Autograd sees only the ring's arguments, so it would drop such a tangent.
    if (
        masking.score_mod
        and may_have_tangents()
        and has_tangent(one_score(masking.score_mod, request.device))
    ):
        raise UnsupportedCall(
            "the ring has no forward-mode derivative, and score_mod captures a tensor with a tangent; "
            "detach it, or use a backward pass"
        )
    selection = None if earlier is None else _selection(request, masking, choice)
    if earlier is not None and selection is not None and selection is earlier.selection:
        return earlier
    tasks = _tasks(group, masking, rows, k_spans) if earlier is None else earlier.tasks

    # Choosing reads no values, so the other ranks' keys need not be here yet.
    longest = max(map(length, k_spans))
    key, value = (
        x
        if x.shape[2] == longest
        else x.new_empty((*x.shape[:2], longest, x.shape[3])).requires_grad_(x.requires_grad)
        for x in (request.key, request.value)
    )
    requests = [task.request(request, masking, request.query, key, value) for _, task in tasks]
    if earlier is None and masking.has_tensors and requests:
        shown = torch.stack([shows_anything(each) for each in requests]).tolist()  # One wait for the device.
        tasks, requests = [*compress(tasks, shown)], [*compress(requests, shown)]
    providers = [execution.choose(each, choice) for each in requests]
    if selection is not None and any(each is not selection.step for each in providers):
        selection = None
    for (step, task), provider in zip(tasks, providers, strict=True):
        steps[step].append(Piece(task, provider, lasts=selection is not None))
    return Schedule(tasks, steps, selection)


def _tasks(group: Group, masking: Masking, rows: Spans, k_spans: Sequence[Spans]) -> list[tuple[int, Task]]:
    tasks = []
    for step in range(group.size):
        keys = k_spans[(group.rank - step) % group.size]
        for block in visible_blocks(masking.band, rows, keys):
            tasks.append((step, Task(block, narrowed(rows, block.rows), narrowed(keys, block.keys))))
    return tasks


def _selection(request: Request, masking: Masking, choice: Choice) -> Selection | None:
    """That of an ordinary call on this rank's tensors: one object, until what planning reads changes.

    None if there is anything to tell of each block.
    """
    if masking.has_tensors or masking.score_mod or request.is_empty or recording.active or recording.meter:
        return None
    arguments = as_arguments(request)._replace(sinks=None, return_lse=True)
    selection = find_plan(arguments, execution.chain_of(choice))[0].selection
    return selection if selection.lasts and not (selection.fell_back or selection.failed) else None
