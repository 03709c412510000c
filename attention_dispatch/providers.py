"""The built-in providers: their names, their aliases and where their adapters live."""

import difflib
from collections.abc import Iterable
from enum import Enum


class AttentionProvider(str, Enum):
    """A built-in provider. Wherever a member is accepted, so is its name."""

    AUTO = "auto"
    NATIVE = "native"
    NATIVE_CUDNN = "native_cudnn"
    NATIVE_FLASH = "native_flash"
    NATIVE_EFFICIENT = "native_efficient"
    NATIVE_MATH = "native_math"
    FLEX = "flex"
    TRITON = "triton"
    FP8 = "fp8"
    FP8_EMULATED = "fp8_emulated"
    FLASH = "flash"
    FLASH_VARLEN = "flash_varlen"
    FLASH_3 = "flash_3"
    FLASH_4 = "flash_4"
    FLASH_HUB = "flash_hub"
    FLASH_3_HUB = "flash_3_hub"
    SAGE_HUB = "sage_hub"
    XFORMERS = "xformers"
    TRANSFORMER_ENGINE = "transformer_engine"
    SAGE = "sage"
    SAGE_VARLEN = "sage_varlen"
    SAGE_QK_INT8_PV_FP16_TRITON = "sage_qk_int8_pv_fp16_triton"
    SAGE_QK_INT8_PV_FP16_CUDA = "sage_qk_int8_pv_fp16_cuda"
    SAGE_QK_INT8_PV_FP8_CUDA = "sage_qk_int8_pv_fp8_cuda"
    SAGE_QK_INT8_PV_FP8_CUDA_SM90 = "sage_qk_int8_pv_fp8_cuda_sm90"
    FLA = "fla"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> "AttentionProvider | None":
        if not isinstance(value, str):
            return None
        return cls.__members__.get(provider_name(value).upper())


# An adapter is the module of backends/ with its provider's name, or else one of these objects.
_ADAPTER_OBJECTS = {
    AttentionProvider.FLASH: "flash:FLASH",
    AttentionProvider.FLASH_VARLEN: "flash:VARLEN",
    AttentionProvider.FLASH_3: "flash_3:FLASH_3",
    AttentionProvider.FLASH_4: "flash_4:FLASH_4",
    AttentionProvider.XFORMERS: "xformers:XFORMERS",
    AttentionProvider.TRANSFORMER_ENGINE: "transformer_engine:TRANSFORMER_ENGINE",
    AttentionProvider.FLA: "fla:FLA",
    AttentionProvider.FLASH_HUB: "hub:FLASH",
    AttentionProvider.FLASH_3_HUB: "hub:FLASH_3",
    AttentionProvider.SAGE_HUB: "hub:SAGE",
    AttentionProvider.SAGE: "sage:SAGE",
    AttentionProvider.SAGE_VARLEN: "sage:VARLEN",
    AttentionProvider.SAGE_QK_INT8_PV_FP16_TRITON: "sage:FP16_TRITON",
    AttentionProvider.SAGE_QK_INT8_PV_FP16_CUDA: "sage:FP16_CUDA",
    AttentionProvider.SAGE_QK_INT8_PV_FP8_CUDA: "sage:FP8_CUDA",
    AttentionProvider.SAGE_QK_INT8_PV_FP8_CUDA_SM90: "sage:FP8_CUDA_SM90",
}
ADAPTER_PATHS = {
    member: f"attention_dispatch.backends.{_ADAPTER_OBJECTS.get(member, member.value)}"
    for member in AttentionProvider
}

# These ship with the package: where triton is missing they decline calls, and naming them is no error.
OWN_KERNELS = frozenset({"triton", "fp8", "fp8_emulated"})

# transformers', finetrainers' and diffusers' names, less their leading underscore.
ALIASES = {
    "sdpa": "native",
    "flash_varlen_hub": "flash_hub",
    "flash_varlen_3": "flash_3",
    "flash_3_varlen_hub": "flash_3_hub",
    "flash_4_hub": "flash_4",
}


def normalise_name(name: str) -> str:
    """A name as people type it, in its one spelling."""
    return name.strip().lower().replace("-", "_")


def provider_name(name: str) -> str:
    """The canonical spelling of a provider's name or alias. It need not exist."""
    name = normalise_name(name).lstrip("_")
    return ALIASES.get(name, name)


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped name: the nearest, and the valid ones."""
    known = list(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    return (f"did you mean {nearest[0]!r}? Choose" if nearest else "choose") + f" from: {', '.join(known)}"
