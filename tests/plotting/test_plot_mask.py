"""`plot_mask`, the `plot-mask` command, and a mask's picture in a notebook."""

import io
import math
import random
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask

from attention_dispatch import AttentionError, InvalidArguments, masks
from attention_dispatch.cli import main
from attention_dispatch.plotting import census, counting, plot_mask
from attention_dispatch.plotting.census import EMPTY, FULL, PARTIAL, lengths, take_census
from tests.mask_examples import combination

image = pytest.importorskip("matplotlib.image")
PNG = b"\x89PNG"


def tiles_by_hand(keep, tile):
    blocks = [rows.split(tile[1], 1) for rows in keep.split(tile[0])]
    return [[FULL if x.all() else PARTIAL if x.any() else EMPTY for x in row] for row in blocks]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.integers(1, 40),
    st.integers(1, 40),
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.integers(0, 20),
)
def test_tiles_match_a_count_by_hand(q_len, k_len, tile, left):
    torch.manual_seed(left)
    keep, prefix = torch.rand(2, 3, q_len, k_len) < 0.97, [0, left // 2]
    i, j = torch.arange(q_len)[:, None], torch.arange(k_len)
    expected = keep[1, 2] & ((j < prefix[1]) | (j <= i)) & (i - left <= j) & (j <= i + 5)
    mask = masks.prefix_lm(prefix) & masks.sliding_window(left, 5) & keep
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(counting, "_ROWS_AT_ONCE", 5)  # Several bands of rows, which cut across tiles.
        counted = take_census(mask, q_len, k_len, tile, batch=1, head=2)
    assert counted.tiles.tolist() == tiles_by_hand(expected, tile)
    assert torch.equal(counted.density, expected.float())


@pytest.mark.parametrize("seed", range(60))
def test_any_expression_is_counted_exactly_at_any_resolution(seed, monkeypatch):
    torch.manual_seed(seed)
    draw = random.Random(seed)
    monkeypatch.setattr(census, "_CELLS", draw.choice([2, 7, 20]))
    monkeypatch.setattr(counting, "_ROWS_AT_ONCE", draw.choice([5, 64]))
    q_len, k_len, tile = (
        draw.randint(1, 200),
        draw.randint(1, 200),
        (draw.randint(4, 40), draw.randint(4, 40)),
    )
    mask, keep = combination(draw, 2, 3, q_len, k_len, depth=3)
    keep = keep.expand(2, 3, q_len, k_len)
    if seed % 4 == 0:
        table = keep.contiguous()
        size = draw.choice([16, 50])
        mask = create_block_mask(lambda b, h, i, j: table[b, h, i, j], 2, 3, q_len, k_len, "cpu", size)
    counted = take_census(mask, q_len, k_len, tile, batch=1, head=2)
    assert counted.tiles.tolist() == tiles_by_hand(keep[1, 2], tile)
    shares = torch.nn.functional.avg_pool2d(keep[1, 2, None].float(), counted.cell, ceil_mode=True)[0]
    torch.testing.assert_close(counted.density, shares)
    assert counted.kept == keep[1, 2].sum()


def test_a_long_mask_is_counted_from_few_of_its_scores():
    length, lengths = 131072, [5000, 65001, 61071]
    mask = masks.causal() & masks.packed([0, 5000, 70001, length])
    assert length**2 > 10 * counting.MAX_WORK
    assert take_census(mask, length, length, (64, 128), 0, 0).kept == sum(n * (n + 1) // 2 for n in lengths)


def test_a_mask_with_too_many_doubtful_scores_is_refused():
    with pytest.raises(InvalidArguments, match="limit is 1,073,741,824"):
        plot_mask(masks.documents(torch.arange(65536) % 3))


@pytest.mark.parametrize(
    ("value", "dtype", "kind"),
    [
        (-65504, torch.float16, PARTIAL),
        (-1e30, torch.bfloat16, PARTIAL),
        (-3e38, torch.float32, PARTIAL),
        (torch.finfo(torch.float64).min, torch.float64, PARTIAL),
        (math.nan, torch.float32, PARTIAL),
        (-math.inf, torch.float16, EMPTY),
        (torch.finfo(torch.bfloat16).min, torch.bfloat16, EMPTY),
        (torch.finfo(torch.float32).min, torch.float32, EMPTY),
    ],
)
def test_a_finite_bias_hides_only_at_the_minimum_of_float32_or_bfloat16(value, dtype, kind):
    assert take_census(torch.full((2, 2), value, dtype=dtype), 2, 2, (2, 2), 0, 0).tiles.item() == kind


LOWER_RIGHT = torch.ones(128, 256, dtype=torch.bool).tril(128)


@pytest.mark.parametrize(
    "make",
    [
        lambda: LOWER_RIGHT,
        lambda: torch.where(LOWER_RIGHT, 0, -math.inf),
        lambda: torch.where(LOWER_RIGHT, 0, torch.finfo(torch.bfloat16).min).bfloat16(),
        lambda: causal_lower_right(128, 256),
        lambda: create_block_mask(lambda b, h, i, j: j <= i + 128, None, None, 128, 256, device="cpu"),
        lambda: masks.causal("bottom_right") & torch.zeros(128, 256),
    ],
)
def test_every_kind_of_mask_is_drawn_alike(make):
    scores, tiles = plot_mask(make(), tile=(64, 64)).axes
    assert tiles.images[0].get_array().tolist() == [[FULL, FULL, PARTIAL, EMPTY], [FULL, FULL, FULL, PARTIAL]]
    assert (scores.get_title(), tiles.get_title()) == ("75.2% of scores kept", "12.5% of work skipped")


def test_a_tile_with_a_bias_to_read_is_partial():
    bias = torch.tensor([0, 0, 0, -1.0, -math.inf, -math.inf], requires_grad=True)
    assert take_census(bias, 2, 6, (2, 2), 0, 0).tiles.tolist() == [[FULL, PARTIAL, EMPTY]]


def test_lengths_come_from_the_mask_where_it_has_them():
    assert lengths(masks.causal() & masks.packed([0, 5, 30])) == (30, 30)
    assert lengths(masks.key_padding(torch.ones(2, 9, dtype=torch.bool)), q_len=4) == (4, 9)
    assert lengths(masks.causal(), k_len=7) == (7, 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"q_len": 0}, "q_len"), ({"q_len": 5}, "broadcasts"), ({"batch": 2}, "0 to 1"), ({"tile": 8}, "pair")],
)
def test_bad_arguments_name_the_fix(arguments, message):
    with pytest.raises(InvalidArguments, match=message):
        plot_mask(torch.ones(2, 1, 4, 4, dtype=torch.bool), **arguments)


def test_masks_and_figures_show_themselves_in_a_notebook():
    mask = masks.sliding_window(100)
    assert mask._repr_png_().startswith(PNG) and mask._repr_png_() == plot_mask(mask)._repr_png_()
    assert masks.packed([0, 10**6])._repr_png_() is None  # Too large to draw unasked.


def test_without_matplotlib_a_notebook_gets_text_and_a_caller_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert masks.causal()._repr_png_() is None
    with pytest.raises(AttentionError, match="pip install"):
        plot_mask(masks.causal())


def test_the_command_draws_an_expression(tmp_path, capsys):
    path = tmp_path / "mask.PNG"
    assert main(["plot-mask", "Sliding-Window(left=600) & packed([0, 256, 512])", "--out", str(path)]) == 0
    assert "20 empty, 8 partial and 4 full tiles; 62.5% of work skipped" in capsys.readouterr().out
    pixels = (image.imread(io.BytesIO(path.read_bytes()))[..., :3] * 255).round()
    partial, full = ((pixels == colour).all(-1).sum() for colour in ((230, 159, 0), (0, 114, 178)))
    assert partial / full == pytest.approx(2, rel=0.05)


def test_the_command_takes_as_many_terms_as_the_limit(tmp_path, capsys):
    assert main(["plot-mask", " & ".join(["causal"] * 1024), "--out", str(tmp_path / "mask.png")]) == 0
    assert "56 empty, 16 partial and 56 full" in capsys.readouterr().out


def test_the_command_draws_a_saved_tensor_and_keeps_its_name_as_text(tmp_path, capsys):
    source = tmp_path / "$\\a<b$.pt"
    torch.save(LOWER_RIGHT, source)
    assert main(["plot-mask", str(source), "--tile", "64", "64", "--out", str(tmp_path / "mask.svg")]) == 0
    assert "1 empty, 2 partial and 5 full" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["casual"], "did you mean 'causal'"),
        (["causal &"], "can't read the mask"),
        (["sliding_window"], "left"),
        (["open('made', 'w')"], "no mask is named"),
        (["sliding_window(open('made', 'w'))"], "can't read the mask"),
        (["causal", "--q-len", "10000000"], "from 1 to 1,048,576"),
        (["causal", "--q-len", "1000000"], "larger tile"),
        (["packed([0, 3000000000])"], "past int32"),
        ([" & ".join(["causal"] * 3000)], "over 1,024 terms"),
        (["causal & (causal | (" * 20 + "causal" + "))" * 20], "over 32 deep"),
        (["causal" + " + causal" * 3000], "over 32 deep"),
        (["~" * 30000 + "causal"], "over 32 deep"),
        (["absent.pt"], "No such file"),
        (["~draft.pt"], "No such file"),
        (["text.pt"], "plain tensor"),
        (["causal", "--out", "mask.txt"], ".png"),
    ],
)
def test_the_command_refuses_bad_input_and_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.pt").write_text("not a tensor")
    assert main(["plot-mask", *words]) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["text.pt"]
