"""A drop-in's varlen and cache calls on the outside libraries: each is right, or declined."""

import random
from contextlib import suppress

import pytest
import torch

from attention_dispatch import UnsupportedCall, attention_provider, record
from attention_dispatch.drop_in import flash_attn, flash_attn_interface
from tests.drop_in.flash_calls import Sizes, assert_agree, cached, varlen, with_nan_tail


def padded(*arguments):
    return with_nan_tail(varlen(*arguments), 5)


@pytest.mark.parametrize(
    ("provider", "name"), [("flash", "flash_2"), ("flash_3", "flash_3"), ("xformers", "xformers")]
)
@pytest.mark.parametrize(
    ("library", "kind", "features"),
    [
        (flash_attn, varlen, ""),
        (flash_attn_interface, varlen, "used"),
        (flash_attn, cached, ""),
        (flash_attn, padded, "window"),
    ],
    ids=["varlen", "used", "cached", "padded"],
)
def test_drawn_calls(stand_in, provider, name, library, kind, features):
    stand_in(name)
    torch.manual_seed(0)
    with attention_provider(provider, fallback="error"), record() as calls:
        for seed in range(12):
            call = kind(random.Random(seed), Sizes(torch.bfloat16), features)
            if provider == "xformers":  # It returns no log-sum-exp under autograd.
                call = call._replace(qkv=[x.detach() for x in call.qkv])
            wanted = call.expected()
            with suppress(UnsupportedCall):
                assert_agree(call.on(library), wanted)
    assert len(calls) >= 3 and {x.provider for x in calls} == {provider}
