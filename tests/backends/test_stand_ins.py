"""Every adapter on its stand-in, through the conformance suite and on calls drawn at random."""

import random

import pytest
import torch

from attention_dispatch import attention_dispatch, attention_provider, masks
from attention_dispatch.conformance import verify
from tests.backends.checks import check, inputs, reason
from tests.backends.stand_ins import PAIRS, core

pytestmark = pytest.mark.slow


pairs = pytest.mark.parametrize(("provider", "library"), PAIRS)

_NO_BACKWARD = "causal-gqa keys-left-padded keys-and-causal documents-causal bottom-right-fewer-keys"
_FLASH = f"{_NO_BACKWARD} window-both-sides softcap grad-lse grad-sinks grad-keys-gqa grad-documents-causal"
# Cases that must be served, and not merely declined.
SERVED = {
    "flash_2": f"{_FLASH} grad-dropout-causal",
    "flash_3": _FLASH,
    "flash_3_old": "grad-causal window-causal keys-with-holes",
    "fa3_fwd": f"{_NO_BACKWARD} sinks softcap",
    "flash_4": _FLASH,
    "xformers": "gqa float32 grad-bias grad-dense-empty-row grad-window-causal keys-all-hidden",
    "transformer_engine": "grad-softcap-tight bias grad-documents-causal causalbias-lower-right",
    "sage_1": "plain cross causal-fewer-keys keys-with-holes documents-causal",
    "sage_2": "plain cross causal-fewer-keys keys-with-holes documents-causal",
    "kernels": "plain causal-more-keys keys-with-holes",
    "fla": "grad-causal grad-window-causal causal-more-keys packed-causal",
}
# They test arithmetic, which a stand-in does not share with its library, or repeat a case at more cost.
_LEFT_OUT = ["!long-sum", "!dense-fresh-masks", "!float-min-first-tile", "!causal-whole-tiles"]


@pairs
def test_conforms(stand_in, provider, library):
    stand_in(library)
    served = SERVED[library].split()
    # The other providers of a library differ only in the last step.
    is_first = provider == next(name for name, own in PAIRS if own == library)
    is_main = is_first and library not in ("kernels", "flash_3", "flash_3_old")
    report = verify(provider, cases=_LEFT_OUT if is_main else [*served, "scale", "lse"], device="cpu")
    assert report.passed
    assert set(served) <= {outcome.case for outcome in report.outcomes if outcome.status == "right"}
    assert core.calls


def random_call(draw):
    q_len = draw.randint(1, 20)
    k_len = draw.choice([q_len, q_len, draw.randint(1, 20)])
    qkv = inputs(q_len, k_len, heads=4, kv_heads=draw.choice([2, 4]), dim=12, grad=draw.random() < 0.4)
    generator = torch.Generator().manual_seed(draw.getrandbits(32))
    rows, keys = torch.arange(q_len)[:, None], torch.arange(k_len)
    align = draw.choice(["top_left", "bottom_right"])
    diagonal = keys - rows - (k_len - q_len if align == "bottom_right" else 0)
    left, right = draw.randint(0, 12), draw.choice([0, 0, draw.randint(1, 22)])
    mask, keep = draw.choice(
        [
            (masks.sliding_window(99, 99), diagonal < 99),
            (masks.causal(align), diagonal <= 0),
            (masks.sliding_window(left, right, align=align), (diagonal >= -left) & (diagonal <= right)),
        ]
    )
    if draw.random() < 0.4:
        kept = torch.rand(2, k_len, generator=generator) < draw.choice([0.0, 0.3, 0.8, 0.8])
        mask, keep = mask & masks.key_padding(kept), keep & kept[:, None, None]
    if draw.random() < 0.4:
        ids, key_ids = (torch.randint(3, (2, n), generator=generator) for n in (q_len, k_len))
        ids = ids.sort().values if draw.random() < 0.5 else ids
        key_ids = None if q_len == k_len else key_ids
        same = ids[:, None, :, None] == (ids if key_ids is None else key_ids)[:, None, None]
        mask, keep = mask & masks.documents(ids, key_ids), keep & same
    extras = {
        "scale": draw.choice([-0.2, 0.0, 0.4]),
        "softcap": 1.5,
        "sinks": torch.randn(4, generator=generator),
        "return_lse": True,
    }
    return qkv, mask, keep, {name: value for name, value in extras.items() if draw.random() < 0.2}


@pairs
def test_random_calls_are_right_or_declined(stand_in, provider, library):
    stand_in(library)
    draw, served = random.Random(provider + library), 0
    for _ in range(80):
        qkv, mask, keep, arguments = random_call(draw)
        if reason(provider, qkv, mask, enable_gqa=True, **arguments) is None:
            check(provider, qkv, mask, keep=keep, **arguments)
            served += 1
    assert served >= 5


@pytest.mark.parametrize(
    ("provider", "library", "grad"),
    [("flash", "flash_2", True), ("flash_4", "flash_4", True), ("sage_hub", "kernels", False)],
)
@pytest.mark.parametrize("padded", [False, True])
def test_compiles_whole(stand_in, provider, library, grad, padded):
    stand_in(library)
    torch.compiler.reset()
    keep = torch.ones(2, 1, 1, 24, dtype=torch.bool) if padded else None

    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(q, k, v):
        return attention_dispatch(q, k, v, keep, is_causal=True)

    for hidden in (3, 9):
        if padded:
            keep[1, :, :, :hidden] = False
        with attention_provider(provider, fallback="error"):
            check(provider, inputs(grad=grad), keep=keep, is_causal=True, attend=attend)
