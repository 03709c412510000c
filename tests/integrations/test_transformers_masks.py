"""Our reading of transformers' masks, against the tensors that it builds for SDPA."""

import pickle
import random

import pytest
import torch
from transformers import masking_utils as library

from attention_dispatch.integrations.layer_mask import LayerMask
from attention_dispatch.integrations.transformers_masks import build_mask

pytestmark = pytest.mark.usefixtures("installed")


def draw(seed, device="cpu"):
    """The arguments of a random mask, with queries somewhere among the keys, as caches place them."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    k_start, k_len = rng.choice([0, 3]), rng.randint(2, 12)
    q_len = rng.randint(2, k_len)
    q_start = k_start + rng.randint(0, k_len - q_len)
    ids = torch.randint(-1, 3, (2, k_start + k_len), device=device)
    function = rng.choice(
        [
            library.causal_mask_function,
            library.bidirectional_mask_function,
            library.sliding_window_causal_mask_function(rng.randint(1, 6)),
            library.sliding_window_bidirectional_mask_function(rng.randint(0, 6)),
            library.chunked_causal_mask_function(rng.randint(1, 5), torch.tensor([0, 2], device=device)),
        ]
    )
    if rng.random() < 0.4:
        function = library.and_masks(function, library.packed_sequence_mask_function(ids))
    if rng.random() < 0.4:
        function = library.or_masks(function, library.blockwise_overlay(ids.flip(1)))
    padding = torch.rand(2, q_start + q_len, device=device) > 0.3 if rng.random() < 0.5 else None
    return dict(
        batch_size=2, q_length=q_len, kv_length=k_len, q_offset=q_start, kv_offset=k_start,
        mask_function=function, attention_mask=padding, allow_is_causal_skip=False, device=device,
    )  # fmt: skip


def test_random_masks_become_equal_structures():
    for seed in range(300):
        mask = build_mask(**draw(seed))
        assert isinstance(mask, LayerMask), seed
        assert torch.equal(mask.dense(), library.sdpa_mask(**draw(seed))), seed


@pytest.mark.skipif(
    not hasattr(library, "remap_positions_for_packed_sequence"), reason="older releases have no such mask"
)
def test_rules_over_each_documents_own_positions():
    positions = torch.tensor([[3, 4, 5, 6, 7, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4, 5, 2, 3]])
    documents = library.packed_sequence_mask_function(library.find_packed_sequence_indices(positions))
    blocks = library.blockwise_overlay(torch.tensor([[-1, 0, 0, -1, 1, 1, 1, -1, -1]] * 2))
    sizes = dict(batch_size=2, q_length=9, kv_length=9, allow_is_causal_skip=False)
    for rule in (
        library.causal_mask_function,
        library.sliding_window_causal_mask_function(3),
        library.sliding_window_bidirectional_mask_function(2),
        library.chunked_causal_mask_function(2, torch.tensor([0, 1])),
        blocks,
    ):
        remapped = library.remap_positions_for_packed_sequence(rule, positions)
        whole = library.and_masks(library.or_masks(remapped, blocks), documents)
        for function, structured in [(whole, rule is not blocks), (remapped, False)]:
            mask = build_mask(**sizes, mask_function=function)
            assert isinstance(mask, LayerMask) == structured
            assert torch.equal(mask, library.sdpa_mask(**sizes, mask_function=function))


def test_no_value_is_read_off_the_device():
    for seed in range(20):  # A meta tensor has no values, so any read would raise.
        assert isinstance(build_mask(**draw(seed, "meta"))[:, :, 1:], LayerMask)


def test_a_models_own_rule_gives_a_tensor():
    arguments = draw(0)
    arguments["mask_function"] = library.and_masks(
        library.causal_mask_function, lambda b, h, q, k: k % 2 == 0
    )
    assert torch.equal(build_mask(**arguments), library.sdpa_mask(**arguments))


@pytest.mark.parametrize(
    "use",
    [
        lambda mask: mask[:, 0, -1],
        lambda mask: mask[1:],
        lambda mask: mask[..., ::2],
        lambda mask: mask[..., None, :],
        lambda mask: mask[..., : torch.tensor(1)],
        lambda mask: mask[:, :, 1:1],
        lambda mask: ~mask[:, :, 1:],
        lambda mask: ~mask,
        lambda mask: mask == 0,
        lambda mask: 1.0 - mask.to(torch.float32),
        lambda mask: torch.ones(1, dtype=torch.bool) & mask,
        lambda mask: torch.cat([mask, mask], dim=-1),
        lambda mask: torch.zeros(mask.shape).masked_fill(mask, 2.0),
        lambda mask: mask.transpose(-1, -2),
    ],
)
def test_a_model_may_use_the_mask_as_a_tensor(use):
    assert torch.equal(use(build_mask(**draw(1))), use(library.sdpa_mask(**draw(1))))


def test_what_a_model_writes_to_the_mask_reaches_attention():
    mask = build_mask(**draw(1))
    mask[..., 0] = False
    assert not mask.for_attention()[..., 0].any()


def test_a_range_of_rows_and_keys_keeps_its_structure():
    for seed in range(300):
        rng, mask, expected = random.Random(seed), build_mask(**draw(seed)), library.sdpa_mask(**draw(seed))
        for _ in range(2):
            rows, keys = (
                rng.choice([slice(None), slice(-n, None), slice(n), slice(n // 2, n), slice(n - 1, 99)])
                for n in (rng.randint(1, size) for size in mask.shape[2:])
            )
            index = rng.choice([(..., rows, keys), (..., keys), (slice(None), slice(None), rows)])
            mask, expected = mask[index], expected[index]
            assert mask.size() == expected.size(), seed
            kept = mask.for_attention().to_dense(*mask.shape[2:])
            assert torch.equal(kept.expand(mask.shape), expected), seed


def test_a_slice_shares_writes_with_the_whole_mask():
    mask = build_mask(1, 4, 4, mask_function=library.causal_mask_function)
    first, last = mask[:, :, :2], mask[:, :, 2:]
    first[..., 0] = False
    mask[..., 1] = False
    assert mask.for_attention()[0, 0, :, 0].tolist() == [False, False, True, True]
    assert not last.for_attention()[..., 1].any()


def test_moving_and_pickling_keep_the_structure():
    mask = build_mask(**draw(1))
    assert mask.to("cpu", non_blocking=True).for_attention() is mask.structure
    assert torch.equal(pickle.loads(pickle.dumps(mask)).dense(), mask.dense())
