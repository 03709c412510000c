"""What `masks.sequences` checks. Its meaning is tested with the other kinds."""

import pytest
import torch

from attention_dispatch import InvalidArguments, attention_dispatch, masks

OFFSETS = torch.tensor([0, 3, 8])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"key_cu_seqlens": OFFSETS}, "pass both"),
        ({"cu_seqlens": OFFSETS.flip(0)}, "does not rise"),
        ({"cu_seqlens": OFFSETS * 2}, "end at 16 queries"),
        ({"cu_seqlens": OFFSETS, "lengths": [1]}, "pass 2"),
        ({"key_lengths": [4, -1]}, "negative"),
        ({"key_lengths": [4, 1, 2]}, "batch size is 3"),
        ({"window": 3}, "left, right"),
        ({"window": (-1, 0)}, "0 or more"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(InvalidArguments, match=words):
        attention_dispatch(*torch.zeros(3, 2, 1, 8, 4), masks.sequences(**arguments))


def test_it_copies_its_tensors():
    offsets, lengths = OFFSETS.int(), torch.tensor([2, 4], dtype=torch.int32)
    mask = masks.sequences(offsets, key_lengths=lengths)
    before = mask.to_dense(8, 8)
    offsets[1] = lengths[0] = 1
    assert torch.equal(mask.to_dense(8, 8), before) and before.sum() == 3 * 2 + 5 * 4
