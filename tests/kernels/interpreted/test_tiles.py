import math
import random

import pytest
import torch

from attention_dispatch.kernels.problem import Problem
from attention_dispatch.kernels.tiles.analyse import from_dense
from attention_dispatch.kernels.tiles.lists import by_key, by_query
from attention_dispatch.kernels.tiles.visible import visible_keys
from attention_dispatch.masks.band import CAUSAL, OPEN, Band
from tests.kernels.interpreted.tile_reference import any_in_tile, assert_describes

BANDS = [OPEN, CAUSAL, Band(-70, 3), Band(130, None), Band(None, -65), Band(5, 4)]


def over(tiles, band, q_len, k_len):
    query, key = torch.empty(1, 1, q_len, 8), torch.empty(1, 1, k_len, 8)
    return Problem(query, key, key, 1.0, band, tiles)


def patchy(shape):
    """Whole tiles that are empty, full and mixed."""
    batch, heads, rows, keys = shape
    kinds = torch.randint(3, (batch, heads, -(-rows // 64), -(-keys // 128)))
    kinds = kinds.repeat_interleave(64, 2).repeat_interleave(128, 3)[:, :, :rows, :keys]
    return torch.where(kinds == 2, torch.rand(shape) < 0.5, kinds == 1)


def stored(tensor, layout, device):
    tensor = tensor.to(device)
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    if layout == "offset":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    if layout == "sliced":
        return torch.nn.functional.pad(tensor, (0, 16), value=1)[..., :-16]
    return tensor


@pytest.mark.parametrize("seed", range(24))
def test_dense_masks_of_any_shape_and_strides(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    q_len, k_len = draw.choice([1, 64, 70, 129]), draw.choice([1, 48, 131, 256, 272])

    def shape():
        return [size if draw.random() < 0.7 else 1 for size in (2, 2, q_len, k_len)]

    layouts = ["plain", "plain", "transposed", "offset", "sliced"]
    keep = bias = None
    expected = torch.ones(1, 1, q_len, k_len, dtype=torch.bool)
    biased = ~expected
    if seed % 3 != 1:
        shown = patchy(shape())
        keep, expected = stored(shown, draw.choice(layouts), device), expected & shown
    if seed % 3 != 0:
        dtype = draw.choice([torch.float16, torch.float32] + [torch.bfloat16] * (device == "cuda"))
        shown = patchy(shape())
        values = (patchy(shown.shape) * 0.5).to(dtype)
        bias = values.masked_fill(~shown, draw.choice([-math.inf, torch.finfo(dtype).min]))
        bias, expected = stored(bias, draw.choice(layouts), device), expected & shown
        biased = expected & (values != 0)

    if (
        bias is not None and bias.dtype == torch.float16
    ):  # Its minimum counts in a row that has nothing higher.
        finite = (bias > -math.inf).cpu() & (True if keep is None else keep.cpu())
        revived = finite & ~expected.any(3, keepdim=True)
        expected, biased = expected | revived, biased | revived

    tiles = from_dense(keep, bias, q_len, k_len, alone=True)
    assert_describes(tiles, expected)
    flagged = ((tiles.states != -1) & (tiles.states & 2 == 2)).cpu()
    assert torch.equal(*torch.broadcast_tensors(flagged, any_in_tile(biased)))


def test_every_nonzero_byte_is_true(device):
    data = torch.arange(256, dtype=torch.uint8).repeat(2, 1)[None, None]
    assert_describes(from_dense(data.to(device).view(torch.bool), None, 2, 256), data != 0)


def test_a_nan_in_the_bias_is_read(device):
    bias = torch.zeros(1, 1, 1, 16, device=device)
    bias[..., 3] = math.nan
    assert from_dense(None, bias, 4, 16).states.item() == 2


def test_an_expanded_key_mask_stays_one_row_tile(device):
    keep = (torch.arange(256, device=device) < 200).expand(3, 4, 1000, 256)
    tiles = from_dense(keep, None, 1000, 256)
    assert tiles.states.shape == (1, 1, 1, 2)
    assert by_query(over(tiles, OPEN, 1000, 256), 2).counts.shape == (1, 1, 1)


def in_band(band, q_len, k_len):
    diagonal = torch.arange(k_len) - torch.arange(q_len)[:, None]
    lower = -math.inf if band.lower is None else band.lower
    upper = math.inf if band.upper is None else band.upper
    return ((diagonal >= lower) & (diagonal <= upper))[None, None]


def listed(lists, batch, block):
    return lists.entries[batch, 0, block, : lists.counts[batch, 0, block]].tolist()


@pytest.mark.parametrize("rows", [1, 250])
@pytest.mark.parametrize("band", BANDS)
def test_lists_hold_the_live_tiles_in_order(device, band, rows):
    torch.manual_seed(1)
    q_len, k_len = 250, 400
    tiles = from_dense(patchy((2, 1, rows, k_len)).to(device), None, q_len, k_len)
    live = torch.where(any_in_tile(in_band(band, q_len, k_len)), tiles.states.cpu(), -1)[:, 0]
    for group in (1, 2, 3):
        lists = by_query(over(tiles, band, q_len, k_len), group)
        assert lists.counts.shape[2] == (1 if rows == 1 and band == OPEN else math.ceil(4 / group))
        padded = torch.nn.functional.pad(live, (0, 0, 0, 2), value=-1)
        for block in range(lists.counts.shape[2]):
            columns = padded[1, block * group : (block + 1) * group].T.tolist()
            assert listed(lists, 1, block) == [[j, *s] for j, s in enumerate(columns) if max(s) != -1]
    lists = by_key(over(tiles, band, q_len, k_len))
    for j in range(4):
        assert listed(lists, 1, j) == [[i, s] for i, s in enumerate(live[1, :, j].tolist()) if s != -1]


def test_a_list_longer_than_one_step(device):
    q_len = 64 * 131
    tiles = from_dense(torch.ones(1, 1, 1, 8, dtype=torch.bool, device=device), None, q_len, 8)
    assert listed(by_key(over(tiles, OPEN, q_len, 8)), 0, 0) == [[i, 0] for i in range(131)]


@pytest.mark.parametrize("shape", [(2, 1, 1, 260), (1, 4, 1, 260), (1, 4, 130, 260)])
@pytest.mark.parametrize("band", BANDS[:4])
def test_visible_keys(device, shape, band):
    torch.manual_seed(2)
    keep = patchy(shape) & (torch.rand(260) < 0.9)
    query, key = torch.empty(2, 4, 130, 8), torch.empty(2, 2, 260, 8)
    tiles = from_dense(keep.to(device), None, 130, 260)
    expected = (keep & in_band(band, 130, 260)).expand(2, 4, -1, -1).reshape(2, 2, -1, 260).any(2)
    actual = visible_keys(Problem(query, key, key, 1.0, band, tiles))
    assert torch.equal(actual.cpu().expand(2, 2, 260), expected)


def test_float16s_minimum_is_skipped_only_beside_a_far_higher_bias(device):
    first = torch.arange(300)[:, None]
    shown = (torch.arange(300) >= first) & (torch.arange(300) < first + 140)
    is_low = first % 7 == 3
    bias = torch.where(shown, torch.where(is_low, -65472.0, -1e4), -65504.0).to(device, torch.float16)
    assert_describes(
        from_dense(None, bias[None, None], 300, 300, alone=True), (shown | is_low)[None, None], tight=False
    )
