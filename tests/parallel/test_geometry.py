"""Layouts, blocks and merging, in one process."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_dispatch.kernels.merge import merge
from attention_dispatch.kernels.problem import Part
from attention_dispatch.masks.band import Band
from attention_dispatch.parallel.attention.blocks import visible_blocks
from attention_dispatch.parallel.comm import wire
from attention_dispatch.parallel.comm.layout import LAYOUTS, even_lengths, narrowed, spans_of
from tests import reference

quick = settings(max_examples=200, derandomize=True, deadline=None)
sides = st.none() | st.integers(-30, 30)
ranks = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(0, 3)), min_size=1, max_size=4)


def flat(spans):
    return [position for span in spans for position in span]


@quick
@given(st.integers(0, 70), st.integers(1, 8))
def test_even_layouts_are_those_of_tensor_split(total, size):
    chunks = [chunk.tolist() for chunk in torch.arange(total).tensor_split(2 * size)]
    zigzag = spans_of(even_lengths(total, size, "zigzag"), "zigzag")
    assert list(map(flat, zigzag)) == [chunks[rank] + chunks[-1 - rank] for rank in range(size)]
    contiguous = spans_of(even_lengths(total, size, "contiguous"), "contiguous")
    assert list(map(flat, contiguous)) == [chunk.tolist() for chunk in torch.arange(total).tensor_split(size)]


@quick
@given(ranks, st.sampled_from(LAYOUTS), sides, sides)
def test_blocks_show_each_score_of_the_band_once(lengths, layout, lower, upper):
    q_lens, k_lens, prefixes = zip(*lengths, strict=True)
    band = Band(lower, upper)
    shown = torch.zeros(sum(q_lens + prefixes), sum(k_lens + prefixes), dtype=torch.int64)
    for q_spans in spans_of(q_lens, layout, prefixes):
        for k_spans in spans_of(k_lens, layout, prefixes):
            for block in visible_blocks(band, q_spans, k_spans):
                rows, keys = (
                    torch.tensor(flat(narrowed(*x))) for x in [(q_spans, block.rows), (k_spans, block.keys)]
                )
                keep = block.band.keeps(torch.arange(len(rows))[:, None], torch.arange(len(keys)))
                assert keep.any(0).all() and keep.any(1).all()
                shown[rows[:, None], keys] += keep
    assert torch.equal(
        shown, band.keeps(torch.arange(len(shown))[:, None], torch.arange(shown.shape[1])).long()
    )


def check_merge(merging, count, dtype, value_dim, device):
    torch.manual_seed(0)
    q, k = torch.randn(2, 3, 45, 8, device=device) * 3, torch.randn(2, 3, 10 * count, 8, device=device)
    v = torch.randn(2, 3, 10 * count, value_dim, device=device)
    keep = torch.zeros(45, 10 * count, dtype=torch.bool, device=device)
    parts = []
    for number in range(count):
        rows, keys = slice(3 * number, 45 - 2 * number), slice(10 * number, 10 * number + 10)
        keep[rows, keys] = True
        keep[20], keep[21, :10] = False, False
        out, lse = reference.attention(q[:, :, rows], k[:, :, keys], v[:, :, keys], keep=keep[rows, keys])
        out = out.to(dtype if number else torch.float32).transpose(1, 2).contiguous().transpose(1, 2)
        parts.append(Part(out, lse.float(), rows.start))
    expected, expected_lse = reference.attention(q, k, v, keep=keep)
    for out in (torch.empty_like(expected, dtype=dtype), parts[0].out):
        lse = merging(parts, out)
        assert reference.relative_error(out, expected) < max(torch.finfo(dtype).eps, 1e-6)
        assert not out[:, :, 20].any() and torch.equal(lse == -math.inf, expected_lse == -math.inf)
        assert reference.relative_error(lse.nan_to_num(neginf=0), expected_lse.nan_to_num(neginf=0)) < 1e-6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "count, dtype, dim", [(1, torch.float32, 8), (2, torch.float16, 40), (5, torch.bfloat16, 128)]
)
def test_merged_parts_equal_the_whole(count, dtype, dim, device):
    check_merge(merge, count, dtype, dim, device)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 3, st.sampled_from([0, 1, 3, 8, 16])), min_size=1, max_size=2),
    st.permutations(range(4)),
    st.sampled_from([torch.bool, torch.bfloat16, torch.float64]),
    st.integers(0, 1),
)
def test_tensors_of_any_layout_survive_the_wire(shapes, order, dtype, offset):
    tensors = []
    for shape in shapes:
        values = torch.randint(0, 2 if dtype == torch.bool else 200, (math.prod(shape) + offset,)).to(dtype)
        tensors.append(values[offset:].as_strided(shape, torch.empty_permuted(shape, order).stride()))
    buffer = wire.pack(tensors).clone()
    bundle = wire.bundle_of(tuple(shapes), dtype)
    assert len(buffer) == bundle.nbytes
    assert all(map(torch.equal, bundle.unpack(buffer), tensors))
