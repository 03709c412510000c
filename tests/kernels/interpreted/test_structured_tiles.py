import random
from unittest import mock

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from attention_dispatch import masks
from attention_dispatch.kernels.tiles import evaluated
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.intersect import intersect
from attention_dispatch.kernels.tiles.kept import tiles_of
from attention_dispatch.kernels.tiles.structured import from_rule
from attention_dispatch.masks.flex import FlexBlocks
from attention_dispatch.masks.kinds import AtPositions
from attention_dispatch.masks.rule import rule_of
from tests.changing_masks import CHANGES, LENGTH, UNTRACEABLE, changing, keep_within
from tests.kernels.interpreted.tile_reference import any_in_tile, assert_describes
from tests.mask_examples import KINDS, combination, example
from tests.provider_checks import check, inputs

AMPLE = 2**30


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def analysed(mask, q_len, k_len, device, budget=AMPLE):
    return from_rule(rule_of(mask, q_len, k_len, torch.device(device)), budget)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_mask(device, kind):
    mask, keep = example(kind, seeded(KINDS.index(kind)), 2, 2, 130, 260, device)
    assert_describes(analysed(mask, 130, 260, device), keep)


@pytest.mark.parametrize("seed", range(5))
def test_combinations_held_on_the_cpu(device, seed):
    draw = seeded(seed)
    q_len, k_len = draw.choice([1, 70]), draw.choice([3, 128, 200])
    mask, keep = combination(draw, 2, 2, q_len, k_len)
    assert_describes(analysed(mask, q_len, k_len, device), keep)


def test_a_shard_of_a_mask(device):
    mask, keep = combination(seeded(7), 1, 1, 300, 300, depth=1)
    rows, keys = torch.arange(1, 310, 4), torch.arange(170, 305)
    shard = torch.nn.functional.pad(keep, (0, 10, 0, 10))[:, :, rows[:, None], keys]
    assert_describes(analysed(AtPositions(mask, rows, keys, 300, 300), len(rows), len(keys), device), shard)


def test_over_budget_only_partial_tiles_get_slots(device):
    ids = torch.arange(384) // 150
    keep = (ids[:, None] == ids)[None, None]
    tiles = analysed(masks.documents(ids), 384, 384, device, budget=0)
    assert_describes(tiles, keep)
    assert len(tiles.bits) == (any_in_tile(keep) & any_in_tile(~keep)).sum() < tiles.states.numel()


@pytest.mark.parametrize("shape", [(2, 1, 1, 260), (1, 2, 130, 260), (2, 2, 130, 1)])
@pytest.mark.parametrize("own_batch", [1, 2])
def test_structure_with_a_dense_mask(device, shape, own_batch):
    torch.manual_seed(0)
    ids = torch.arange(260) // torch.tensor([[128], [100]])[:own_batch]
    structure = analysed(masks.documents(ids[:, :130], ids), 130, 260, device, budget=0)
    shown = (torch.rand(shape) < 0.5) | (torch.arange(shape[3]) >= 128)
    bias = torch.where(shown, 0.5, -torch.inf)
    tiles = intersect(structure, from_dense(None, bias.to(device), 130, 260))
    assert_describes(tiles, (ids[:, None, :130, None] == ids[:, None, None]) & shown, tight=False)
    assert ((tiles.states == -1) | (tiles.states & 2 == 2)).all()


def flex_tiles(block_mask, device):
    q_len, k_len = block_mask.seq_lengths
    return tiles_of(FlexBlocks(block_mask), torch.empty(1, 1, q_len, 8, device=device), k_len)


@pytest.mark.parametrize("block_size", [128, 48, (32, 256)])
def test_block_masks(device, block_size):
    ids = torch.arange(300, device=device) // torch.tensor([[140], [260]], device=device)

    def mask_mod(b, h, i, j):
        return (ids[b, i] == ids[b, j]) & (j <= i + 100 * h)

    block_mask = create_block_mask(mask_mod, 2, 2, 200, 300, device, block_size)
    b, h, i, j = torch.meshgrid(*(torch.arange(n, device=device) for n in (2, 2, 200, 300)), indexing="ij")
    with mock.patch.object(evaluated, "_TILES_AT_ONCE", 7):
        assert_describes(flex_tiles(block_mask, device), mask_mod(b, h, i, j))


def test_unlisted_blocks_are_hidden_whatever_mask_mod_says(device):
    counts, indices = torch.ones(1, 1, 2).int(), torch.tensor([[[[1, 0], [0, 1]]]]).int()
    block_mask = BlockMask.from_kv_blocks(counts.to(device), indices.to(device))
    blocks = torch.arange(256) // 128
    assert_describes(flex_tiles(block_mask, device), (blocks[:, None] != blocks)[None, None])


@pytest.mark.parametrize("inference", [False, True])
def test_a_block_mask_follows_the_tensors_that_it_reads(device, inference):
    with torch.inference_mode(inference):
        reach = torch.tensor(3, device=device)
        block_mask = create_block_mask(lambda b, h, i, j: j <= i + reach, None, None, 64, 128, device)
        first = flex_tiles(block_mask, device)
        assert flex_tiles(block_mask, device) is first
        reach += 5
        assert_describes(flex_tiles(block_mask, device), torch.ones(1, 1, 64, 128).tril(8).bool())
        block_mask.mask_mod = lambda b, h, i, j: j <= i
        assert_describes(flex_tiles(block_mask, device), torch.ones(1, 1, 64, 128).tril().bool())


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_an_analysis_is_kept_until_anything_that_mask_mod_reads_changes(device, change, inference):
    with torch.inference_mode(inference):
        block_mask, set_reach = changing(change, device)
        for reach in (3, 20):
            set_reach(reach)
            tiles = flex_tiles(block_mask, device)
            assert_describes(tiles, keep_within(reach)[None, None])
            assert (flex_tiles(block_mask, device) is tiles) == (change not in UNTRACEABLE)


@pytest.mark.parametrize("change", ["rebound tensor", "int"])
def test_the_kernels_follow_a_changing_block_mask(device, change):
    torch.manual_seed(0)
    block_mask, set_reach = changing(change, device)
    for reach in (3, 20):
        set_reach(reach)
        qkv = inputs(1, 1, LENGTH, LENGTH, 16, torch.float16, device)
        check("triton", *qkv, block_mask, keep=keep_within(reach))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_block_mask_follows_its_lists(device, inference, in_place):
    with torch.inference_mode(inference):
        counts, indices = torch.ones(1, 1, 1, device=device).int(), torch.tensor([[[[0, 1]]]]).int()
        block_mask = BlockMask.from_kv_blocks(counts, indices.to(device))
        assert_describes(flex_tiles(block_mask, device), (torch.arange(256) < 128).expand(1, 1, 128, 256))
        block_mask.kv_num_blocks = counts.add_(1) if in_place else counts + 1
        assert_describes(flex_tiles(block_mask, device), torch.ones(1, 1, 128, 256).bool())


def test_a_mask_that_a_graph_refills_is_analysed_each_time(device):
    with mock.patch("attention_dispatch.masks.base.is_capturing", return_value=True):
        built = masks.documents(torch.zeros(64, dtype=torch.int64, device=device))
    mask = built | masks.causal()
    for run_length in (64, 10):
        ids = built.ids[0].copy_(torch.arange(64) // run_length).cpu()  # As a replay does.
        keep = (ids[:, None] == ids) | torch.ones(64, 64).tril().bool()
        assert_describes(tiles_of(mask, torch.empty(1, 1, 64, 8, device=device), 64), keep[None, None])


def test_an_expression_too_long_for_a_rule(device):
    mask, keep = masks.causal(), torch.ones(70, 130).tril().bool()
    diagonal = torch.arange(70)[:, None] - torch.arange(130)
    for n in range(5):
        mask = mask & (masks.sliding_window(40 + n) | masks.prefix_lm(9 - n))
        keep = keep & ((diagonal >= 0) & (diagonal <= 40 + n) | (torch.arange(130) < 9 - n) | (diagonal >= 0))
    assert rule_of(mask, 70, 130, torch.device(device)) is None
    assert_describes(tiles_of(mask, torch.empty(1, 1, 70, 8, device=device), 130), keep[None, None])
