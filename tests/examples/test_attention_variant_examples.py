"""The examples of forgetting attention and of block-selected attention."""

import runpy
import sys

import pytest
import torch

from attention_dispatch import attention_dispatch
from tests.paths import ROOT
from tests.reference import attention, relative_error

EXAMPLES = ROOT / "examples"


def printed_figures(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(line.rpartition(": ")[2]) for line in capsys.readouterr().out.splitlines()[1:]]


def test_forgetting_attention_matches_its_definition(monkeypatch, capsys):
    output_error, gradient_error = printed_figures("forgetting_attention.py", monkeypatch, capsys)
    tolerance = 0.02 if torch.cuda.is_available() else 1e-4
    assert output_error < tolerance and gradient_error < tolerance


def test_selected_blocks_stand_in_for_dense_attention(monkeypatch, capsys):
    kept, difference = printed_figures("block_selected_attention.py", monkeypatch, capsys)
    assert kept == pytest.approx((16 / 2 + 1 + 14 * 2) / (16 * 16 / 2), abs=0.01)
    assert difference < 0.1


@pytest.mark.parametrize("length", [5, 100])
def test_block_selection_is_exact_and_never_looks_ahead(length):
    select_blocks = runpy.run_path(str(EXAMPLES / "block_selected_attention.py"))["select_blocks"]
    torch.manual_seed(0)
    q, k, v = qkv = torch.randn(3, 2, 2, length, 8)
    mask = select_blocks(q, k, 16, 2)
    out = attention_dispatch(q, k, v, attn_mask=mask)
    assert relative_error(out, attention(q, k, v, keep=mask.to_dense(length, length))[0]) < 1e-5

    past = length * 7 // 10
    qkv[..., past:, :] *= -5
    changed = attention_dispatch(q, k, v, attn_mask=select_blocks(q, k, 16, 2))
    assert relative_error(changed[:, :, :past], out[:, :, :past]) < 1e-6
