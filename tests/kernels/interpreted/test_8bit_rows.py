"""What `fp8` owes each row, and that `fp8_emulated` shows the same."""

import math
import random

import pytest
import torch

from attention_dispatch import masks
from attention_dispatch.kernels.portable.backward_8bit_inputs import centred
from attention_dispatch.kernels.problem import Problem
from attention_dispatch.masks.band import CAUSAL
from tests import reference
from tests.provider_checks import errors, expected, inputs, results, run
from tests.reference import relative_error

pytestmark = [
    pytest.mark.usefixtures("seeded_on_8bit_cores"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, on infinities that are meant.
]
kernel_and_twin = pytest.mark.parametrize("provider", ["fp8", "fp8_emulated"])
BF16 = torch.bfloat16
LENGTH = 400


def mask_of(form, device):
    """A mask, and the (heads, rows, keys) that it shows."""
    index = torch.arange(LENGTH, device=device)
    structure = {
        "causal": masks.causal(),
        "window": masks.sliding_window(250),
        "documents": masks.documents((index >= 70).long()),
        "blocks": masks.block_sparse(torch.rand(7, 4, device=device) < 0.6, (64, 128)),
    }.get(form)
    if structure is not None:
        return structure, structure.to_dense(LENGTH, LENGTH).to(device)[0].expand(2, -1, -1)
    if form == "by head":
        keep = torch.stack([index < 330, index > 20])[:, None]
        return keep, keep.expand(2, LENGTH, -1)
    keep = index[None] < 300 if form.startswith("padding") else index[:, None] >= index
    mask = keep if form == "matrix" else torch.where(keep, 0, float(form.split()[-1])).to(BF16)
    return mask, keep.expand(2, LENGTH, -1)


FORMS = [
    "causal",
    "window",
    "documents",
    "blocks",
    "by head",
    "matrix",
    "-inf",
    "-1e9",
    "-1000",
    "padding -1e4",
]


def assert_hidden_keys_change_no_bit(provider, form, dim, device, changes, options=None):
    q, k, v = inputs(1, 2, LENGTH, LENGTH, dim, BF16, device, kv_heads=1, grad=False)
    k = k + 5 * torch.randn(dim).to(k)
    mask, shown = mask_of(form, device)
    before, lse = run(provider, q, k, v, mask, return_lse=True, options=options)
    if (options or {}).get("qk") != "fp8":
        assert relative_error(before, reference.attention(q, k, v, keep=shown)[0]) < 0.05
    draw = random.Random(form)
    for change in changes:
        hides = ~shown.all(2) & shown.any(2)
        head, row = draw.choice(hides.nonzero().tolist())
        hidden = ~shown[head, row]
        blind = ~(shown & hidden).any(2)
        changed = [torch.where(hidden[:, None], change(x), x) for x in (k, v)]
        after, new_lse = run(provider, q, *changed, mask, return_lse=True, options=options)
        assert torch.equal(after[0][blind], before[0][blind]) and torch.equal(
            new_lse[0][blind], lse[0][blind]
        )
        assert blind.all() or not torch.equal(after, before)


def loud(x):
    return 30 * torch.randn_like(x)


@kernel_and_twin
@pytest.mark.parametrize("form", FORMS)
def test_keys_that_a_row_cannot_see_change_none_of_its_bits(device, provider, form):
    junk = [] if "-1" in form else [lambda x: x * math.nan]  # A finite bias hides no NaN, for SDPA either.
    assert_hidden_keys_change_no_bit(
        provider, form, 64 if FORMS.index(form) % 2 else 128, device, [loud, *junk]
    )


@kernel_and_twin
@pytest.mark.parametrize("options", [{"qk": "fp8"}, {"repair_tau": 0.3}], ids=str)
def test_nor_do_they_under_other_options(device, provider, options):
    assert_hidden_keys_change_no_bit(provider, "causal", 128, device, [loud, loud], options)


def test_a_loud_document_spoils_no_gradient_of_its_neighbour(device):
    q, k, v = (x.detach() for x in inputs(1, 1, LENGTH, LENGTH, 128, BF16, device))
    k[:, :, 300:] *= 30
    mask = masks.packed(torch.tensor([0, 300, LENGTH], device=device))
    leaves = {name: x.requires_grad_() for name, x in zip("qkv", (q, k, v), strict=True)}
    found = results(run("fp8", q, k, v, mask), None, leaves)
    wanted = expected(q, k, v, keep=mask.to_dense(LENGTH, LENGTH))
    quiet = errors(*({name: x[:, :, :300] for name, x in each.items()} for each in (found, wanted)))
    assert max(quiet.values()) < 0.05, quiet


@kernel_and_twin
@pytest.mark.parametrize("form", ["loud", "channels", "each", "causal"])
def test_nor_does_an_offset_that_changes_along_the_keys(device, provider, form):
    q, k, v = inputs(2, 4, 384, 384, 64, BF16, device, kv_heads=2, grad=False)
    uneven, offsets = k[1, 0], torch.randn(2, 64).to(k)
    if form == "loud":
        uneven += 3 * offsets[0]
        uneven[192:] *= 30
    elif form == "channels":
        uneven[192:, :4] += 200
    else:
        uneven[:192] += 10 * offsets[0] * (form == "each")
        uneven[192:] += 10 * offsets[1]
    mask = masks.causal() if form == "causal" else masks.packed(torch.tensor([0, 192, 384], device=device))
    leaves = {name: x.requires_grad_() for name, x in zip("qkv", (q, k, v), strict=True)}
    found = results(*run(provider, q, k, v, mask, return_lse=True), leaves)
    wanted = expected(q, k, v, keep=mask.to_dense(384, 384), lse=True)
    for heads in (slice(2), slice(2, 4)):
        quiet = relative_error(*(each["dq"][1, heads, :192] for each in (found, wanted)))
        assert quiet < 0.05, heads


def test_only_heads_with_uneven_offsets_are_run_again(device):
    q, k, v = inputs(2, 2, 1200, 1200, 64, BF16, device, grad=False)
    k += 10 * torch.randn(64).to(k)
    k[1, 0, 1024:1152] += 4 * torch.randn(64).to(k)
    lse = torch.zeros(q.shape[:3], device=device)
    assert centred(Problem(q, k, v, 0.125, CAUSAL), lse, "int8", -1.0).uneven.tolist() == [[0, 0], [1, 0]]


def offset_channels(q, k, v):
    offset = (torch.arange(q.shape[3], device=q.device) < 4).to(q)
    return q + 60 * offset, k + 200 * offset, v


OFFSETS = {
    "channels": offset_channels,
    "keys": lambda q, k, v: (q, k + 10 * torch.randn(k.shape[3]).to(k), v),
    "values": lambda q, k, v: (q, k, v + 5),
}


@pytest.mark.parametrize("offset", OFFSETS)
@pytest.mark.parametrize("causal", [False, True])
def test_offsets_add_nothing_to_the_gradients_error(device, offset, causal):
    qkv = OFFSETS[offset](*inputs(1, 1, 384, 384, 128, BF16, device, grad=False))
    leaves = {name: x.requires_grad_() for name, x in zip("qkv", qkv, strict=True)}
    wanted = expected(*qkv, causal=causal)
    kernel, twin = (
        errors(results(run(provider, *qkv, is_causal=causal), None, leaves), wanted)
        for provider in ("fp8", "fp8_emulated")
    )
    # Beside 60, 8 bits hold a query in steps of 0.5, which moves each weight of a sharp row by about 0.15.
    assert max(kernel.values()) < (0.2 if offset == "channels" else 0.05), kernel
    assert twin == pytest.approx(kernel, rel=0.2, abs=0.01)


@kernel_and_twin
@pytest.mark.parametrize("causal", [False, True])
def test_sinks_and_the_log_sum_exp_see_the_keys_offset(device, provider, causal):
    q, k, v = inputs(1, 2, 200, 200, 64, BF16, device, kv_heads=1)
    k = (k + 2 * torch.randn(64).to(k)).detach().requires_grad_()
    sinks = torch.tensor([5.0, 3.0], device=device)
    found = results(
        *run(provider, q, k, v, sinks=sinks, is_causal=causal, return_lse=True),
        {"q": q, "k": k, "v": v, "sinks": sinks},
    )
    found = errors(found, expected(q, k, v, sinks=sinks, causal=causal, lse=True))
    assert max(found.values()) < 0.08, found


@kernel_and_twin
@pytest.mark.parametrize("which", "qkv")
@pytest.mark.parametrize("causal, junk", [(False, math.nan), (True, math.nan), (True, math.inf)])
def test_nan_reaches_the_rows_that_see_it_and_their_gradients(device, provider, which, causal, junk):
    leaves = dict(zip("qkv", inputs(1, 2, 260, 260, 64, BF16, device), strict=True))
    if junk == math.inf:  # Both signs, so that no product with it is a number.
        leaves[which].data[0, 0, 70, 3:40] = junk * torch.randn(37).sign().to(device)
    else:
        leaves[which].data[0, 0, 70, 3] = junk
    found = results(run(provider, *leaves.values(), is_causal=causal), None, leaves)
    rows = torch.arange(260, device=device)
    spoilt = rows == 70 if which == "q" else rows >= (70 if causal else 0)
    assert torch.equal(found["out"][0, 0].isnan().any(1), spoilt)
    assert found["dq"][0, 0, spoilt].isnan().any(1).all() and found["dk"][0, 0].isnan().any()
    assert all(x[0, 1].isfinite().all() for x in found.values())
