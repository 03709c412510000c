"""What users stored with a release opens whole. `fixtures/write_stored.py` wrote these files."""

import pkgutil
import subprocess
import sys

import pytest
import torch

from attention_dispatch import attention_dispatch, explain, linear_attention, masks, record
from attention_dispatch.parallel import CPInput, CPOutput, ParamId
from tests import reference
from tests.paths import RELEASED

ROW, KEY = torch.arange(24)[:, None], torch.arange(24)
MEANINGS = {
    "causal": KEY <= ROW,
    "window": (KEY >= ROW - 3) & (KEY <= ROW + 2),
    "padding": KEY < 19,
    "documents": KEY // 7 == ROW // 7,
    "packed": ((KEY < 5) == (ROW < 5)) & (KEY <= ROW),
    "prefix": (KEY < 6) | (KEY <= ROW + 1),
    "blocks": torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 0]]).bool()[ROW // 8, KEY // 8],
    "with a tensor": (KEY <= ROW) & (KEY % 3 != 1),
    "with a bias": KEY <= ROW,
}


def load(name):
    return torch.load(RELEASED / name, weights_only=False)


def providers_of(model):
    with record() as calls:
        model(torch.randn(1, 12, 16))
    return [call.provider for call in calls]


def test_a_module_keeps_its_providers_and_its_handle(installed):
    stored = load("module.pt")
    assert stored["model"].functions == (attention_dispatch, explain, linear_attention)
    assert providers_of(stored["model"]) == ["native_math", "fp8_emulated", "native_flash"]
    stored["handle"].remove()
    assert providers_of(stored["model"]) == ["native_math", "native", "native_flash"]


def test_every_public_name_and_result_opens():
    stored = load("results.pt")
    assert len(stored["names"]) > 30
    assert all(found is pkgutil.resolve_name(path) for path, found in stored["names"].items())
    assert stored["plan"] == {"": {ParamId("x", 0): CPInput(1)}, "out": [CPOutput(1)]}
    assert "native_math" in str(stored["calls"]) and "softcap" in stored["explanation"].declined["native"]
    assert "native" in str(stored["tuning"]) and stored["report"].passed


@pytest.mark.parametrize("name", ["module.pt", "results.pt"])
def test_it_opens_before_the_package_is_imported(name):
    code = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", code, RELEASED / name], check=True)


@pytest.mark.parametrize("name", MEANINGS)
def test_a_mask_keeps_its_meaning_and_combines_with_new_ones(name):
    mask = load("masks.pt")[name] & masks.sliding_window(20, 20)
    qkv = torch.randn(3, 1, 2, 24, 8, generator=torch.Generator().manual_seed(0))
    keep = MEANINGS[name] & ((KEY - ROW).abs() <= 20)
    expected, _ = reference.attention(*qkv, keep=keep, bias=KEY / 8 if name == "with a bias" else None)
    assert reference.relative_error(attention_dispatch(*qkv, mask), expected) < 1e-5


def program_error(provider, device="cpu"):
    """A stored program's relative error, and its graph as text."""
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(RELEASED / f"{provider}.pt2"), device)
    qkv = torch.randn(3, 1, 2, 24, 64, generator=torch.Generator().manual_seed(0)).half()
    keep = (KEY + ROW) % 5 != 1
    expected, _ = reference.attention(*qkv, keep=keep & (KEY // 9 == ROW // 9), causal=True)
    out = program.module()(*(x.to(device) for x in (*qkv, KEY // 9, keep)))
    return reference.relative_error(out.cpu(), expected), str(program.graph)


def test_a_program_of_torchs_own_operators_runs():
    error, graph = program_error("auto")
    assert error < 2e-3 and "scaled_dot_product_attention" in graph
