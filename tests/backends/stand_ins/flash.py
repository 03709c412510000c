"""FlashAttention 2, 3 and 4."""

import torch

from tests.backends.stand_ins.core import HALF, attend, each_sequence, real, require_readable


def _functions(library, *, left_out=(), lse="flag"):
    """`lse` is how version 3 returns it: on a "flag" or "always"."""
    version = {"flash_2": 2, "flash_4": 4}.get(library, 3)

    def body(
        *,
        q,
        k,
        v,
        softmax_scale,
        causal,
        window_size,
        softcap,
        deterministic,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=None,
        max_seqlen_k=None,
        dropout_p=0.0,
        learnable_sink=None,
        return_attn_probs=False,
        return_lse=False,
    ):
        require_readable(q, k, v)
        assert q.dtype in (HALF[1:] if "FP16" in left_out else HALF)
        assert q.shape[-1] <= 256 and (version == 2 or q.shape[-1] % 8 == 0)
        assert version == 4 or q.shape[-1] == v.shape[-1]
        assert not (softcap and dropout_p), "softcapping does not support dropout"
        left, right = window_size
        if version == 4:
            assert all(side is None or side >= 0 for side in window_size), "None, not -1, is no limit"
        else:
            left, right = (None if side < 0 else side for side in window_size)
        assert "LOCAL" not in left_out or (left, right) == (None, None), "this build has no windows"
        if version == 2 and right is not None and right >= (max_seqlen_k or k.shape[1]):
            right = None  # It does so even where the queries are more than the keys.

        def one(q, k, v):
            own = {"softcap": softcap, "dropout_p": dropout_p, "sinks": learnable_sink}
            return attend(q, k, v, softmax_scale, left, 0 if causal else right, **own)

        if cu_seqlens_q is None:
            out, logs = one(q, k, v)
        else:
            out, logs = each_sequence(one, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        if out.requires_grad and not torch.compiler.is_compiling():
            widest = 128 if "HDIM192" in left_out else 192
            too_wide = library == "flash_3" and deterministic and q.shape[-1] > widest
            out = _Backward.apply(out, "BACKWARD" not in left_out, too_wide)
        if version == 4:
            return out, logs if return_lse else None
        logs = logs.detach()  # Their backward drops its gradient without a word.
        if version == 2:
            return (out, logs.masked_fill(logs.isneginf(), torch.inf), None) if return_attn_probs else out
        return (out, logs) if return_attn_probs or lse == "always" else out

    return {name: real(library, name, body) for name in ("flash_attn_func", "flash_attn_varlen_func")}


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, out, is_built, too_wide):
        ctx.is_built, ctx.too_wide = is_built, too_wide
        return out.clone()

    @staticmethod
    def backward(ctx, grad):
        assert ctx.is_built, "this build has no backward"
        assert not ctx.too_wide, "the kernel for head size 256 has no deterministic backward"
        return grad, None, None


def _config(*left_out):
    names = ("BACKWARD", "LOCAL", "SOFTCAP", "FP16", "VARLEN", "HDIM192", "HDIM256", "SM8x")
    return {"CONFIG": {"build_flags": {f"FLASHATTENTION_DISABLE_{x}": x in left_out for x in names}}}


_FORWARD_ONLY = ("BACKWARD", "LOCAL", "FP16")

FLASH_2 = {
    "flash_attn": {"__version__": "2.8.3.post2"},
    "flash_attn.flash_attn_interface": _functions("flash_2"),
}
FLASH_3 = {"flash_attn_interface": _functions("flash_3"), "flash_attn_config": _config()}
FLASH_3_NO_192 = {
    "flash_attn_interface": _functions("flash_3", left_out=["HDIM192"]),
    "flash_attn_config": _config("HDIM192"),
}
FLASH_3_OLD = {"flash_attn_interface": _functions("flash_3_old", lse="always")}
FA3_FWD = {
    "fa3_fwd_interface": _functions("fa3_fwd", left_out=_FORWARD_ONLY),
    "fa3_fwd_config": _config(*_FORWARD_ONLY),
}
FLASH_4 = {"flash_attn": {}, "flash_attn.cute": {"__version__": "0.0.0", **_functions("flash_4")}}
