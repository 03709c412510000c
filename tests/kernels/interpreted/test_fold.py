import random

import pytest
import torch

from attention_dispatch.kernels.portable.fold import fold


@pytest.mark.parametrize("seed", range(12))
def test_drawn_shapes_and_strides_sum_as_in_float64(device, seed):
    draw = random.Random(seed)
    batch, heads, rows, keys = (draw.choice(sizes) for sizes in ((1, 2), (1, 3), (1, 7), (1, 49, 300)))
    batch_parts, head_parts = draw.choice([(1, 1), (19, 1), (1, 4), (3, 7)])
    shape = batch_parts * batch, head_parts * heads, rows, keys
    source = torch.empty_permuted(shape, draw.sample(range(4), 4), device=device)
    source.copy_(torch.randn(shape, generator=torch.Generator().manual_seed(seed)))
    padded = torch.full((batch, heads, rows, keys + 3), 7.0, device=device)
    fold(source, padded[..., :keys])
    wanted = source.double().reshape(batch_parts, batch, head_parts, heads, rows, keys).sum((0, 2))
    assert (padded[..., :keys] - wanted).norm() < 1e-6 * wanted.norm()
    assert (padded[..., keys:] == 7).all()


def test_a_copy_keeps_the_values_that_hide_keys(device):
    source = torch.tensor([[[[-torch.inf, torch.finfo(torch.half).min, 1.5]]]], device=device).half()
    assert torch.equal(fold(source, torch.empty_like(source)), source)
