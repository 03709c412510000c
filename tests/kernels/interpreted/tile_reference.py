"""Reads tile masks back in plain PyTorch, from the documented format alone."""

import torch


def spread(per_tile, q_len, k_len):
    rows = per_tile.repeat_interleave(64, 2)[:, :, :q_len] if per_tile.shape[2] > 1 else per_tile
    return rows.repeat_interleave(128, 3)[..., :k_len].expand(-1, -1, q_len, k_len)


def kept_scores(tiles, q_len, k_len):
    states, bits = tiles.states.cpu().long(), tiles.bits.cpu().long()
    state = spread(states, q_len, k_len)
    masked = (state >= 0) & (state & 1 == 1)
    rows, keys = torch.arange(q_len)[:, None] % 64, torch.arange(k_len) % 128
    bit = bits[torch.where(masked, state >> 2, 0), rows, keys // 32] >> (keys % 32) & 1
    return torch.where(masked, bit == 1, state >= 0)


def any_in_tile(scores):
    q_len, k_len = scores.shape[2:]
    padded = torch.nn.functional.pad(scores, (0, -k_len % 128, 0, -q_len % 64))
    return padded.unflatten(3, (-1, 128)).unflatten(2, (-1, 64)).any(5).any(3)


def assert_describes(tiles, expected, *, tight=True):
    """`tight`: no tile is visited or masked without need."""
    q_len, k_len = expected.shape[2:]
    assert tiles.states.is_contiguous() and tiles.bits.is_contiguous()
    actual, expected = torch.broadcast_tensors(kept_scores(tiles, q_len, k_len), expected.cpu())
    assert torch.equal(actual, expected)
    if tight:
        some, gaps = any_in_tile(expected), any_in_tile(~expected)
        states = tiles.states.cpu().expand(some.shape)
        assert torch.equal(states != -1, some)
        assert torch.equal((states != -1) & (states & 1 == 1), some & gaps)
