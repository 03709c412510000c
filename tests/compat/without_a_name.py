"""Runs everyday work once for each private name of torch, in a fork whose probe can't find that name.

torch itself needs most of them, so they are hidden from us and not deleted. Prints a line of JSON for each.
"""

import json
import os
import pkgutil
import sys
import traceback
import warnings
from functools import partial
from unittest import mock

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

from tests import reference
from tests.kernels.interpreter import mended

ROW = torch.arange(20)
KEEP = ROW[:, None] // 8 == ROW // 8


def check(attend):
    qkv = [x.requires_grad_() for x in torch.randn(3, 1, 2, 20, 16).unbind()]
    out, expected = attend(*qkv), reference.attention(*qkv, keep=KEEP)[0]
    weights = torch.randn_like(out)
    actual, wanted = ((x, *torch.autograd.grad(x, qkv, weights.to(x))) for x in (out, expected))
    assert all(reference.relative_error(*pair) < 1e-5 for pair in zip(actual, wanted, strict=True))


def work():
    import attention_dispatch as ad

    ad.install()
    sdpa, ids = torch.nn.functional.scaled_dot_product_attention, ROW // 8
    blocks = create_block_mask(lambda b, h, q, k: ids[q] == ids[k], None, None, 20, 20, "cpu", 16)

    def in_a_block(*qkv):
        with ad.attention_provider("native_math"):
            return sdpa(*qkv, KEEP)

    check(partial(sdpa, attn_mask=KEEP))
    check(partial(sdpa, attn_mask=ad.masks.packed(torch.tensor([0, 8, 16, 20]))))
    check(torch.vmap(partial(sdpa, attn_mask=KEEP)))
    check(ad.bind(partial(checkpoint, in_a_block, use_reentrant=False)))
    check(torch.compile(lambda *qkv: checkpoint(in_a_block, *qkv, use_reentrant=False), backend="eager"))
    for provider in ("native_flash", "native_efficient", "native_cudnn", "triton"):
        with ad.attention_provider(provider, fallback="quiet"):
            check(partial(sdpa, attn_mask=blocks))
    with ad.record() as calls:
        check(partial(sdpa, attn_mask=KEEP, provider="triton,native"))
    return calls[0].provider


def in_a_fork(function):
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        print(json.dumps(function()), flush=True)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def without(gone):
    asked, resolve = [], pkgutil.resolve_name

    def resolve_others(path):
        asked.append(path)
        if path == gone:
            raise AttributeError(path)
        return resolve(path)

    with mock.patch("pkgutil.resolve_name", resolve_others), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        provider = work()
    said = [str(one.message) for one in caught if "attention-dispatch" in str(one.message)]
    return {"asked": [x for x in asked if x.startswith("torch")], "provider": provider, "warnings": said}


if __name__ == "__main__":
    torch.compile(lambda x: checkpoint(torch.sin, x, use_reentrant=False), backend="eager")(torch.ones(2))
    with mended():
        for name in sys.argv[1:]:
            in_a_fork(partial(without, name))
