"""What `auto` puts ahead of SDPA on a GPU. The rules read only shapes, so CPU tensors stand in."""

from unittest import mock

import pytest
import torch

from attention_dispatch import request
from attention_dispatch.auto import rules

OURS = ("triton", "native_flash")


@pytest.fixture(autouse=True)
def hopper():
    with mock.patch.dict(request._generations, {-1: 90}), mock.patch.dict(rules._planned, clear=True):
        yield


def ahead(q_len, k_len, *, dim=128, dtype=torch.bfloat16, trains=False):
    q, k = (torch.empty(1, 24, n, dim, dtype=dtype) for n in (q_len, k_len))
    return rules._ahead_of_sdpa(q, k, k, trains)


def test_only_long_calls_in_16_bits_leave_sdpa():
    assert ahead(4096, 4096)[0] == ahead(4173, 4173, trains=True)[0] == "triton"
    assert ahead(128, 128) == ahead(1, 4096) == ahead(32768, 512) == ()
    assert ahead(4096, 4096, dtype=torch.float32) == ahead(4096, 4096, dim=256) == ()


@pytest.mark.parametrize(
    "generation, expected", [(80, ()), (100, ("native_flash",)), (103, ("native_flash",))]
)
def test_other_gpus_leave_sdpa_only_to_avoid_cudnn(generation, expected):
    request._generations[-1] = generation
    assert ahead(4096, 4096) == ()
    assert ahead(704, 704, trains=True) == expected


def test_new_shapes_stop_going_to_cudnn_and_old_ones_stay():
    lengths = range(100, 100 + rules.MOST_PLANS + 3)
    assert [ahead(1, n) for n in [*lengths, *lengths]] == ([()] * rules.MOST_PLANS + [OURS] * 3) * 2
    assert ahead(1, 500, dim=64) == ()


def test_training_reaches_cudnn_only_through_the_provider_that_works_round_its_faults():
    assert ahead(704, 704) == ()
    assert (
        ahead(704, 704, trains=True) == ahead(1, 768, trains=True) == ahead(1920, 1920, trains=True) == OURS
    )
    assert ahead(768, 768, trains=True) == ("native_cudnn", *OURS)
    assert ahead(768, 768, dim=256, trains=True) == ("native_cudnn", "native_flash")


class CountsProviders(torch.nn.Module):
    def forward(self, q):
        return torch.full((), len(rules._ahead_of_sdpa(q, q, q, False)))


def test_a_dynamic_graph_avoids_cudnn_at_every_length():
    short, long = (torch.empty(1, 8, n, 128, dtype=torch.bfloat16) for n in (300, 4096))
    for dynamic, expected in [(False, [0, 3]), (True, [2, 2])]:
        torch.compiler.reset()
        compiled = torch.compile(CountsProviders(), backend="eager", dynamic=dynamic, fullgraph=True)
        assert [compiled(short), compiled(long)] == expected
