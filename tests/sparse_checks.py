"""Sparse attention in float64, a block at a time and without the package, and cases for twin and kernels."""

import itertools
import math
import random

import torch

from attention_dispatch import attention_dispatch, masks, record
from tests import reference
from tests.provider_checks import FP8_ERROR

BLOCK = 128


def clustered(batch, heads, kv_heads, q_len, k_len, dim, dtype, device, value_dim=None, seed=0):
    """Tokens lie round their block's centre, so that blocks differ in weight. Laid out as in models."""
    generator = torch.Generator().manual_seed(seed)

    def draw(count, length, width):
        centres = torch.randn(batch, length // BLOCK + 1, count, width, generator=generator)
        noise = torch.randn(batch, length, count, width, generator=generator)
        return (
            (1.2 * centres.repeat_interleave(BLOCK, 1)[:, :length] + 0.7 * noise)
            .to(device, dtype)
            .transpose(1, 2)
        )

    return draw(heads, q_len, dim), draw(kv_heads, k_len, dim), draw(kv_heads, k_len, value_dim or dim)


def sparse(q, k, v, mask=None, *, is_causal=False, **options):
    """For use under torch.compile too, where nothing is recorded."""
    choice = {"provider": "sparse", "attention_kwargs": {"min_seq": 0, **options}}
    return attention_dispatch(q, k, v, mask, is_causal=is_causal, enable_gqa=True, return_lse=True, **choice)


def run(*arguments, **options):
    with record() as calls:
        result = sparse(*arguments, **options)
    assert [call.provider for call in calls] == ["sparse"]
    return result


def expected(q, k, v, band, shown, *, top_p=None, density=None, dense_prefix=0, dense_suffix=0):
    """The output, log-sum-exp and count of skipped blocks. `band` is by row and key, `shown` by key."""
    (batch, heads, q_len, dim), k_len, dtype = q.shape, k.shape[2], q.dtype
    q, k, v = (x.cpu().double().repeat_interleave(heads // x.shape[1], 1) for x in (q, k, v))
    shown = shown.cpu().expand(batch, heads, 1, k_len)[:, :, 0]
    out, lse, skips = q.new_empty(batch, heads, q_len, v.shape[3]), q.new_empty(batch, heads, q_len), 0

    reach = None if band[0, -1] else int(band[0].sum()) - 1

    def mean(x):
        return x.mean(0).to(dtype).double()

    def is_dense(span, length):
        return span.start < dense_prefix or min(span.stop, length) > length - dense_suffix

    for b, h, row in itertools.product(range(batch), range(heads), range(0, q_len, BLOCK)):
        rows, keys, values, own = (
            slice(row, row + BLOCK),
            k[b, h].clone(),
            v[b, h].clone(),
            shown[b, h].clone(),
        )
        spans = [slice(start, start + BLOCK) for start in range(0, k_len, BLOCK)]
        spans = [span for span in spans if band[rows, span].any() and own[span].any()]
        masses = {
            span.start: own[span].sum() * (mean(q[b, h, rows]) @ mean(keys[span][own[span]]) / dim**0.5).exp()
            for span in spans
            if band[rows, span].all()
        }
        spare = (1 - top_p) * sum(masses.values()) if density is None else (1 - density) * len(spans) + 1e-3
        for start in sorted(masses, key=masses.get)[:-1]:
            span = slice(start, start + BLOCK)
            if start in (row, spans[0].start) or is_dense(rows, q_len) or is_dense(span, k_len):
                continue
            if reach is not None and start + 2 * BLOCK - 1 > row + reach:
                continue  # The first row does not see the next block whole.
            spare -= masses[start] if density is None else 1
            if spare <= 0:
                break
            keys[span], values[span], skips = (
                mean(keys[span][own[span]]),
                mean(values[span][own[span]]),
                skips + 1,
            )
            own[span] &= band.all()  # Under a band, it is dropped instead.
        out[b, h, rows], lse[b, h, rows] = reference.attention(
            q[b, h, rows], keys, values, keep=band[rows] & own
        )
    return out, lse, skips


def assert_close(found, wanted, precision):
    (out, lse), (right_out, right_lse) = ([x.cpu() for x in each[:2]] for each in (found, wanted))
    bound = FP8_ERROR if precision == "fp8" else max(2 * torch.finfo(out.dtype).eps, 1e-5)
    assert reference.relative_error(out, right_out) < bound
    empty = right_lse == -math.inf
    assert torch.equal(lse == -math.inf, empty) and not out[empty].any()
    assert reference.relative_error(lse[~empty], right_lse[~empty]) < bound


# Each is the sizes for `clustered`, a mask's name, and options.
CASES = {
    "top_p": ((1, 2, 2, 640, 640, 64), "none", {"top_p": 0.9}),
    "density-ragged": ((1, 1, 1, 641, 900, 128), "none", {"density": 0.5}),
    "causal-gqa": ((1, 2, 1, 830, 830, 64), "causal", {"top_p": 0.8}),
    "padded": ((2, 2, 1, 300, 900, 40), "keys", {"density": 0.4}),
    "causal-padded": ((2, 1, 1, 1000, 1000, 64), "causal keys", {"top_p": 0.6}),
    "mask-by-head": ((1, 2, 1, 200, 800, 64), "heads", {"top_p": 0.8}),
    "window": ((1, 1, 1, 900, 900, 20), "window", {"density": 0.6}),
    "dense-ends": (
        (1, 1, 1, 900, 900, 64),
        "none",
        {"density": 0.1, "dense_prefix": 130, "dense_suffix": 10},
    ),
    "one-query": ((1, 2, 1, 1, 700, 64), "none", {"density": 0.5}),
    "wide": ((1, 1, 1, 200, 600, 256), "none", {"density": 0.5}),
}


def random_case(seed):
    draw = random.Random(seed)
    kv_heads, q_len, k_len = draw.randint(1, 2), draw.randint(600, 900), draw.randint(800, 1100)
    sizes = draw.randint(1, 2), kv_heads * draw.randint(1, 2), kv_heads, q_len, k_len, draw.choice([16, 24])
    options = draw.choice([{"top_p": draw.uniform(0.3, 0.7)}, {"density": draw.uniform(0.1, 0.5)}])
    options |= {"dense_prefix": draw.choice([0, 1, 128]), "dense_suffix": draw.choice([0, 1, 77])}
    return sizes, draw.choice(["none", "causal", "keys", "heads", "window"]), options


def check(case, precision, dtype, device):
    sizes, kind, options = case
    (batch, heads, _, q_len, k_len, _), generator = sizes, torch.Generator().manual_seed(1)
    q, k, v = clustered(*sizes, dtype, device)
    diagonal, shown, mask = torch.arange(k_len) - torch.arange(q_len)[:, None], torch.ones(k_len).bool(), None
    band = diagonal <= (0 if "causal" in kind else k_len)
    if kind == "window":
        band, mask = (diagonal >= -600) & (diagonal <= 200), masks.sliding_window(600, 200)
    if "keys" in kind or kind == "heads":
        shown = torch.rand(batch, heads if kind == "heads" else 1, 1, k_len, generator=generator) < 0.8
        shown[0, 0, :, :150], shown[..., 384:512] = False, True
        mask = shown.to(device)
    wanted = expected(q, k, v, band, shown, **options)
    assert wanted[2] > 0
    found = run(q, k, v, mask, is_causal="causal" in kind, precision=precision, **options)
    assert_close(found, wanted, precision)


def check_hidden_keys(precision, dtype, device):
    """Whatever they hold, the rows that can't see them stay the same, bit for bit."""
    q, k, v = clustered(1, 1, 1, 900, 900, 64, dtype, device)
    keep = torch.ones(900, dtype=torch.bool, device=device)
    keep[140:200] = keep[270:384] = False
    options = {"is_causal": True, "top_p": 0.5, "precision": precision}
    first = run(q, k, v, keep, **options)
    assert not torch.equal(first[0][:, :, :700], run(q, k, v, keep, **options | {"top_p": 1})[0][:, :, :700])
    for spoilt in (50.0, math.nan):
        k, v = k.clone(), v.clone()
        # In 16 bits, a weight of zero does not hide a value's NaN in a kept block.
        k[:, :, ~keep], v[:, :, ~keep] = spoilt, spoilt if precision == "fp8" else 50.0
        k[:, :, 700:768], v[:, :, 700:768] = 50.0, 50.0
        k[:, :, 768:], v[:, :, 768:] = spoilt, spoilt
        for before, after in zip(first, run(q, k, v, keep, **options), strict=True):
            assert torch.equal(before[:, :, :700], after[:, :, :700])
