"""The drop-ins' calls on named GPUs: which kernels they launch, and that those compile and fit."""

import os
import random
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from attention_dispatch import attention_provider
from attention_dispatch.drop_in import calls, flash_attn
from tests.drop_in.flash_calls import Sizes, cached, varlen
from tests.kernels import offline

pytestmark = pytest.mark.slow
PORTABLE_BACKWARD = ["grad_query_kernel", "grad_key_value_kernel"]


def launched(capability, call):
    """The names of a call's kernels, forward and backward, less those that list tiles."""
    with offline.gpu(capability) as driver, attention_provider("auto", fallback="error"):
        out = getattr(flash_attn, call.function)(*call.qkv, **call.options)
        if out.requires_grad:
            torch.autograd.grad(out, call.qkv, out.detach())
    return [binary.name for binary in driver.binaries if binary.name != "_list"]


def sizes(dim=128, longest=700):
    return Sizes(torch.bfloat16, "cpu", dim, longest)


def test_varlen_runs_on_the_hopper_kernels():
    names = launched(90, varlen(random.Random(0), sizes()))
    assert names == ["_locate", "attention_forward", "prepare", "attention_backward", "finish"]


def test_a_deterministic_backward_is_the_portable_one():
    with mock.patch.object(calls, "_may_vary", lambda *_: True):
        names = launched(90, varlen(random.Random(0), sizes(), "deterministic"))
    assert names == ["_locate", "attention_forward", *PORTABLE_BACKWARD]


@pytest.mark.parametrize(("capability", "dim"), [(90, 128), (89, 128), (90, 256)])
def test_alibi_fits_the_portable_kernels(capability, dim):
    names = launched(capability, varlen(random.Random(0), sizes(dim), "alibi"))
    assert names[:4] == ["_locate", "_forward", *PORTABLE_BACKWARD]


@pytest.mark.parametrize("features", ["", "alibi"])
def test_a_cache_is_decoded_in_splits(features):
    call = cached(random.Random(0), sizes(longest=4000), features)
    assert launched(90, call) == ["_locate", "_decode", "_combine_splits"]
