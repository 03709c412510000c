"""SageAttention 1 and 2, with their faults but without their 8-bit rounding."""

import torch
import torch.nn.functional as F

from tests.backends.stand_ins import streams
from tests.backends.stand_ins.core import HALF, attend, each_sequence, real

KERNELS = [f"sageattn_qk_int8_pv_{x}" for x in ("fp16_triton", "fp16_cuda", "fp8_cuda", "fp8_cuda_sm90")]


def _kernel(q, k, v, scale, causal, *, version, keep=None, float16_values=True):
    assert not causal or (q.shape[1] == k.shape[1] and keep is None), "causal needs equal lengths, no mask"
    assert q.shape[3] == v.shape[3] and q.shape[3] <= 128 and (version == 2 or q.shape[3] in (64, 96, 128))
    assert q.stride(3) == k.stride(3) == v.stride(3) == 1
    assert q.dtype in HALF or (version == 1 and q.dtype == torch.float32)
    q, k, v = q.detach().nan_to_num(), k.detach().nan_to_num(), v.detach()  # As rounding to int8 does.
    if float16_values:
        v = v.half().to(v.dtype)
    if version == 1 and not causal:  # The end of the last block of keys is counted, with scores of 0.
        k, v = (F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k, v))
    bias = None if keep is None else torch.where(keep, 0, -1e6)
    return attend(q, k, v, scale, None, 0 if causal else None, bias=bias)


def _smoothed(k, version):
    mean = k.mean(-3, keepdim=True)
    return k.sub_(mean) if version == 1 else k - mean


def _through_channel_scales(v, smooth):
    """NaN in a channel with no range, or too little for its scale to fit in float32."""
    mean = v.float().mean(1, keepdim=True) if smooth else 0
    scale = 448 / (v.float() - mean).abs().amax(1, keepdim=True)
    return ((v.float() - mean) * scale / scale + mean).to(v.dtype)


def _chosen():
    """The kernel that version 2's `sageattn` picks."""
    capability = torch.cuda.get_device_capability()
    return {(8, 0): "fp16_cuda", (8, 6): "fp16_triton"}.get(capability, "fp8_cuda")


def _batched(version, name):
    def body(
        *,
        q,
        k,
        v,
        tensor_layout,
        is_causal,
        sm_scale,
        smooth_k=True,
        return_lse=False,
        attn_mask=None,
        quantization_backend="triton",
        qk_quant_gran="per_thread",
        pv_accum_dtype="fp32+fp32",
        smooth_v=False,
    ):
        assert quantization_backend in ("triton", "cuda") and qk_quant_gran in ("per_warp", "per_thread")
        assert not name.endswith("sm90") or pv_accum_dtype == "fp32+fp32"
        assert attn_mask is None or attn_mask.dtype == torch.bool
        if tensor_layout == "HND":
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if smooth_k and version == 1:
            k = _smoothed(k, version)
        kernel = _chosen() if name == "sageattn" and version == 2 else name
        if "cuda" in kernel or quantization_backend == "cuda":
            streams.launch_on_default_stream()
        assert "fp16_cuda" not in kernel or k.shape[1] >= 64, "it reads stale shared memory as values"
        float16 = version == 1 or "fp16" in kernel
        if not float16:
            v = _through_channel_scales(v, smooth_v and pv_accum_dtype == "fp32")
        out, lse = _kernel(
            q, k, v, sm_scale, is_causal, version=version, keep=attn_mask, float16_values=float16
        )
        out = out.transpose(1, 2) if tensor_layout == "HND" else out
        return (out, lse) if return_lse else out

    return real(f"sage_{version}", name, body)


def _varlen(version):
    def body(
        *, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, sm_scale, smooth_k
    ):
        def one(q, k, v):
            return _kernel(q, k, v, sm_scale, is_causal, version=version)

        assert not streams.now.capturing, "it sizes its scales by a sum that it reads from the device"
        k = _smoothed(k, version) if smooth_k else k
        return each_sequence(one, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)[0]

    return real(f"sage_{version}", "sageattn_varlen", body)


SAGE_1 = {"sageattention": {"sageattn": _batched(1, "sageattn"), "sageattn_varlen": _varlen(1)}}
SAGE_2 = {
    "sageattention": {"sageattn_varlen": _varlen(2), **{x: _batched(2, x) for x in ("sageattn", *KERNELS)}},
    "sageattention.core": {"SM80_ENABLED": True, "SM89_ENABLED": True, "SM90_ENABLED": True},
}
