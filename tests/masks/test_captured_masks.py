"""While a CUDA graph is captured, a mask's tensors leave the CPU only from pinned memory, without a wait.

The meta device plays the GPU here. tests/kernels/gpu/test_masks.py captures real graphs.
"""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attention_dispatch import attention_dispatch
from attention_dispatch.backends.lowering import flex_mods
from attention_dispatch.masks.parts import split
from attention_dispatch.masks.rule import rule_of
from attention_dispatch.request import Request
from tests.mask_examples import KINDS, example

META = torch.device("meta")
TENSOR_KINDS = [kind for kind in KINDS if kind not in ("causal", "window")]


class Copies(TorchDispatchMode):
    """Notes, for each copy from the CPU, whether a graph could capture it."""

    def __init__(self):
        super().__init__()
        self.pinned, self.capturable = [], []

    def pin(self, tensor):
        self.pinned.append(tensor.clone())
        return self.pinned[-1]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and kwargs.get("device") == META:
            self.capturable.append(kwargs.get("non_blocking") and any(args[0] is x for x in self.pinned))
        return func(*args, **kwargs or {})


@pytest.fixture
def copies(monkeypatch):
    mode = Copies()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: mode.pin(tensor))
    return mode


QKV = torch.empty(3, 2, 2, 20, 8, device=META)
ROUTES = {
    "rule": lambda mask: rule_of(mask, 20, 20, META),
    "dense": lambda mask: (mask & torch.zeros(20)).to_dense(20, 20, device=META),
    "call": lambda mask: attention_dispatch(*QKV, mask & torch.zeros(20), provider="native_math"),
    "flex": lambda mask: flex_mods.mask_mod(Request(*QKV, 1.0, *split(mask | mask, False, 20, 20))),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", TENSOR_KINDS)
def test_every_copy_can_be_captured(copies, kind, route):
    mask, _ = example(kind, random.Random(0), 2, 2, 20, 20)
    with copies:
        ROUTES[route](mask)
    assert copies.capturable and all(copies.capturable)
