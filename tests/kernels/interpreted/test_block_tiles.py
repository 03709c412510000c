"""A table of blocks becomes tiles with no look at single scores."""

import random
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask

from attention_dispatch import masks
from attention_dispatch.kernels.ops import library
from attention_dispatch.kernels.tiles import kept
from attention_dispatch.masks.parts import as_mask
from tests import provider_checks
from tests.kernels.interpreted.tile_reference import assert_describes


@pytest.fixture
def only_blocks():
    with (
        mock.patch.object(kept, "rule_of", side_effect=AssertionError("it took the general analysis")),
        mock.patch.object(library, "rule_of", side_effect=AssertionError("it took the general analysis")),
    ):
        yield


def drawn(rows, keys, q_len, k_len, device, batch=1, heads=2):
    blocks = torch.rand(batch, heads, -(-q_len // rows), -(-k_len // keys), device=device) < 0.5
    return blocks, blocks.repeat_interleave(rows, 2).repeat_interleave(keys, 3)[:, :, :q_len, :k_len]


def flex_mask(blocks, size, q_len, k_len):
    indices = blocks.int().argsort(dim=3, descending=True, stable=True).int()
    counts = blocks.sum(3, dtype=torch.int32)
    return BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=size, seq_lengths=(q_len, k_len))


@pytest.mark.parametrize("size", [(128, 128), (64, 64), (32, 32), (64, 16), (192, 96), (256, 384), (8, 128)])
def test_tiles_describe_the_blocks(size, device, only_blocks):
    draw = random.Random(sum(size))
    torch.manual_seed(0)
    for _ in range(3):
        q_len, k_len = draw.randint(1, 500), draw.randint(1, 700)
        blocks, keep = drawn(*size, q_len, k_len, device, batch=2)
        query = torch.empty(2, 2, q_len, 8, device=device)
        for mask in (masks.block_sparse(blocks, size), flex_mask(blocks, size, q_len, k_len)):
            new, again, found = (kept.tiles_of(as_mask(mask), query, k_len, True) for _ in range(3))
            assert found is again
            assert_describes(new, keep)
            assert_describes(again, keep)
        one_row = kept.tiles_of(masks.block_sparse(blocks[:, :, :1], size), query, k_len, True)
        assert_describes(one_row, keep[:, :, :1].expand_as(keep))


@pytest.mark.parametrize("compiled", [False, True])
def test_forward_and_backward(compiled, device, only_blocks):
    torch.manual_seed(0)
    q, k, v = provider_checks.inputs(1, 2, 150, 280, 16, torch.float16, device)

    def attend(blocks):
        return provider_checks.call("triton", q, k, v, masks.block_sparse(blocks, 64))

    blocks, keep = drawn(64, 64, 150, 280, device)
    out = (torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend)(blocks)
    found = provider_checks.results(out, None, {"q": q, "k": k, "v": v})
    provider_checks.assert_close("triton", found, provider_checks.expected(q, k, v, keep=keep))


def test_small_blocks_meet_a_key_mask_after_running_alone(device):
    """Tiles with one pattern share a slot, which can't hold each one's own keys."""
    torch.manual_seed(0)
    q, k, v = provider_checks.inputs(1, 1, 70, 384, 16, torch.float16, device, grad=False)
    blocks, keys = torch.arange(6, device=device)[None] % 2 == 0, torch.rand(384, device=device) < 0.5
    mask, keep = masks.block_sparse(blocks, 64), blocks.repeat_interleave(64, 1)
    for _ in range(2):
        provider_checks.check("triton", q, k, v, mask, keep=keep)
    provider_checks.check("triton", q, k, v, mask & masks.key_padding(keys), keep=keep & keys)
