"""SageAttention 1 and 2: 8-bit, forward only."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from attention_dispatch.backends.flash import as_sequences
from attention_dispatch.backends.lowering import sage_guards
from attention_dispatch.backends.lowering.call import Answer, LibraryCall
from attention_dispatch.backends.lowering.library import Library, installed_version, wrong_gpu
from attention_dispatch.backends.lowering.tensors import HALF
from attention_dispatch.request import Request

_BASIC = frozenset({"open", "causal"})
_VERSION_2_GPUS = ((8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (12, 1))


class SmoothingOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    smooth_k: bool = True


class TritonOptions(SmoothingOptions):
    quantization_backend: Literal["triton", "cuda"] = "triton"


class CudaOptions(SmoothingOptions):
    qk_quant_gran: Literal["per_thread", "per_warp"] = "per_thread"


class Fp16CudaOptions(CudaOptions):
    pv_accum_dtype: Literal["fp32", "fp16", "fp16+fp32"] = "fp32"
    smooth_v: bool = False


class Fp8CudaOptions(CudaOptions):
    pv_accum_dtype: Literal["fp32", "fp32+fp32", "fp32+fp16"] = "fp32+fp16"
    smooth_v: bool = False


class Sage(Library):
    """`sageattn`, which picks a kernel for the GPU. Version 2 ignores every option."""

    KERNEL_FEATURES = _BASIC | {"lse"}
    INSTALL = "pip install sageattention  # version 1; for version 2, build thu-ml/SageAttention"
    LOSSY = True
    MAX_HEAD_DIM, HEAD_DIM_STEP = 128, 64
    FUNCTION = "sageattn"
    GPUS: tuple[tuple[int, int], ...] = _VERSION_2_GPUS

    is_version_1 = False
    kind: str | None = None  # Set where the kernel is the same on every GPU.

    def version(self) -> str:
        import sageattention

        self.module = sageattention
        self.is_version_1 = not hasattr(sageattention, "sageattn_qk_int8_pv_fp16_triton")
        self.DTYPES = (*HALF, torch.float32) if self.is_version_1 else HALF
        return installed_version("sageattention")

    def kernel_features(self, request: Request) -> frozenset[str]:
        return self.KERNEL_FEATURES - {"lse"} if self.is_version_1 else self.KERNEL_FEATURES

    def own_decline(self, request: Request) -> str | None:
        if reason := super().own_decline(request):
            return reason
        if self.GPUS and not self.is_version_1 and request.capability not in self.GPUS:
            names = ", ".join([f"{major}.{minor}" for major, minor in self.GPUS])
            return wrong_gpu(request, f"of compute capability {names}")
        for x in request.qkv:
            span = max([size * stride for size, stride in zip(x.shape, x.stride(), strict=True)])
            if max(span, x.numel() // x.shape[3] * self.MAX_HEAD_DIM) >= 2**31:
                return "an input is too large for its 32-bit offsets; use provider 'fp8'"
        return None

    def kernel_kind(self, capability: tuple[int, int]) -> str:
        """The format of the values and the language of the kernel that runs, which decide its faults."""
        if self.kind is not None:
            return self.kind
        if self.is_version_1 or capability == (8, 6):
            return "fp16_triton"
        return "fp16_cuda" if capability == (8, 0) else "fp8_cuda"

    def uses_default_stream(self, request: Request, options: Any) -> bool:
        quantises_in_cuda = getattr(options, "quantization_backend", None) == "cuda"
        return quantises_in_cuda or self.kernel_kind(request.capability) != "fp16_triton"

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        kind = self.kernel_kind(torch.cuda.get_device_capability(call.query.device))
        attend = partial(self.call_kernel, options=options)
        if kind == "fp16_cuda":
            attend = partial(sage_guards.with_a_full_block, attend)
        return sage_guards.with_any_inputs(attend, call, float16_values=kind != "fp8_cuda")

    def kernel(self, call: LibraryCall, options: Any) -> Callable[..., Any]:
        function = getattr(self.functions(options), self.FUNCTION)
        return partial(function, tensor_layout="NHD", is_causal=call.causal, sm_scale=call.scale)

    def call_kernel(self, call: LibraryCall, options: Any) -> Answer:
        kernel = self.kernel(call, options)
        if self.is_version_1:
            return sage_guards.version_1(kernel, call, smooth_k=True), None
        return kernel(*call.qkv, return_lse=True) if call.want_lse else (kernel(*call.qkv), None)


class SageVarlen(Sage):
    KERNEL_FEATURES = _BASIC | {"varlen"}
    GPUS = ()  # Triton compiles it for any.
    READS_LENGTHS_ON_HOST = True
    Options = SmoothingOptions

    kind = "fp16_triton"

    def call_kernel(self, call: LibraryCall, options: Any) -> Answer:
        if call.sequences is None:
            return self.call_kernel(as_sequences(call), options)[0].unflatten(0, call.query.shape[:2]), None
        q_lengths, k_lengths, q_offsets, k_offsets = call.sequences
        sizes = q_offsets, k_offsets, max(q_lengths), max(k_lengths)
        varlen = partial(self.module.sageattn_varlen, is_causal=call.causal, sm_scale=call.scale)

        def kernel(*qkv: Tensor, smooth_k: bool) -> Tensor:
            return varlen(*qkv, *sizes, smooth_k=smooth_k)

        if self.is_version_1:
            return sage_guards.version_1(kernel, call, options.smooth_k), None
        return kernel(*call.qkv, smooth_k=options.smooth_k), None


class SageKernel(Sage):
    """One of version 2's named kernels. `flag` says whether the build has it, and `gpus` where it runs."""

    INSTALL = "pip install --no-build-isolation git+https://github.com/thu-ml/SageAttention"

    def __init__(
        self, kernel: str, options: type[BaseModel], flag: str | None, gpus: tuple[tuple[int, int], ...]
    ) -> None:
        self.Options, self.flag, self.GPUS = options, flag, gpus
        self.FUNCTION, self.kind = f"sageattn_qk_int8_pv_{kernel}", kernel.removesuffix("_sm90")
        if flag is None:
            self.KERNEL_FEATURES = self.KERNEL_FEATURES | {"keep"}
        super().__init__(f"sage_qk_int8_pv_{kernel}")

    def version(self) -> str:
        version = super().version()
        if self.is_version_1:
            raise ImportError(f"sageattention {version} has no {self.FUNCTION}; it came in version 2")
        if self.flag is not None and not getattr(self.module.core, self.flag):
            raise ImportError(f"this build of sageattention {version} left out {self.FUNCTION}")
        return version

    def attend(self, call: LibraryCall, options: Any) -> Answer:
        if call.bias is not None:
            # Keys that nobody sees must not set the mean or the scales.
            seen = (call.bias == 0).any(2).expand(-1, call.query.shape[2], -1)
            seen = seen.unflatten(1, (call.key.shape[2], -1)).any(2).mT[..., None]
            call = call._replace(key=torch.where(seen, call.key, 0), value=torch.where(seen, call.value, 0))
        return super().attend(call, options)

    def call_kernel(self, call: LibraryCall, options: Any) -> Answer:
        own = {name: getattr(options, name) for name in self.option_names}
        if call.bias is not None:
            own["attn_mask"] = call.bias == 0
        result = self.kernel(call, options)(*call.qkv, return_lse=call.want_lse, **own)
        return result if call.want_lse else (result, None)


SAGE = Sage("sage")
VARLEN = SageVarlen("sage_varlen")
FP16_TRITON = SageKernel("fp16_triton", TritonOptions, None, ())
FP16_CUDA = SageKernel("fp16_cuda", Fp16CudaOptions, "SM80_ENABLED", _VERSION_2_GPUS)
FP8_CUDA = SageKernel("fp8_cuda", Fp8CudaOptions, "SM89_ENABLED", _VERSION_2_GPUS[2:])
FP8_CUDA_SM90 = SageKernel("fp8_cuda_sm90", CudaOptions, "SM90_ENABLED", ((9, 0),))
