"""The masks of the cases. Each states what it keeps by its own index arithmetic."""

import itertools

import torch

from attention_dispatch import masks
from attention_dispatch.conformance.calls import CaseCall, Edit, parametrised
from attention_dispatch.masks.varlen import Alibi, Sequences, Vectors


def is_causal(call: CaseCall) -> None:
    call.arguments["is_causal"] = call.causal = True


def keys_without(call: CaseCall, *spans: tuple[int, int | None]) -> torch.Tensor:
    keep = torch.ones(call.batch, 1, 1, call.k_len, dtype=torch.bool, device=call.device)
    for start, stop in spans:
        keep[-1, ..., start:stop] = False
    return keep


def key_mask(*spans: tuple[int, int | None]) -> Edit:
    """A bool mask that hides these keys of the last batch row."""
    return lambda call: call.hide(keys_without(call, *spans))


def loud_hidden_keys(call: CaseCall) -> None:
    call.key[:, :, 200:] = call.value[:, :, 200:] = 3e4
    call.hide((call.indices()[1] < 200)[None, None])


@parametrised
def random_mask(call: CaseCall, *dims: int | None) -> None:
    """A bool mask, with size 1 where `dims` says so and the full size where it has None."""
    full = (*call.query.shape[:3], call.k_len)[-len(dims) :]
    call.hide(call.normal(*(dim or size for dim, size in zip(dims, full, strict=True))) > -0.5)


def all_true(call: CaseCall) -> None:
    call.hide(torch.ones(1, 1, call.q_len, call.k_len, dtype=torch.bool, device=call.device))


def empty_row(call: CaseCall) -> None:
    call.hide((call.normal(call.batch, 1, call.q_len, call.k_len) > -0.5) & (call.indices()[0] != 5))


def as_dense(call: CaseCall) -> None:
    """Passes what the edit before it kept as a bool tensor instead."""
    assert call.keep is not None
    call.arguments["attn_mask"] = call.keep.expand(call.batch, 1, call.q_len, call.k_len).clone()


@parametrised
def as_float(call: CaseCall, hidden: float | None) -> None:
    """Passes the bool tensor as 0 and `hidden` instead; None stands for the dtype's minimum."""
    keep = call.arguments["attn_mask"]
    low = torch.finfo(call.query.dtype).min if hidden is None else hidden
    call.arguments["attn_mask"] = call.query.new_zeros(keep.shape).masked_fill(~keep, low)


def first_tile_hidden(call: CaseCall) -> None:
    call.hide((call.indices()[1] >= 128).repeat(call.batch, 1, call.q_len, 1))


def bias(call: CaseCall) -> None:
    call.add_bias(call.normal(1, call.query.shape[1], call.q_len, call.k_len))


@parametrised
def low_bias(call: CaseCall, low: float) -> None:
    """A finite bias hides nothing from the first batch row, where every key has it."""
    bias = call.query.new_full((call.batch, 1, call.q_len, call.k_len), low)
    bias[1:, :, :, :200] = 0
    call.add_bias(bias)


def key_bias(call: CaseCall) -> None:
    call.add_bias(call.normal(call.batch, 1, 1, call.k_len))


@parametrised
def window(call: CaseCall, left: int, right: int = 0, *, bottom_right: bool = False) -> None:
    i, j = call.indices()
    i = i + (call.k_len - call.q_len if bottom_right else 0)
    mask = masks.sliding_window(left, right, align="bottom_right" if bottom_right else "top_left")
    call.hide((i - left <= j) & (j <= i + right), mask)


def causal_bottom_right(call: CaseCall) -> None:
    i, j = call.indices()
    call.hide(j <= i + call.k_len - call.q_len, masks.causal("bottom_right"))


def causal_bias_lower_right(call: CaseCall) -> None:
    from torch.nn.attention.bias import causal_lower_right  # Late, as below: it imports torch's compiler.

    i, j = call.indices()
    call.hide(j <= i + call.k_len - call.q_len, causal_lower_right(call.q_len, call.k_len))


def causal_bias_upper_left(call: CaseCall) -> None:
    from torch.nn.attention.bias import causal_upper_left

    i, j = call.indices()
    call.hide(j <= i, causal_upper_left(call.q_len, call.k_len))


def key_padding(call: CaseCall) -> None:
    keep = keys_without(call, (0, 140), (300, None))
    call.hide(keep, masks.key_padding(keep[:, 0, 0]))


def _by_id(call: CaseCall, ids: torch.Tensor) -> None:
    call.hide(ids[:, None, :, None] == ids[:, None, None, :], masks.documents(ids))


def documents(call: CaseCall) -> None:
    """Runs of 150 tokens in the first batch row, and of 300 in the second."""
    lengths = torch.arange(150, 150 * call.batch + 1, 150, device=call.device)
    _by_id(call, call.indices()[1] // lengths[:, None])


def triples(call: CaseCall) -> None:
    """Each row sees three keys, so that its weights and their gradients are large."""
    i, j = call.indices()
    call.hide((i // 3 == j // 3).repeat(call.batch, 1, 1, 1))


def scattered_documents(call: CaseCall) -> None:
    _by_id(call, (call.indices()[1] // 7 % 3).expand(call.batch, -1))


def packed(call: CaseCall) -> None:
    offsets = [0, 1, 130, 130, call.q_len]  # One run is empty.
    keep = torch.block_diag(*(torch.ones(b - a, b - a) for a, b in itertools.pairwise(offsets)))
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=call.device)
    call.hide(keep.to(call.device, torch.bool), masks.packed(cu_seqlens))


def _by_sequence(
    call: CaseCall, q_offsets: list[int], k_offsets: list[int], bottom_right: bool
) -> torch.Tensor:
    """Each key's distance after its query's diagonal, and NaN between sequences."""
    distances = torch.full((call.q_len, call.k_len), torch.nan, device=call.device)
    i, j = call.indices()
    for rows, keys in zip(itertools.pairwise(q_offsets), itertools.pairwise(k_offsets), strict=True):
        own = slice(*rows), slice(*keys)
        distances[own] = (j - keys[bottom_right] - (i - rows[bottom_right]))[own]
    return distances


def _offsets(call: CaseCall) -> tuple[list[int], list[int]]:
    """One sequence has more queries than keys, one no keys, and one more keys than queries."""
    return [0, 150, 160, call.q_len], [0, 70, 70, call.k_len]


@parametrised
def sequences(call: CaseCall, left: int | None, align: str) -> None:
    distances = _by_sequence(call, *_offsets(call), align == "bottom_right")
    offsets = [torch.tensor(x, device=call.device) for x in _offsets(call)]
    keep = (distances <= 0) & (distances >= -(call.k_len if left is None else left))
    call.hide(keep, masks.sequences(*offsets, window=(left, 0), align=align))


def alibi(call: CaseCall) -> None:
    """As a drop-in passes it, with slopes for each sequence."""
    distances, heads = _by_sequence(call, *_offsets(call), True), call.query.shape[1]
    slopes = torch.linspace(0.002, 0.2, 3 * heads, device=call.device).view(3, heads)
    offsets, key_offsets = (torch.tensor(x, dtype=torch.int32, device=call.device) for x in _offsets(call))
    mask = Sequences(Vectors(offsets, key_offsets), bottom_right=True, slopes=slopes)
    call.hide(~distances.isnan(), mask)
    call.arguments["score_mod"] = Alibi(mask, call.q_len, call.k_len)
    by_row = slopes[(call.indices()[0] >= offsets[1:]).sum(1)].T
    bias = -by_row[..., None].double() * distances.nan_to_num().abs()
    call.meaning["edit_scores"] = lambda scores: scores + bias


def cache_rows(call: CaseCall) -> None:
    """Causal within each row's own keys. The others are as loud as an uninitialised cache may be."""
    i, j = call.indices()
    starts, ends = torch.tensor([[0, 37], [call.k_len // 3, call.k_len - 5]], device=call.device)
    first, end = starts.view(-1, 1, 1, 1), ends.view(-1, 1, 1, 1)
    for x in (call.key, call.value):
        x.masked_fill_(((j < first) | (j >= end)).mT, 3e4)
    mask = masks.sequences(key_lengths=ends, key_starts=starts, window=(None, 0), align="bottom_right")
    call.hide((j >= first) & (j <= i + end - call.q_len), mask)


def prefix_lm(call: CaseCall) -> None:
    i, j = call.indices()
    lengths = torch.tensor([20, 170], device=call.device)
    call.hide((j < lengths.view(-1, 1, 1, 1)) | (j <= i), masks.prefix_lm(lengths))


def block_sparse(call: CaseCall) -> None:
    i, j = call.indices()
    blocks = call.normal(1, call.query.shape[1], call.q_len // 48 + 1, call.k_len // 48 + 1) > 0
    call.hide(blocks[:, :, i // 48, j // 48], masks.block_sparse(blocks, 48))


def window_or_first_keys(call: CaseCall) -> None:
    i, j = call.indices()
    first = (j < 4).expand(call.batch, -1)
    call.hide((i - 40 <= j) & (j <= i) | (j < 4), masks.sliding_window(40) | masks.key_padding(first))


def window_and_bias(call: CaseCall) -> None:
    bias(call)
    window(100, 20)(call)
    call.arguments["attn_mask"] &= call.meaning["bias"]


def _stripes(b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, k_idx: torch.Tensor) -> torch.Tensor:
    return (k_idx <= q_idx) & ((k_idx < 128) | ((q_idx - k_idx) % 3 == 0))


def block_mask(call: CaseCall) -> None:
    from torch.nn.attention.flex_attention import create_block_mask

    i, j = call.indices()
    mask = create_block_mask(_stripes, None, None, call.q_len, call.k_len, call.device)
    call.hide(_stripes(i, i, i, j), mask)
