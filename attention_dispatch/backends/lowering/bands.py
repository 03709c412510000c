"""Any band as bottom-right windows over slices, so that no query is left without a key."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from attention_dispatch.backends.lowering.call import Answer, Attend, LibraryCall, Window
from attention_dispatch.backends.lowering.tensors import nothing_seen
from attention_dispatch.masks.band import Band


class Piece(NamedTuple):
    q_start: int
    q_stop: int
    k_start: int
    k_stop: int
    window: Window | None


def pieces(band: Band, q_len: int, k_len: int) -> list[Piece]:
    """Up to three adjoining ranges of queries. Queries outside them see nothing."""
    lower, upper = band.bounds(q_len, k_len)
    first, last = max(0, -upper), min(q_len, k_len - lower)
    if lower > upper or first >= last:
        return []

    def piece(start: int, stop: int) -> Piece:
        k_start, k_stop = max(0, start + lower), min(k_len, stop + upper)
        left = k_stop - stop - lower if stop - 1 + lower > k_start else None
        right = min(upper + stop - k_stop, stop - start - 1)
        hides_nothing = left is None and right == stop - start - 1
        return Piece(start, stop, k_start, k_stop, None if hides_nothing else Window(left, right))

    whole = piece(first, last)
    window = whole.window
    if window is None or window.right == 0:
        return [whole]
    # FlashAttention 2 forgets a right side as long as the keys, and many builds have no windows at all.
    if window.left is not None and window.right < whole.k_stop - whole.k_start:
        return [whole]
    sees_last_key = min(max(k_len - upper, first), last)
    misses_first_key = min(max(1 - lower, sees_last_key), last)
    ranges = (first, sees_last_key), (sees_last_key, misses_first_key), (misses_first_key, last)
    return [piece(start, stop) for start, stop in ranges if start < stop]


def needs(band: Band, q_len: int, k_len: int) -> set[str]:
    """The features that `attend_band` calls on."""
    if band.is_open:
        return {"open"}
    needed = set()
    for piece in pieces(band, q_len, k_len):
        if piece.window is None:
            needed.add("open")
            continue
        needed.add("causal" if piece.window.left is None else "window")
        if piece.window.right > 0:
            needed.add("two_sided")
        if piece.q_stop - piece.q_start != piece.k_stop - piece.k_start:
            needed.add("offset")
    return needed


def attend_band(attend: Attend, call: LibraryCall, band: Band) -> Answer:
    if band.is_open:
        return attend(call)
    q_len, k_len = call.query.shape[1], call.key.shape[1]
    parts = pieces(band, q_len, k_len)
    if not parts:
        return nothing_seen(call)
    if parts[0][:4] == (0, q_len, 0, k_len):
        return attend(call._replace(window=parts[0].window))
    answers = []
    for q_start, q_stop, k_start, k_stop, window in parts:
        query = call.query[:, q_start:q_stop]
        key, value = call.key[:, k_start:k_stop], call.value[:, k_start:k_stop]
        answers.append(attend(call._replace(query=query, key=key, value=value, window=window)))
    before, after = parts[0].q_start, q_len - parts[-1].q_stop
    out = answers[0][0] if len(answers) == 1 else torch.cat([out for out, _ in answers], 1)
    if before or after:
        out = F.pad(out, (0, 0, 0, 0, before, after))
    if not call.want_lse:
        return out, None
    lse = torch.cat([lse for _, lse in answers if lse is not None], 2)
    return out, F.pad(lse, (before, after), value=-math.inf)
