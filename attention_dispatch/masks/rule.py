"""A structured mask as a few vectors, linear in length, from which a kernel can tell any score's fate."""

from typing import NamedTuple

import torch
from torch import Tensor

from attention_dispatch.masks.base import AllOf, AnyOf, Mask
from attention_dispatch.masks.kinds import AtPositions
from attention_dispatch.masks.tensors import Test, look_up

_MAX_TESTS = 24  # Multiplying out many `|` under `&` grows exponentially.

Terms = list[list[Test]]


class Rule(NamedTuple):
    """A score is kept if it passes every test of some term. Term `n` has `term_sizes[n]` tests.

    Each test is three contiguous `tensors`. `(low, high, marks)` passes when `low[b, h, i] <= marks[b, j] <=
    high[b, h, i]`, and `(table, rows, keys)` when `table[rows[b, h, i] + keys[b, j]]`. A table is flat and
    bool; the others are int64, with the mask's own batch size and head count.
    """

    term_sizes: list[int]
    tensors: list[Tensor]

    def to_dense(self) -> Tensor:
        tensors, keep = iter(self.tensors), torch.tensor(False)
        for size in self.term_sizes:
            term = torch.tensor(True)
            for _ in range(size):
                first, by_row, by_key = next(tensors), next(tensors)[..., None], next(tensors)[:, None, None]
                is_table = first.dtype == torch.bool
                term = term & (
                    first[by_row + by_key] if is_table else (first[..., None] <= by_key) & (by_key <= by_row)
                )
            keep = keep | term
        return keep


def rule_of(mask: Mask, q_len: int, k_len: int, device: torch.device) -> Rule | None:
    """None for a mask that only its own `keeps` can evaluate, such as flex's."""
    terms = _terms(mask, torch.arange(q_len, device=device), torch.arange(k_len, device=device), q_len, k_len)
    if terms is None:
        return None
    row_shape, key_shape = (mask.batch, mask.heads, q_len), (mask.batch, k_len)
    tensors = []
    for term in terms:
        for first, by_row, by_key in term:
            first = first if first.dtype == torch.bool else _filled(first, row_shape)
            tensors += [first, _filled(by_row, row_shape), _filled(by_key, key_shape)]
    return Rule([len(term) for term in terms], tensors)


def _filled(vector: Tensor, shape: tuple[int, ...]) -> Tensor:
    return vector.long().expand(shape).contiguous()


def _terms(mask: Mask, q_idx: Tensor, k_idx: Tensor, q_len: int, k_len: int) -> Terms | None:
    if isinstance(mask, (AllOf, AnyOf)):
        terms: Terms = [[]] if isinstance(mask, AllOf) else []
        for part in mask.parts:
            own = _terms(part, q_idx, k_idx, q_len, k_len)
            if own is None:
                return None
            terms = [a + b for a in terms for b in own] if isinstance(mask, AllOf) else terms + own
            if sum([len(term) for term in terms]) > _MAX_TESTS:
                return None
        return terms
    if isinstance(mask, AtPositions):
        q_at, k_at = look_up(mask.q_positions, q_idx), look_up(mask.k_positions, k_idx)
        q_in, k_in = q_at.clamp(0, mask.whole_q_len - 1), k_at.clamp(0, mask.whole_k_len - 1)
        whole = _terms(mask.mask, q_in, k_in, mask.whole_q_len, mask.whole_k_len)
        no_padding = (torch.ones_like(q_at), q_at == q_in, k_at == k_in)
        return None if whole is None else [[*term, no_padding] for term in whole]
    test = mask.as_test(q_idx, k_idx, q_len, k_len)
    return None if test is None else [[test]]
