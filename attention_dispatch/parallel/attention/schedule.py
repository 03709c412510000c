"""What a ring rank computes at each step, and on which provider. At step `s`, rank `r` has `r - s`'s keys."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attention_dispatch.backends.lowering.flex_mods import holds_parameters
from attention_dispatch.dispatch import execution
from attention_dispatch.errors import UnsupportedCall
from attention_dispatch.parallel.attention.blocks import Block, visible_blocks
from attention_dispatch.parallel.attention.masking import Masking, shows_anything
from attention_dispatch.parallel.comm.group import Group
from attention_dispatch.parallel.comm.layout import Spans, length, narrowed
from attention_dispatch.request import Request
from attention_dispatch.scope.chains import Step
from attention_dispatch.scope.state import Choice


class Task(NamedTuple):
    """A block with its global positions."""

    block: Block
    rows: Spans
    keys: Spans

    def request(self, whole: Request, masking: Masking, query: Tensor, key: Tensor, value: Tensor) -> Request:
        rows, keys, band = self.block
        qkv = {"query": part(query, rows), "key": part(key, keys), "value": part(value, keys)}
        return masking.applied(whole, self.rows, self.keys, band, **qkv, sinks=None, return_lse=True)


Schedule = list[list[tuple[Task, Step]]]


def part(tensor: Tensor, rows: slice) -> Tensor:
    return tensor if rows.stop - rows.start == tensor.shape[2] else tensor[:, :, rows]


def plan(
    group: Group, request: Request, masking: Masking, rows: Spans, k_spans: Sequence[Spans], choice: Choice
) -> Schedule:
    """Providers are chosen here, while they can still see that gradients will be asked of them."""
    schedule: Schedule = [[] for _ in range(group.size)]
    if request.heads == 0:
        return schedule
    if holds_parameters(replace(request, score_mod=masking.score_mod)):
        raise UnsupportedCall(
            "the ring can't give gradients to tensors that score_mod captures; "
            "use strategy='ulysses', or pass them as a float attn_mask"
        )
    candidates = []
    for step in range(group.size):
        keys = k_spans[(group.rank - step) % group.size]
        for block in visible_blocks(masking.band, rows, keys):
            candidates.append((step, Task(block, narrowed(rows, block.rows), narrowed(keys, block.keys))))

    # Choosing reads no values, so the other ranks' keys need not be here yet.
    longest = max(map(length, k_spans))
    key, value = (
        x
        if x.shape[2] == longest
        else x.new_empty((*x.shape[:2], longest, x.shape[3])).requires_grad_(x.requires_grad)
        for x in (request.key, request.value)
    )
    requests = [task.request(request, masking, request.query, key, value) for _, task in candidates]
    shown = [True] * len(requests)
    if masking.has_tensors and requests:
        shown = torch.stack([shows_anything(each) for each in requests]).tolist()  # One wait for the device.
    for (step, task), each, is_shown in zip(candidates, requests, shown, strict=True):
        if is_shown:
            schedule[step].append((task, execution.choose(each, choice)))
    return schedule
