"""`plot_mask`, the `plot-mask` command, and a mask's picture in a notebook."""

import io
import math
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask

from attention_dispatch import AttentionError, InvalidArguments, masks
from attention_dispatch.cli import main
from attention_dispatch.plotting import census, plot_mask
from attention_dispatch.plotting.census import EMPTY, FULL, PARTIAL, lengths, take_census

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
        patch.setattr(census, "_SCORES_AT_ONCE", 100)  # Several bands of rows, which cut across tiles.
        counted = take_census(mask, q_len, k_len, tile, batch=1, head=2)
    assert counted.tiles.tolist() == tiles_by_hand(expected, tile)
    assert torch.equal(counted.density, expected.float())


LOWER_RIGHT = torch.ones(128, 256, dtype=torch.bool).tril(128)


@pytest.mark.parametrize(
    "make",
    [
        lambda: LOWER_RIGHT,
        lambda: torch.where(LOWER_RIGHT, 0, -math.inf),
        lambda: torch.where(LOWER_RIGHT, 0, torch.finfo(torch.float16).min).half(),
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
        (["absent.pt"], "No such file"),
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
