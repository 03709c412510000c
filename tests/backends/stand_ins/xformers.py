"""xformers' memory-efficient attention."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F

from tests.backends.stand_ins.core import HALF, attend, each_sequence, real, require_readable


@dataclass
class LocalAttentionFromBottomRightMask:
    window_left: int | None
    window_right: int | None


@dataclass
class LowerTriangularFromBottomRightMask(LocalAttentionFromBottomRightMask):
    window_left: None = None
    window_right: int = 0


@dataclass
class BlockDiagonalMask(LocalAttentionFromBottomRightMask):
    offsets: tuple

    def _from_seqlens(cls, q_seqlen, kv_seqlen, device):
        lengths = q_seqlen, kv_seqlen or q_seqlen
        return cls(None, None, [torch.tensor([0, *accumulate(x)], dtype=torch.int32) for x in lengths])

    def _causal(self):
        assert (self.offsets[0].diff() <= self.offsets[1].diff()).all(), "a block has too few keys"
        return replace(self, window_right=0)

    def _local(self, window_size):
        return replace(self, window_left=window_size - 1, window_right=0)

    _real = partial(real, "xformers_biases")
    from_seqlens = classmethod(_real("BlockDiagonalMask.from_seqlens", _from_seqlens))
    make_causal_from_bottomright = _real("BlockDiagonalMask.make_causal_from_bottomright", _causal)
    make_local_attention_from_bottomright = _real(
        "BlockDiagonalMask.make_local_attention_from_bottomright", _local
    )


def _attention(query, key, value, attn_bias, p, scale):
    require_readable(query, key, value)
    assert query.dtype in (*HALF, torch.float32) and query.shape[-1] % 8 == value.shape[-1] % 8 == 0
    assert query.shape[2:-1] == key.shape[2:-1], "heads don't broadcast"
    trains = any(x.requires_grad for x in (query, key, value))
    assert query.dim() == 4 or not trains, "groups have no backward"
    q, k, v = (x.flatten(2, -2) for x in (query, key, value))
    if isinstance(attn_bias, torch.Tensor):
        require_readable(attn_bias)
        assert attn_bias.dtype == q.dtype and attn_bias.shape == (len(q), q.shape[2], q.shape[1], k.shape[1])
        out, lse = attend(q, k, v, scale, bias=attn_bias if trains else attn_bias.detach(), dropout_p=p)
        return out, F.pad(lse, (0, -lse.shape[2] % 32), value=torch.inf)
    left, right = (None, None) if attn_bias is None else (attn_bias.window_left, attn_bias.window_right)
    one = partial(attend, scale=scale, left=left, right=right, dropout_p=p)
    if isinstance(attn_bias, BlockDiagonalMask):
        assert len(q) == 1
        out, lse = each_sequence(one, q[0], k[0], v[0], *attn_bias.offsets)[0][None], None
    else:
        out, lse = one(q, k, v)
    return out.view(*query.shape[:-1], -1), lse


def _with_autograd(query, key, value, attn_bias, p, scale):
    return _attention(query, key, value, attn_bias, p, scale)[0]


@torch.no_grad()
def _with_lse(query, key, value, attn_bias, scale):
    return _attention(query, key, value, attn_bias, 0.0, scale)


_BIASES = BlockDiagonalMask, LocalAttentionFromBottomRightMask, LowerTriangularFromBottomRightMask
_FUNCTIONS = {
    "memory_efficient_attention": _with_autograd,
    "memory_efficient_attention_forward_requires_grad": _with_lse,
}
XFORMERS = {
    "xformers": {"__version__": "0.0.35", "_has_cpp_library": True},
    "xformers._cpp_lib": {"_cpp_library_load_exception": None},
    "xformers.ops": {name: real("xformers", name, body) for name, body in _FUNCTIONS.items()},
    "xformers.ops.fmha": {},
    "xformers.ops.fmha.attn_bias": {kind.__name__: kind for kind in _BIASES},
}


def _needs_mslk(name):
    raise AttributeError("mslk could not be imported; install it from the index of your PyTorch build")


# From 0.0.36 it has no extension of its own, and imports whether or not `mslk` does.
OVER_MSLK = XFORMERS | {"xformers": {"__version__": "0.0.36", "_has_cpp_library": False}}
WITHOUT_MSLK = OVER_MSLK | {"xformers.ops": {"__getattr__": _needs_mslk}}
