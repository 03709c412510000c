"""Seeded structured masks, each with its meaning as a dense tensor that is built without the package."""

import torch

from attention_dispatch import masks

KINDS = ["causal", "window", "key_padding", "documents", "scattered", "packed", "prefix_lm", "block_sparse"]
KINDS += ["dense", "sequences"]


def _runs(draw, length, runs):
    return torch.tensor([0, *sorted(draw.randint(0, length) for _ in range(runs - 1)), length])


def _run_of(offsets, length):
    return (torch.arange(length)[:, None] >= offsets[1:]).sum(1)


def _sequences(draw, batch, q_len, k_len, align, device):
    """Packed or one a row, with any of the used lengths."""
    is_packed, window = draw.random() < 0.6, [draw.choice([None, 0, draw.randint(1, 200)]) for _ in "lr"]
    count = 4 if is_packed else batch
    offsets = [_runs(draw, draw.choice([length, length * 3 // 4]), count) for length in (q_len, k_len)]
    used = {
        name: torch.tensor([draw.randint(0, most) for _ in range(count)])
        for name, most in (("lengths", q_len), ("key_lengths", k_len), ("key_starts", k_len // 4))
        if draw.random() < 0.4
    }
    keep = torch.zeros(1 if is_packed or not used else batch, 1, q_len, k_len, dtype=torch.bool)
    for n in range(count if is_packed else len(keep)):
        whole = (slice(*x[n : n + 2].tolist()) if is_packed else slice(None) for x in offsets)
        own = keep[(0 if is_packed else n, 0, *whole)]
        rows, end, start = (
            int(used[x][n]) if x in used else None for x in ("lengths", "key_lengths", "key_starts")
        )
        own = own[:rows, start:end]
        shift = own.shape[1] - own.shape[0] if align == "bottom_right" else 0
        own.fill_(True).triu_(-q_len if window[0] is None else shift - window[0])
        own.tril_(k_len if window[1] is None else shift + window[1])
    offsets, used = (
        [x.to(device) for x in offsets if is_packed],
        {name: x.to(device) for name, x in used.items()},
    )
    return masks.sequences(*offsets, **used, window=window, align=align), keep


def example(kind, draw, batch, heads, q_len, k_len, device="cpu"):
    """Returns (mask, keep). The mask's tensors are on `device`, and `keep` is on the CPU."""
    i, j = torch.arange(q_len)[:, None], torch.arange(k_len)
    batch, heads = draw.choice([1, batch]), draw.choice([1, heads])
    align = draw.choice(["top_left", "bottom_right"])
    moved = i + (k_len - q_len) * (align == "bottom_right")
    if kind == "causal":
        mask, keep = masks.causal(align), j <= moved
    elif kind == "window":
        left, right = draw.randint(0, k_len), draw.choice([0, 5, 70])
        mask, keep = (
            masks.sliding_window(left, right, align=align),
            (moved - left <= j) & (j <= moved + right),
        )
    elif kind == "key_padding":
        starts = torch.randint(k_len, (batch, 1))
        keys = (j < starts) | (j >= starts + k_len // 2)
        mask, keep = masks.key_padding(keys.to(device)), keys[:, None, None]
    elif kind in ("documents", "scattered"):
        ids, key_ids = (
            torch.stack([_run_of(_runs(draw, length, 3), length) for _ in range(batch)])
            if kind == "documents"
            else torch.randint(-2, 2, (batch, length)) << 33
            for length in (q_len, k_len)
        )
        mask = masks.documents(ids.to(device), key_ids.to(device))
        keep = ids[:, None, :, None] == key_ids[:, None, None]
    elif kind == "packed":
        offsets, key_offsets = _runs(draw, q_len, 4), _runs(draw, k_len, 4)
        mask = masks.packed(offsets.to(device), key_offsets.to(device))
        keep = _run_of(offsets, q_len)[:, None] == _run_of(key_offsets, k_len)
    elif kind == "sequences":
        mask, keep = _sequences(draw, batch, q_len, k_len, align, device)
    elif kind == "prefix_lm":
        lengths = torch.randint(k_len + 1, (batch,))
        mask, keep = masks.prefix_lm(lengths.to(device)), (j < lengths[:, None, None, None]) | (j <= i)
    elif kind == "block_sparse":
        size = draw.choice([7, 64, 128])
        blocks = torch.rand(batch, heads, -(-q_len // size), -(-k_len // size)) < 0.6
        mask, keep = masks.block_sparse(blocks.to(device), size), blocks[:, :, i // size, j // size]
    else:
        keep = torch.rand(batch, heads, q_len, k_len) < 0.7
        mask = masks.sliding_window(q_len, k_len) & keep.to(device)
    return mask, keep[(None,) * (4 - keep.dim())].expand(-1, -1, q_len, k_len)


def combination(draw, *sizes, device="cpu", depth=2):
    """A random expression of `&` and `|`."""
    if depth == 0 or draw.random() < 0.3:
        return example(draw.choice(KINDS), draw, *sizes, device)
    (a, keep_a), (b, keep_b) = (combination(draw, *sizes, device=device, depth=depth - 1) for _ in range(2))
    return (a & b, keep_a & keep_b) if draw.random() < 0.5 else (a | b, keep_a | keep_b)
