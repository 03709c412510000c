"""One-block `BlockMask`s that show keys up to `reach` past the diagonal, and read it in every way."""

import functools
import types

import torch
from torch.nn.attention.flex_attention import and_masks, create_block_mask

LENGTH = 64
GLOBAL_REACH = 0
CHANGES = [
    "int",
    "rebound tensor",
    "in place",
    "new data",
    "global",
    "attribute",
    "dict",
    "method",
    "partial",
]
CHANGES += [
    "inner function",
    "function attribute",
    "default",
    "derived",
    "unpacked",
    "size",
    "branch",
    "rank",
]
UNTRACEABLE = ["rank"]


def keep_within(reach):
    return torch.ones(LENGTH, LENGTH).tril(reach).bool()


def changing(change, device):
    """Returns (block_mask, set_reach). Only the one thing that `change` names carries the reach."""
    number, rebound, table = 0, torch.tensor(0, device=device), torch.zeros(0)
    edited, swapped, pair = rebound.clone(), rebound.clone(), torch.zeros(2, device=device)
    box, entries = types.SimpleNamespace(reach=0), {"reach": [0]}

    class Layer:
        def mask_mod(self, b, h, i, j):
            return j <= i + self.reach

    def marked(b, h, i, j):
        return j <= i + marked.reach

    def defaulted(b, h, i, j, reach=0):
        return j <= i + reach

    def unpacked(b, h, i, j):
        _, reach = pair
        return j <= i + reach

    layer = Layer()

    def set_reach(reach):
        nonlocal number, rebound, table
        global GLOBAL_REACH
        number = GLOBAL_REACH = box.reach = entries["reach"][0] = layer.reach = marked.reach = reach
        rebound = torch.tensor(reach, device=device)
        edited.fill_(reach)
        swapped.data = rebound.clone()
        pair[1] = reach
        table.resize_(reach)
        defaulted.__defaults__ = (reach,)

    set_reach(1)
    mask_mod = {
        "int": lambda b, h, i, j: j <= i + number,
        "rebound tensor": lambda b, h, i, j: j <= i + rebound,
        "in place": lambda b, h, i, j: j <= i + edited,
        "new data": lambda b, h, i, j: j <= i + swapped,
        "global": lambda b, h, i, j: j <= i + GLOBAL_REACH,
        "attribute": lambda b, h, i, j: j <= i + box.reach,
        "dict": lambda b, h, i, j: j <= i + entries["reach"][0],
        "method": layer.mask_mod,
        "partial": functools.partial(lambda box, b, h, i, j: j <= i + box.reach, box),
        "inner function": and_masks(lambda b, h, i, j: j >= 0, lambda b, h, i, j: j <= i + number),
        "function attribute": marked,
        "default": defaulted,
        "derived": lambda b, h, i, j: torch.le(j, other=i + (edited.to(i.device) * 2) // 2),
        "unpacked": unpacked,
        "size": lambda b, h, i, j: j <= i + table.shape[0],
        "branch": lambda b, h, i, j: j <= i + 3 if number == 3 else j - 20 <= i,
        "rank": lambda b, h, i, j: j <= i + number if i.dim() == 0 else j < 0,
    }[change]
    block_mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, LENGTH, LENGTH, device)
    block_mask.mask_mod = mask_mod
    return block_mask, set_reach
